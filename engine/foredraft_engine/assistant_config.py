"""Reads the config.json of Gemma 4's assistant, and checks it against its target. It needs no torch."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from foredraft.errors import SetupError
from foredraft_common.model_files import complete_config, read_json
from foredraft_engine.config import ModelConfig
from foredraft_engine.layer_specs import AttentionSpec
from foredraft_engine.models.builder import Builder
from foredraft_engine.models.gemma4 import Gemma4
from foredraft_engine.models.gemma4_assistant import Gemma4Assistant
from foredraft_engine.options import Options
from foredraft_engine.shard import Shard

_MODEL_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")


@dataclass(frozen=True)
class AssistantConfig:
    """`shared` and `centroids` are the family's. A row scores the tokens of `centroid_top_k` clusters.

    Attributes:
        model: The assistant's layers, over the target's cache.
        weight_count: Of its matrices and its head.
    """

    model: ModelConfig
    shared: dict[str, tuple[int, AttentionSpec]]
    centroids: int
    centroid_top_k: int
    weight_count: int


def is_assistant(folder: Path) -> bool:
    return read_json(folder / "config.json").get("model_type") in _MODEL_TYPES


def read_assistant_config(folder: Path, target: ModelConfig) -> AssistantConfig:
    source, raw = str(folder / "config.json"), read_json(folder / "config.json")

    def mismatch(what: str) -> NoReturn:
        raise SetupError(
            f"the assistant in {source} was made for another target: {what}", reason="DRAFTER_MISMATCH"
        )

    if target.family is not Gemma4:
        mismatch(f"it reads the keys and values of a Gemma 4, and this is a {target.architecture}")
    given = Options(raw, source)
    given.only("quantization_config", None)
    Gemma4Assistant.check(given.section("text_config"))
    whole = Options(complete_config(raw, source), source)
    text = whole.section("text_config")
    sizes = ((whole, "backbone_hidden_size", target.hidden_size), (text, "vocab_size", target.vocab_size))
    for options, name, needed in sizes:
        if options.integer(name) != needed:
            mismatch(f"{name} is {options.integer(name)}, and this target needs {needed}")
    layers = zip(target.options.values["layer_types"], target.attention, strict=True)
    # The last of each type stays.
    shared = {kind: (at, spec) for at, (kind, spec) in enumerate(layers) if spec.kv_layer is None}
    if missing := set(text.values["layer_types"]) - shared.keys():
        mismatch(f"this one has no {min(missing)} layer")
    centroids = whole.integer("num_centroids") if whole.flag("use_ordered_embeddings") else 0
    top_k = whole.integer("centroid_intermediate_top_k")
    if centroids and (target.vocab_size % centroids or top_k > centroids):
        whole.refuse("num_centroids must divide vocab_size, and be at least centroid_intermediate_top_k")
    built = Builder(text, Shard(), tied=whole.flag("tie_word_embeddings"))
    Gemma4Assistant(built, shared, target.hidden_size, centroids)
    for spec in built.attention_specs:
        stored = target.attention[spec.kv_layer or 0]
        if spec.head_dim != stored.head_dim or spec.heads % stored.kv_heads:
            mismatch(
                f"{spec.heads} heads of {spec.head_dim} cannot read {stored.kv_heads} of {stored.head_dim}"
            )
    model = replace(
        target,
        values=json.dumps(text.values, default=str),
        hidden_size=built.hidden,
        layers=len(built.attention_specs),
        tied_embeddings=built.tied,
        attention=tuple(built.attention_specs),
        experts=(),
        quantisation=None,
    )
    matrices = sum(part.outputs * part.inputs for parts in built.matrices for part in parts)
    return AssistantConfig(model, shared, centroids, top_k, matrices + target.vocab_size * built.hidden)
