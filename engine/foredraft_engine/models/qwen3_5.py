"""Qwen3.5, 3.6 and 3.8, dense: three layers in four are Gated DeltaNet, and the fourth is gated attention."""

from functools import partial

from foredraft_engine.layer_specs import RecurrentSpec
from foredraft_engine.models.blocks import Attention, GatedDeltaNet, Layer, Norm, PreNormLayer
from foredraft_engine.models.decoder import FULL
from foredraft_engine.models.llama import Llama
from foredraft_engine.rope import Rope

_LINEAR = "linear_attention"
_SIZES = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")


class Qwen35(Llama):
    architectures = {"qwen3_5_text": "Qwen3_5ForCausalLM", "qwen3_5": "Qwen3_5ForConditionalGeneration"}
    only_values = {**Llama.only_values, "attn_output_gate": True, "output_gate_type": "swish"}
    harmless_tensors = (*Llama.harmless_tensors, "mtp.*")
    gain_offset = 1.0

    def build_layer(self, name: str, index: int) -> Layer:
        if self.layer_type(index, (FULL, _LINEAR)) == FULL:
            return super().build_layer(name, index)
        spec = RecurrentSpec(*(self.options.integer(f"linear_{size}") for size in _SIZES))
        if spec.value_heads % spec.key_heads:
            self.options.refuse("linear_num_key_heads must divide linear_num_value_heads")
        if FULL not in self.options.values["layer_types"]:
            self.options.refuse(f"layer_types must name {FULL} at least once")
        return PreNormLayer(
            GatedDeltaNet(self.build, f"{name}.linear_attn", self.norm(f"{name}.input_layernorm"), spec),
            self.feed_forward(f"{name}.mlp", index, self.norm(f"{name}.post_attention_layernorm")),
        )

    def attention(self, name: str, index: int, norm: Norm) -> Attention:
        spec = self.attention_spec(read_rope=partial(Rope.read, may_be_partial=True))
        return self.biased_attention(name, norm, spec, head_norms=self.head_norms(name, spec), gated=True)
