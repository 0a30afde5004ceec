"""Mistral: Llama with one sliding window for every layer."""

from foredraft_engine.models.family import Attention, Family
from foredraft_engine.options import Options


def _read_attention(options: Options) -> Attention:
    options.only("attention_bias", False)
    options.only("layer_types", None)
    if "sliding_window" not in options.values:
        return Attention()
    return Attention(windows=(options.integer("sliding_window"),) * options.integer("num_hidden_layers"))


MISTRAL = Family("MistralForCausalLM", "mistral", _read_attention)
