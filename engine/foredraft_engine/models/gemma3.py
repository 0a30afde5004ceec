"""Gemma 3: five sliding layers to a full one, each kind with its own RoPE, and a norm after every block."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from foredraft_engine.models.blocks import Attention, Layer, Mlp, Norm, Rows, Select
from foredraft_engine.models.builder import Builder
from foredraft_engine.models.decoder import Decoder
from foredraft_engine.options import Options
from foredraft_engine.rope import Rope

if TYPE_CHECKING:
    from foredraft_engine.models.blocks import Ops


@dataclass(frozen=True)
class GemmaLayer:
    attention: Attention
    attention_norm: Norm
    # Its output is summed over the ranks.
    feed_forward: Callable[[Ops, Rows], Rows]
    feed_forward_norm: Norm

    def __call__(self, ops: Ops, hidden: Rows, select: Select) -> Rows:
        attended = self.attention(ops, hidden)
        hidden, attended = select(hidden), select(attended)
        hidden = ops.add(
            hidden, self.attention_norm(ops, ops.sum_ranks(ops.linear(attended, self.attention.out)))
        )
        return ops.add(hidden, self.feed_forward_norm(ops, self.feed_forward(ops, hidden)))


class Gemma3(Decoder):
    architectures = {"gemma3_text": "Gemma3ForCausalLM", "gemma3": "Gemma3ForConditionalGeneration"}
    only_values = {
        "hidden_activation": "gelu_pytorch_tanh",
        "attn_logit_softcapping": None,
        "use_bidirectional_attention": False,
        "per_layer_config": None,
    }
    gain_offset = 1.0

    @classmethod
    def check_rope(cls, given: Options) -> None:
        """Each kind of layer has its own parameters, which are checked as they are read."""

    def __init__(self, build: Builder) -> None:
        self.embedding_scale = build.hidden**0.5
        if "final_logit_softcapping" in build.options.values:
            self.logit_cap = build.options.number("final_logit_softcapping")
        super().__init__(build)

    def build_layer(self, name: str, index: int) -> Layer:
        return GemmaLayer(
            self.attention(f"{name}.self_attn", index, self.norm(f"{name}.input_layernorm")),
            self.norm(f"{name}.post_attention_layernorm"),
            self.feed_forward(name, index, self.norm(f"{name}.pre_feedforward_layernorm")),
            self.norm(f"{name}.post_feedforward_layernorm"),
        )

    def attention(self, name: str, index: int, norm: Norm) -> Attention:
        scale, biased = (
            self.options.number("query_pre_attn_scalar") ** -0.5,
            self.options.flag("attention_bias"),
        )
        read_rope = partial(Rope.read, layer_type=self.layer_type(index))
        spec = self.attention_spec(self.layer_window(index), scale, read_rope=read_rope)
        head_norms = self.head_norms(name, spec)
        return Attention(
            self.build, name, norm, spec, qkv_bias=biased, output_bias=biased, head_norms=head_norms
        )

    def feed_forward(self, name: str, index: int, norm: Norm) -> Callable[[Ops, Rows], Rows]:
        mlp = Mlp(self.build, f"{name}.mlp", norm, self.inner_width(index), "gelu_tanh")
        return lambda ops, hidden: ops.sum_ranks(mlp(ops, hidden))

    def inner_width(self, index: int) -> int:
        return self.options.integer("intermediate_size")
