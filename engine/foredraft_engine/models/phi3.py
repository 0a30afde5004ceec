"""Phi-3 and Phi-4: Llama with fused projections, and RoPE that may be partial or LongRoPE."""

from functools import partial

from foredraft_engine.models.blocks import Attention, FeedForward, Mlp, Norm
from foredraft_engine.models.llama import Llama
from foredraft_engine.options import Options
from foredraft_engine.rope import Rope, check_rope_form


class Phi3(Llama):
    architectures = {"phi3": "Phi3ForCausalLM"}

    @classmethod
    def check_rope(cls, given: Options) -> None:
        # The last two are earlier names of LongRoPE.
        check_rope_form(given, ("default", "longrope", "su", "yarn"))

    def attention(self, name: str, index: int, norm: Norm) -> Attention:
        spec = self.attention_spec(self.common_window(), read_rope=partial(Rope.read, may_be_partial=True))
        return Attention(self.build, name, norm, spec, projections=("qkv_proj",))

    def feed_forward(self, name: str, index: int, norm: Norm) -> FeedForward:
        return Mlp(self.build, name, norm, self.options.integer("intermediate_size"), fused="gate_up_proj")
