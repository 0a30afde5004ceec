"""Qwen3's dense models: queries and keys are normalised head by head."""

from foredraft_engine.models import qwen2
from foredraft_engine.models.family import Attention, Family
from foredraft_engine.options import Options


def _read_attention(options: Options) -> Attention:
    biased = options.flag("attention_bias")
    return Attention(biased, biased, head_norms=True, windows=qwen2.read_windows(options))


QWEN3 = Family("Qwen3ForCausalLM", "qwen3", _read_attention)
