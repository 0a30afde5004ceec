"""Rotary position embeddings, and the ways of stretching them over a longer context."""

import json
import math
from dataclasses import dataclass
from functools import cached_property

from foredraft.errors import SetupError
from foredraft_engine.options import Options

_ORIGINAL = "original_max_position_embeddings"
_KINDS = ("default", "linear", "llama3", "yarn")
# What a config.json may say about RoPE, in any spelling.
ROPE_OPTIONS = (
    *("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor"),
    *("max_position_embeddings", _ORIGINAL),
)


def check_rope_form(raw: Options) -> None:
    """Takes the file's own values, because transformers' errors would not say what is implemented."""
    for name in ("rope_scaling", "rope_parameters"):
        if not isinstance(given := raw.values.get(name) or {}, dict):
            raw.refuse(f"RoPE's parameters are {given!r}, not an object")
        if nested := [key for key, value in given.items() if isinstance(value, dict)]:
            raw.refuse(f"RoPE's parameter {nested[0]} is not implemented")
        Options({"rope_type": given.get("type")} | given, raw.source).only("rope_type", *_KINDS)


@dataclass(frozen=True)
class Rope:
    """With `n` frequencies, dimensions `i` and `i + n` turn by `position * frequencies[i]`, a float32 product.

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
    def read(options: Options, head_dim: int) -> "Rope":
        """Takes a config that transformers has completed. It needs no torch."""
        rope = options.section("rope_parameters")
        rope.only("partial_rotary_factor", 1.0)
        kind = rope.only("rope_type", *_KINDS)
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
        given = {name: one for name, one in options.values["rope_parameters"].items() if name != "type"}
        return Rope(json.dumps(given, sort_keys=True), head_dim, positions, context)

    @property
    def frequencies(self) -> tuple[float, ...]:
        return self._table[0]

    @property
    def scale(self) -> float:
        """Multiplies every cosine and sine, for queries and keys alike."""
        return self._table[1]

    @cached_property
    def _table(self) -> tuple[tuple[float, ...], float]:
        parameters = json.loads(self.parameters)
        if parameters["rope_type"] == "default":
            # transformers has no shared function for this one.
            theta = parameters["rope_theta"]
            return tuple(theta ** (-at / self.head_dim) for at in range(0, self.head_dim, 2)), 1.0

        # Imported late, because they load torch.
        from transformers import PreTrainedConfig
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        config = PreTrainedConfig()
        sizes = {"head_dim": self.head_dim, "hidden_size": self.head_dim, "num_attention_heads": 1}
        config.update(sizes | {"max_position_embeddings": self.positions, "rope_parameters": parameters})
        try:
            table, scale = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config)
            frequencies, scale = tuple(table.tolist()), float(scale)
        except (TypeError, ValueError, ArithmeticError) as error:
            raise SetupError(f"cannot use RoPE's parameters {self.parameters}: {error}") from error
        if not all(0 < one < math.inf for one in (*frequencies, scale)):
            raise SetupError(f"cannot use RoPE's parameters {self.parameters}: they give no positive table")
        return frequencies, scale
