"""Rotary position embeddings, and the ways of stretching them over a longer context."""

import json
import math
from dataclasses import dataclass
from functools import cache

from foredraft.errors import SetupError
from foredraft_engine.options import Options

_ORIGINAL = "original_max_position_embeddings"
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
# What a config.json may say about RoPE, in any spelling.
ROPE_OPTIONS = (
    *("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor"),
    *("max_position_embeddings", _ORIGINAL),
)


def check_rope_form(raw: Options, types: tuple[str, ...] = ROPE_TYPES) -> None:
    """Takes the file's own values, because transformers' errors would not say what is implemented."""
    for name in ("rope_scaling", "rope_parameters"):
        if not isinstance(given := raw.values.get(name) or {}, dict):
            raw.refuse(f"RoPE's parameters are {given!r}, not an object")
        if nested := [key for key, value in given.items() if isinstance(value, dict)]:
            raw.refuse(f"RoPE's parameter {nested[0]} is not implemented")
        Options({"rope_type": given.get("type")} | given, raw.source).only("rope_type", *types)


@dataclass(frozen=True)
class Rope:
    """With `n` frequencies, dimensions `i` and `i + n` turn by `position * frequencies[i]`, in float32.

    Dimensions from `2 * n` on are left alone.

    Attributes:
        parameters: transformers' `rope_parameters`, as JSON.
        positions: `max_position_embeddings`.
        context_length: The positions that the model can use.
    """

    parameters: str
    head_dim: int
    positions: int
    context_length: int

    @staticmethod
    def read(
        options: Options, head_dim: int, *, layer_type: str = "", may_be_partial: bool = False
    ) -> "Rope":
        """Takes a config that transformers has completed. It needs no torch."""
        rope = options.section("rope_parameters")
        rope = rope.section(layer_type) if layer_type else rope
        kind = rope.only("rope_type", *ROPE_TYPES, "longrope", "proportional")
        if not may_be_partial and kind != "proportional":
            rope.only("partial_rotary_factor", 1.0)
        turned = int(head_dim * rope.number("partial_rotary_factor", 1.0))
        if turned % 2 or not 0 < turned <= head_dim:
            options.refuse(f"partial_rotary_factor turns {turned} of a head's {head_dim} dimensions")
        theta = rope.number("rope_theta")
        positions = context = options.integer("max_position_embeddings")
        if kind == "linear":
            context = int(positions * rope.number("factor"))
        elif kind == "llama3":
            if rope.number("high_freq_factor") <= rope.number("low_freq_factor"):
                options.refuse("high_freq_factor must be above low_freq_factor")
        elif kind == "yarn":
            if theta <= 1:
                options.refuse("YaRN needs a rope_theta above 1")
            original = rope.integer(_ORIGINAL)
            # Qwen's instructions for YaRN leave max_position_embeddings as it was.
            context = max(positions, int(original * rope.number("factor", positions / original)))
        # Nulls stay, because transformers tells them from what is absent.
        given = (
            options.values["rope_parameters"][layer_type] if layer_type else options.values["rope_parameters"]
        )
        given = {name: one for name, one in given.items() if name != "type"}
        return Rope(json.dumps(given, sort_keys=True), head_dim, positions, context)

    @property
    def turned_dims(self) -> int:
        return int(self.head_dim * json.loads(self.parameters).get("partial_rotary_factor", 1))

    @property
    def frequencies(self) -> tuple[float, ...]:
        return _table(self)[0]

    @property
    def scale(self) -> float:
        """Multiplies every cosine and sine, for queries and keys alike."""
        return _table(self)[1]


@cache
def _table(rope: Rope) -> tuple[tuple[float, ...], float]:
    parameters = json.loads(rope.parameters)
    if parameters["rope_type"] == "default":
        # transformers has no shared function for this one.
        theta, turned = parameters["rope_theta"], rope.turned_dims
        return tuple(theta ** (-at / turned) for at in range(0, turned, 2)), 1.0

    # Imported late, because they load torch.
    from transformers import PreTrainedConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config = PreTrainedConfig()
    sizes = {"head_dim": rope.head_dim, "hidden_size": rope.head_dim, "num_attention_heads": 1}
    config.update(sizes | {"max_position_embeddings": rope.positions, "rope_parameters": parameters})
    try:
        # LongRoPE has a table for short sequences too, but a key that is cached must suit every length.
        table, scale = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config, seq_len=rope.context_length)
        frequencies, scale = tuple(table.tolist()), float(scale)
    except (TypeError, ValueError, ArithmeticError) as error:
        raise SetupError(f"cannot use RoPE's parameters {rope.parameters}: {error}") from error
    # Proportional RoPE gives its last pairs a frequency of zero.
    if not (all(0 <= one < math.inf for one in (*frequencies, scale)) and frequencies[0] and scale):
        raise SetupError(f"cannot use RoPE's parameters {rope.parameters}: they give no positive table")
    return frequencies, scale
