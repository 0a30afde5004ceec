"""Granite's mixtures of experts: Mixtral with multipliers for embeddings, scores, blocks and logits."""

from foredraft_engine.models.blocks import Attention, Norm
from foredraft_engine.models.builder import Builder
from foredraft_engine.models.mixtral import Mixtral


class GraniteMoe(Mixtral):
    architectures = {"granitemoe": "GraniteMoeForCausalLM"}
    renames = {
        **Mixtral.renames,
        ".router.layer.": ".gate.",
        ".router.": ".gate.",
        ".input_linear.": ".experts.gate_up_proj.",
        ".output_linear.": ".experts.down_proj.",
    }

    def __init__(self, build: Builder) -> None:
        self.embedding_scale = build.options.number("embedding_multiplier")
        # Only norms read the stream, so dividing it by this spares multiplying every block's output.
        self.stream_scale = build.options.number("residual_multiplier")
        self.logit_scale = 1 / build.options.number("logits_scaling")
        super().__init__(build)

    def attention(self, name: str, index: int, norm: Norm) -> Attention:
        return self.biased_attention(
            name, norm, self.attention_spec(scale=self.options.number("attention_multiplier"))
        )
