"""Quantised weights, as every back end takes them, whichever format they were published in."""

from dataclasses import dataclass
from typing import Literal

import torch

# Every group of inputs that shares a scale is a multiple of this, unless it is the whole row.
SMALLEST_GROUP = 32


@dataclass(frozen=True, eq=False)
class Quantised:
    """`weight[o, i] = (values[o, i] - zeros[o, i // group]) * scales[o, i // group]`.

    Attributes:
        values: `[outputs, inputs]`: int8, float8_e4m3fn, or for `int4` uint8 from 0 to 15.
        scales: float32 `[outputs, groups]`. The last group may be short.
        group: The inputs that share a scale. For `int8` it is all of them.
        zeros: uint8, shaped as the scales. Only `int4` has them, and it always does.
    """

    kind: Literal["int8", "fp8", "int4"]
    values: torch.Tensor
    scales: torch.Tensor
    group: int
    zeros: torch.Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def dequantise(self) -> torch.Tensor:
        """Returns float32."""
        groups = torch.arange(self.shape[1]) // self.group
        steps = self.values.float() if self.zeros is None else self.values.float() - self.zeros[:, groups]
        return steps * self.scales[:, groups]


Weight = torch.Tensor | Quantised


def quantise_int8(weight: torch.Tensor) -> Quantised:
    """Rounds to the nearest of 255 steps, with a scale for each output."""
    wide = weight.float()
    scales = wide.abs().amax(dim=1, keepdim=True) / 127
    values = (wide / scales.clamp(min=torch.finfo().tiny)).round().to(torch.int8)
    return Quantised("int8", values, scales, weight.shape[1])
