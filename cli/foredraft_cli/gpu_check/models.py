"""The check's models, which have random weights."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from tokenizers.models import BPE

from foredraft_cli.doctor.random_model import QWEN3_8B, RandomTensors
from foredraft_engine.backends.interface import Backend
from foredraft_engine.lora_limits import LoraLimits
from foredraft_engine.runner import Runner

_TOY = {
    **QWEN3_8B,
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}


def shape_for(device: torch.device, layers: int | None = None) -> Mapping[str, Any]:
    """Qwen3-8B's, perhaps with fewer layers. The interpreter gets a toy."""
    if device.type != "cuda":
        return _TOY
    return {**QWEN3_8B, "num_hidden_layers": layers} if layers else QWEN3_8B


def load(
    shape: Mapping[str, Any],
    backend: Backend[Any],
    blocks: int,
    device: torch.device,
    lora: LoraLimits | None = None,
) -> Runner:
    """The weights are drawn on `device`, and depend on nothing else."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(shape))
        Tokenizer(BPE()).save(str(folder / "tokenizer.json"))
        # The family's own class would add an end token, and cut the measured answers short.
        (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "TokenizersBackend"}))
        return Runner(folder, backend, blocks, tensors=RandomTensors(device, backend.device), lora=lora)
