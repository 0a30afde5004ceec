"""gpt-oss: attention sinks, windows in every other layer, and biased experts with a clamped activation."""

from foredraft_engine.layer_specs import SWIGLU_ALPHA, SWIGLU_LIMIT, ExpertsSpec
from foredraft_engine.models.blocks import Attention, FeedForward, Norm
from foredraft_engine.models.builder import StoredExperts
from foredraft_engine.models.llama import Llama


class GptOss(Llama):
    architectures = {"gpt_oss": "GptOssForCausalLM"}
    only_values = {**Llama.only_values, "swiglu_alpha": SWIGLU_ALPHA, "swiglu_limit": SWIGLU_LIMIT}

    def attention(self, name: str, index: int, norm: Norm) -> Attention:
        return self.biased_attention(name, norm, self.attention_spec(self.layer_window(index)), sinks=True)

    def feed_forward(self, name: str, index: int, norm: Norm) -> FeedForward:
        count, top_k, inner = map(
            self.options.integer, ("num_local_experts", "num_experts_per_tok", "intermediate_size")
        )
        spec = ExpertsSpec(count, top_k, self.build.hidden, inner, "swigluoai")
        return self.mixture(
            f"{name}.router", norm, StoredExperts(f"{name}.experts", spec, bias=True, interleaved=True)
        )
