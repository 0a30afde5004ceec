"""Writes a drafter as the authors of DFlash publish theirs."""

import json
import shutil
from pathlib import Path

import torch

from foredraft.errors import SetupError
from foredraft_drafter.training.example import Vocabulary
from foredraft_drafter.training.network import Network
from foredraft_drafter.training.records import write_tensors
from foredraft_drafter.training.target import TargetTables
from foredraft_engine.config import ModelConfig


def export(
    folder: Path,
    network: Network,
    vocabulary: Vocabulary,
    name: str,
    target: ModelConfig,
    tables: TargetTables,
) -> None:
    shape = network.shape
    config = {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "vocab_size": target.vocab_size,
        "hidden_size": shape.hidden_size,
        "intermediate_size": shape.intermediate_size,
        "num_hidden_layers": shape.layers,
        "layer_types": ["full_attention"] * shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "hidden_act": "silu",
        "attention_bias": False,
        "rms_norm_eps": shape.epsilon,
        "rope_theta": shape.rope_theta,
        "max_position_embeddings": target.context_length,
        "num_target_layers": target.layers,
        "block_size": shape.block_size,
        "dflash_config": {"target_layer_ids": shape.captured_layers, "mask_token_id": vocabulary.mask_token},
        "foredraft": {
            "version": 1,
            "target": name,
            "target_embedding_sha256": tables.embedding_sha256(),
            "shortlist": vocabulary.shortlist.tolist(),
        },
    }
    weights = {name: weight.to(torch.bfloat16) for name, weight in network.checkpoint().items()}
    write_tensors(folder / "model.safetensors", weights, {"format": "pt"})
    partial = folder / "config.partial"
    lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in config.items())
    try:
        partial.write_text(f"{{\n{lines}\n}}\n")
        # safetensors makes files that only their owner can read, and a server may run as another user.
        shutil.copymode(partial, folder / "model.safetensors")
        partial.replace(folder / "config.json")
    except OSError as error:
        raise SetupError(f"cannot write {partial}: {error}") from error
