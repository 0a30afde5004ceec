"""Mistral: Llama with one sliding window for every layer."""

from foredraft_engine.models.blocks import Attention, Norm
from foredraft_engine.models.llama import Llama


class Mistral(Llama):
    architectures = {"mistral": "MistralForCausalLM"}

    def attention(self, name: str, index: int, norm: Norm) -> Attention:
        self.options.only("attention_bias", False)
        return Attention(self.build, name, norm, self.attention_spec(self.common_window()))
