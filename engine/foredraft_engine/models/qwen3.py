"""Qwen3's dense models: queries and keys are normalised head by head."""

from foredraft_engine.models.blocks import Attention, Norm
from foredraft_engine.models.llama import Llama


class Qwen3(Llama):
    architectures = {"qwen3": "Qwen3ForCausalLM"}

    def attention(self, name: str, index: int, norm: Norm) -> Attention:
        spec = self.attention_spec(self.layer_window(index))
        return self.biased_attention(name, norm, spec, head_norms=self.head_norms(name, spec))
