"""Qwen2 and 2.5: biased queries, keys and values, and optional windows in the upper layers."""

from foredraft_engine.models.family import Attention, Family
from foredraft_engine.options import Options

_FULL, _SLIDING = "full_attention", "sliding_attention"


def read_windows(options: Options) -> tuple[int | None, ...]:
    layers = options.integer("num_hidden_layers")
    kinds = options.values.get("layer_types")
    if not isinstance(kinds, list) or len(kinds) != layers or any(k not in (_FULL, _SLIDING) for k in kinds):
        options.refuse(f"layer_types must name {_FULL} or {_SLIDING} for each of the {layers} layers")
    if _SLIDING not in kinds:
        return ()
    if "sliding_window" not in options.values:
        options.refuse(f"layer_types names {_SLIDING} without use_sliding_window and a sliding_window")
    return tuple(options.integer("sliding_window") if kind == _SLIDING else None for kind in kinds)


def _read_attention(options: Options) -> Attention:
    options.only("use_mrope", False)
    return Attention(qkv_bias=True, windows=read_windows(options))


QWEN2 = Family("Qwen2ForCausalLM", "qwen2", _read_attention)
