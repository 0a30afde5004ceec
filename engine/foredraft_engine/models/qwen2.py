"""Qwen2 and 2.5: biased queries, keys and values, and optional windows in the upper layers."""

from foredraft_engine.models.blocks import Attention, Norm
from foredraft_engine.models.llama import Llama


class Qwen2(Llama):
    architectures = {"qwen2": "Qwen2ForCausalLM"}

    def attention(self, name: str, index: int, norm: Norm) -> Attention:
        self.options.only("use_mrope", False)
        return Attention(self.build, name, norm, self.attention_spec(self.layer_window(index)), qkv_bias=True)
