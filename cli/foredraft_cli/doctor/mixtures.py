"""Checks whole steps of small mixtures of experts on the `cuda` back end."""

from collections.abc import Mapping
from typing import Any

import torch

from foredraft_cli.doctor.random_model import GEMMA4_26B_A4B, GPT_OSS_120B, RandomModel
from foredraft_engine.backends.cuda.backend import CudaBackend
from foredraft_engine.backends.cuda.checks.compare import Mismatch, require_same_bits
from foredraft_engine.backends.reference.backend import ReferenceBackend
from foredraft_engine.config import ModelConfig

_CPU = torch.device("cpu")
_SMALL = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "sliding_window": 9,
    "layer_types": ["sliding_attention", "full_attention"],
}
# Between them: MXFP4, biases, sinks, windows, heads of 256 and 512, and cache groups of two shapes.
SMALL_MIXTURES: Mapping[str, Mapping[str, Any]] = {
    "gpt-oss": {**GPT_OSS_120B, **_SMALL, "num_local_experts": 6, "num_experts_per_tok": 2},
    "gemma4": {
        **GEMMA4_26B_A4B,
        **_SMALL,
        "num_global_key_value_heads": 1,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
}
# Rounding activations to bfloat16 costs about a hundredth, and more in Gemma, whose scores are unscaled.
_ALLOWED_ERROR = 0.1


def check_mixture(shape: Mapping[str, Any], device: torch.device) -> str:
    """A tree against the reference, against plain decoding, and against the least expert cache."""
    config, context = ModelConfig.parse(shape), 253 if device.type == "cuda" else 13
    ours, cached, exact = (
        RandomModel(config, backend, context, _CPU)
        for backend in (CudaBackend(device), CudaBackend(device, expert_cache=0), ReferenceBackend())
    )
    tree = ours.blocks.segment([5, 6, 7, 8, 9], context, 5, [-1, 0, 0, 1, 2])
    logits, expected = ours.executable.run([tree]).to(_CPU, copy=True), exact.executable.run([tree])
    # The median, because any rounding sends some rows to other experts.
    error = float(((logits - expected).norm(dim=1) / expected.norm(dim=1)).median())
    if not error < _ALLOWED_ERROR:
        raise Mismatch(f"the logits are off the reference's by {error:.2g} of their size")
    for at, row in enumerate((0, 2, 4), start=context):
        alone = cached.executable.run([cached.blocks.segment([tree.tokens[row]], at, 1)])
        what = f"row {row} of a tree, and plain decoding with an expert cache"
        require_same_bits(what, alone[0].cpu(), logits[row])
    counts = cached.executable.expert_counts()
    return (
        f"off the reference by {error:.1e}; a tree's rows have the bits of plain decoding with an expert "
        f"cache, which missed {counts.misses} times and fetched {counts.prefetched} ahead"
    )
