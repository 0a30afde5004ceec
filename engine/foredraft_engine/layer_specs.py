"""What back ends and the cache need to know of a layer. It needs no torch."""

from dataclasses import dataclass
from typing import Literal

from foredraft_engine.rope import Rope

# How a gate `g` scales a value `u`, with `s` the sigmoid:
#   silu       g * s(g) * u
#   gelu_tanh  g * s(1.5957691 * (g + 0.044715 * g**3)) * u
#   swigluoai  g * s(1.702 * g) * (u + 1), after clamping `g` to at most 7 and `u` to [-7, 7]
#   sigmoid    s(g) * u
Activation = Literal["silu", "gelu_tanh", "swigluoai", "sigmoid"]
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0
MAX_HEAD_DIM = 512


@dataclass(frozen=True)
class AttentionSpec:
    """One layer's attention.

    Attributes:
        scale: Multiplies the scores.
        window: How many keys a row sees at most, its own included, or None for all.
        kv_layer: The cache's layer whose keys and values it reads, or None if it stores its own.
        causal: If not, a row also sees the later rows of its segment, which must be a chain. A window then
            reaches as far ahead as it does back.
    """

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    scale: float
    window: int | None = None
    kv_layer: int | None = None
    causal: bool = True


@dataclass(frozen=True)
class ExpertsSpec:
    """One layer's mixture of `count` gated MLPs, each `inner` wide.

    A row takes the `top_k` experts with the highest router logits, the lower id winning a tie. Their weights
    are a softmax: over those logits alone if `renormalise`, and otherwise over all.
    """

    count: int
    top_k: int
    hidden: int
    inner: int
    activation: Activation = "silu"
    renormalise: bool = True

    def touched(self, rows: int) -> float:
        """How many experts so many rows are expected to touch, if they are routed evenly."""
        return self.count * (1 - (1 - self.top_k / self.count) ** rows)


@dataclass(frozen=True)
class RecurrentSpec:
    """One layer's Gated DeltaNet. A key head serves consecutive value heads."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def channels(self) -> int:
        """Of the convolution: queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def state_lines(self) -> int:
        """Its state in lines of `value_dim` float32: the heads' matrices, and the convolution's inputs."""
        return self.value_heads * self.key_dim + (self.conv_width - 1) * -(-self.channels // self.value_dim)
