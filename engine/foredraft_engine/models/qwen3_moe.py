"""Qwen3's mixtures of experts. Some layers may be dense."""

from foredraft_engine.layer_specs import ExpertsSpec
from foredraft_engine.models.blocks import FeedForward, Norm
from foredraft_engine.models.builder import StoredExperts
from foredraft_engine.models.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    architectures = {"qwen3_moe": "Qwen3MoeForCausalLM"}

    def layer_window(self, index: int) -> int | None:
        return self.common_window()

    def feed_forward(self, name: str, index: int, norm: Norm) -> FeedForward:
        options = self.options
        if index in options.integers("mlp_only_layers") or (index + 1) % options.integer(
            "decoder_sparse_step"
        ):
            return super().feed_forward(name, index, norm)
        count, top_k, inner = map(
            options.integer, ("num_local_experts", "num_experts_per_tok", "moe_intermediate_size")
        )
        spec = ExpertsSpec(count, top_k, self.build.hidden, inner, renormalise=options.flag("norm_topk_prob"))
        return self.mixture(f"{name}.gate", norm, StoredExperts(f"{name}.experts", spec))
