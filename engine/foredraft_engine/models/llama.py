"""Llama 2 and 3.x, and models of their shape, such as SmolLM2."""

from typing import Any

from foredraft_engine.layer_specs import AttentionSpec
from foredraft_engine.models.blocks import Attention, FeedForward, Layer, Mlp, Norm, PreNormLayer
from foredraft_engine.models.decoder import FULL, Decoder


class Llama(Decoder):
    """Families with the same layers override `attention` or `feed_forward`."""

    architectures = {"llama": "LlamaForCausalLM"}

    def build_layer(self, name: str, index: int) -> Layer:
        return PreNormLayer(
            self.attention(f"{name}.self_attn", index, self.norm(f"{name}.input_layernorm")),
            self.feed_forward(f"{name}.mlp", index, self.norm(f"{name}.post_attention_layernorm")),
        )

    def attention(self, name: str, index: int, norm: Norm) -> Attention:
        self.options.only("sliding_window", None)
        self.options.only("layer_types", None, [FULL] * self.depth)
        return self.biased_attention(name, norm, self.attention_spec())

    def biased_attention(self, name: str, norm: Norm, spec: AttentionSpec, **options: Any) -> Attention:
        """All its projections have biases if `attention_bias` says so."""
        biased = self.options.flag("attention_bias")
        return Attention(self.build, name, norm, spec, qkv_bias=biased, output_bias=biased, **options)

    def feed_forward(self, name: str, index: int, norm: Norm) -> FeedForward:
        return Mlp(self.build, name, norm, self.options.integer("intermediate_size"))
