"""Checks whole steps of a small model with recurrent layers on the `cuda` back end."""

from collections.abc import Mapping
from typing import Any

import torch

from foredraft_cli.doctor.random_model import QWEN3_8_27B, RandomModel
from foredraft_engine.backends.cuda.backend import CudaBackend
from foredraft_engine.backends.cuda.checks.compare import require_close, require_same_bits
from foredraft_engine.backends.reference.backend import ReferenceBackend
from foredraft_engine.config import ModelConfig

_CPU = torch.device("cpu")
SMALL_HYBRID: Mapping[str, Any] = {
    **QWEN3_8_27B,
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_value_head_dim": 16,
}
# Rounding activations to bfloat16 costs about a hundredth.
_ALLOWED_ERROR = 0.05


def check_hybrid(shape: Mapping[str, Any], device: torch.device) -> str:
    """A tree against the reference, and it and its commit against plain decoding."""
    config, context = ModelConfig.parse(shape), 253 if device.type == "cuda" else 5
    ours, plain, exact = (
        RandomModel(config, backend, context, _CPU)
        for backend in (CudaBackend(device), CudaBackend(device), ReferenceBackend())
    )
    tree, path = ours.blocks.segment([5, 6, 7, 8, 9], context, 5, [-1, 0, 0, 1, 2]), (0, 2, 4)
    logits, expected = ours.executable.run([tree]).to(_CPU, copy=True), exact.executable.run([tree])
    error = require_close("a tree's logits", logits, expected, _ALLOWED_ERROR)
    ours.executable.commit_states([len(path), *path])
    for at, row in enumerate(path, start=context):
        alone = plain.executable.run([plain.blocks.segment([tree.tokens[row]], at, 1)])
        require_same_bits(f"row {row} of a tree, and plain decoding", alone[0].cpu(), logits[row])
    committed, decoded = (one.executable.read_blocks(tree.states) for one in (ours, plain))
    require_same_bits("a committed state, and plain decoding's", committed, decoded)
    return f"off the reference by {error:.1e}; a tree and its commit have the bits of plain decoding"
