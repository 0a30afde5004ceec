"""Qwen3.5's mixtures of experts, which also have a shared expert."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from foredraft_engine.layer_specs import ExpertsSpec
from foredraft_engine.models.blocks import FeedForward, Mixture, Mlp, Norm, Rows
from foredraft_engine.models.builder import Slice, StoredExperts
from foredraft_engine.models.qwen3_5 import Qwen35

if TYPE_CHECKING:
    from foredraft_engine.models.blocks import Ops


@dataclass(frozen=True)
class _WithSharedExpert:
    norm: Norm
    mixture: Mixture
    shared: Mlp
    shared_gate: Any

    def add_to(self, ops: Ops, hidden: Rows) -> Rows:
        shared = ops.gate(
            ops.linear(self.norm(ops, hidden), self.shared_gate), self.shared(ops, hidden), "sigmoid"
        )
        return ops.add(hidden, ops.sum_ranks(ops.add(self.mixture(ops, hidden), shared)))


class Qwen35Moe(Qwen35):
    architectures = {
        "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
        "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
    }

    def feed_forward(self, name: str, index: int, norm: Norm) -> FeedForward:
        build = self.build
        count, top_k, inner = map(
            self.options.integer, ("num_experts", "num_experts_per_tok", "moe_intermediate_size")
        )
        return _WithSharedExpert(
            norm,
            self.mixture(
                f"{name}.gate",
                norm,
                StoredExperts(f"{name}.experts", ExpertsSpec(count, top_k, build.hidden, inner)),
            ),
            Mlp(
                build, f"{name}.shared_expert", norm, self.options.integer("shared_expert_intermediate_size")
            ),
            build.float_matrix(Slice(f"{name}.shared_expert_gate", 1, build.hidden)),
        )
