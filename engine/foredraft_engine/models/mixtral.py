"""Mixtral: Mistral with a mixture of experts in every layer."""

from foredraft_engine.layer_specs import ExpertsSpec
from foredraft_engine.models.blocks import FeedForward, Norm
from foredraft_engine.models.builder import StoredExperts
from foredraft_engine.models.mistral import Mistral


class Mixtral(Mistral):
    architectures = {"mixtral": "MixtralForCausalLM"}
    renames = {
        ".block_sparse_moe.": ".mlp.",
        ".w1.": ".gate_proj.",
        ".w3.": ".up_proj.",
        ".w2.": ".down_proj.",
    }

    def feed_forward(self, name: str, index: int, norm: Norm) -> FeedForward:
        count, top_k, inner = map(
            self.options.integer, ("num_local_experts", "num_experts_per_tok", "intermediate_size")
        )
        stored = StoredExperts(f"{name}.experts", ExpertsSpec(count, top_k, self.build.hidden, inner))
        return self.mixture(f"{name}.gate", norm, stored)
