"""Finds and describes the MTP head inside a served model's own checkpoint. It needs no torch."""

import json
from dataclasses import replace
from pathlib import Path

from foredraft_engine.cache_layout import CacheLayout
from foredraft_engine.config import ModelConfig
from foredraft_engine.models.decoder import FULL
from foredraft_engine.models.qwen3_5 import Qwen35
from foredraft_engine.tying import list_tensors

MTP_PREFIX = "mtp."


def may_hold_mtp_head(config: ModelConfig) -> bool:
    return issubclass(config.family, Qwen35)


def holds_mtp_head(folder: Path, config: ModelConfig) -> bool:
    """The tensors decide, because transformers saves a fine-tune without them and keeps their count."""
    return may_hold_mtp_head(config) and any(name.startswith(MTP_PREFIX) for name in list_tensors(folder))


def mtp_config(target: ModelConfig) -> ModelConfig:
    """The head, as a model of the target's family with one full layer."""
    attention = target.attention[:1]
    return replace(
        target,
        values=json.dumps(target.options.values | {"num_hidden_layers": 1, "layer_types": [FULL]}),
        layers=1,
        attention=attention,
        recurrent=(),
        experts=target.experts[:1],
        cache=CacheLayout.of(attention),
    )
