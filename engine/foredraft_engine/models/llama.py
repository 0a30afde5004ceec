"""Llama 2 and 3.x, and models of their shape, such as SmolLM2."""

from foredraft_engine.models.family import Attention, Family
from foredraft_engine.options import Options


def _read_attention(options: Options) -> Attention:
    options.only("sliding_window", None)
    options.only("layer_types", None, ["full_attention"] * options.integer("num_hidden_layers"))
    biased = options.flag("attention_bias")
    return Attention(qkv_bias=biased, output_bias=biased)


LLAMA = Family("LlamaForCausalLM", "llama", _read_attention)
