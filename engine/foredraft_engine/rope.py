"""Rotary position embeddings, and the ways of stretching them over a longer context."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from foredraft_engine.options import Options

_ANY_KIND = {"type", "rope_type", "rope_theta", "partial_rotary_factor"}
_ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True)
class Rope:
    """Dimensions `i` and `i + head_dim / 2` turn by `position * frequencies[i]`, multiplied in float32.

    Attributes:
        scale: Multiplies every cosine and sine, for queries and keys alike.
        context_length: The positions that the model can use.
    """

    frequencies: tuple[float, ...]
    scale: float
    context_length: int

    @staticmethod
    def read(options: Options, head_dim: int) -> "Rope":
        # Older configs keep these in `rope_scaling`, name their kind `type`, and keep theta outside.
        given = options.values.get("rope_scaling") or options.values.get("rope_parameters") or {}
        if not isinstance(given, dict):
            options.refuse(f"RoPE's parameters are {given!r}, not an object")
        given = Options(given, options.source).values
        rope = Options(options.values | {"rope_type": given.get("type")} | given, options.source)
        rope.only("partial_rotary_factor", 1.0)
        stretch, parameters = _KINDS[rope.only("rope_type", *_KINDS)]
        if unknown := given.keys() - parameters - _ANY_KIND:
            options.refuse(f"RoPE's parameter {min(unknown)} is not implemented")
        theta = rope.number("rope_theta", 10000.0)
        plain = tuple(theta ** (-at / head_dim) for at in range(0, head_dim, 2))
        return stretch(Rope(plain, 1.0, options.integer("max_position_embeddings")), rope)


def _slow_down(frequency: float, factor: float, share: float) -> float:
    share = min(max(share, 0.0), 1.0)
    return frequency * (1 - share) + frequency / factor * share


def _linear(plain: Rope, options: Options) -> Rope:
    factor = options.number("factor")
    frequencies = tuple(frequency / factor for frequency in plain.frequencies)
    return Rope(frequencies, 1.0, int(plain.context_length * factor))


def _llama3(plain: Rope, options: Options) -> Rope:
    """Slows the dimensions that turn only a few times within the original context."""
    factor, original = options.number("factor"), options.integer(_ORIGINAL, plain.context_length)
    few, many = options.number("low_freq_factor"), options.number("high_freq_factor")
    if many <= few:
        options.refuse("high_freq_factor must be above low_freq_factor")
    frequencies = tuple(
        _slow_down(frequency, factor, (many - original * frequency / math.tau) / (many - few))
        for frequency in plain.frequencies
    )
    return Rope(frequencies, 1.0, plain.context_length)


def _yarn(plain: Rope, options: Options) -> Rope:
    """Like Llama 3's, but it blends by dimension and sharpens the attention."""
    original = options.integer(_ORIGINAL, plain.context_length)
    factor = options.number("factor", plain.context_length / original)
    pairs, theta = len(plain.frequencies), options.number("rope_theta", 10000.0)
    if theta <= 1:
        options.refuse("YaRN needs a rope_theta above 1")

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (times * math.tau), theta)

    first = pair_that_turns(options.number("beta_fast", 32))
    last = pair_that_turns(options.number("beta_slow", 1))
    if options.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    frequencies = tuple(
        _slow_down(frequency, factor, (pair - first) / (last - first or 0.001))
        for pair, frequency in enumerate(plain.frequencies)
    )
    scale = options.number("attention_factor", 0.1 * math.log(max(factor, 1)) + 1)
    # Qwen's instructions for YaRN leave max_position_embeddings as it was.
    return Rope(frequencies, scale, max(plain.context_length, int(original * factor)))


# Each kind, with the parameters that it understands.
_KINDS: dict[str, tuple[Callable[[Rope, Options], Rope], set[str]]] = {
    "default": (lambda plain, _: plain, set()),
    "linear": (_linear, {"factor"}),
    "llama3": (_llama3, {"factor", _ORIGINAL, "low_freq_factor", "high_freq_factor"}),
    "yarn": (_yarn, {"factor", _ORIGINAL, "attention_factor", "beta_fast", "beta_slow", "truncate"}),
}
