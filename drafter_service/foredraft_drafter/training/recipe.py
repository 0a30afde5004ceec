"""The drafter's shape and the size of a training step, chosen by the target's size."""

from dataclasses import dataclass

from foredraft_drafter.training.target import choose_captured_layers
from foredraft_engine.config import ModelConfig

# A target narrower than this is served from a CPU, where few rows are cheap and a draft must be quick.
_LARGE_HIDDEN_SIZE = 2048


@dataclass(frozen=True)
class Shape:
    """`captured_layers` are the target's layers whose outputs are read.

    A block is the anchor and its draft tokens.
    """

    layers: int
    block_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    captured_layers: tuple[int, ...]
    # So high that half of each head hardly rotates, and can match tokens at any distance.
    rope_theta: float = 1e6
    epsilon: float = 1e-6


@dataclass(frozen=True)
class Recipe:
    """A step takes `answers` completions over all processes, and blocks totalling `rows` rows from each."""

    shape: Shape
    answers: int
    rows: int


def choose_recipe(target: ModelConfig, layers: int | None, block_size: int | None) -> Recipe:
    spec = target.attention[0]
    hidden, heads, captured_layers = target.hidden_size, spec.heads, choose_captured_layers(target)
    if hidden >= _LARGE_HIDDEN_SIZE:
        # The shape of the published drafters.
        inner, kv_heads = target.options.integer("intermediate_size", 3 * hidden), spec.kv_heads
        shape = Shape(
            layers or 5, block_size or 16, hidden, inner, heads, kv_heads, spec.head_dim, captured_layers
        )
        return Recipe(shape, answers=32, rows=4096)
    # All that a block knows comes through the values, so they are as wide as the queries.
    shape = Shape(
        layers or 2, block_size or 6, hidden, 2 * hidden, heads, heads, spec.head_dim, captured_layers
    )
    return Recipe(shape, answers=4, rows=288)
