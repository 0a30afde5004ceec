"""Quantised weights, as every back end takes them, whichever format they were published in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from foredraft_engine.weight_scheme import SMALLEST_GROUP

__all__ = ["FP4_VALUES", "SMALLEST_GROUP", "Quantised", "Weight", "join_rows", "pad_rows", "quantise_int8"]

FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


@dataclass(frozen=True, eq=False)
class Quantised:
    """`weight[o, i] = (values[o, i] - zeros[o, i // group]) * scales[o, i // group]`.

    Attributes:
        values: `[outputs, inputs]`: int8, float8_e4m3fn, or for `int4` uint8 from 0 to 15. For `mxfp4`
            they are uint8 indexes into `FP4_VALUES`, and the scales are powers of two, for groups of 32.
        scales: float32 `[outputs, groups]`. The last group may be short.
        group: The inputs that share a scale. It is all of them, always so for `int8`, or a multiple of
            `SMALLEST_GROUP`.
        zeros: uint8, shaped as the scales. Only `int4` has them, and it always does.
    """

    kind: Literal["int8", "fp8", "int4", "mxfp4"]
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
        steps = torch.tensor(FP4_VALUES)[self.values.int()] if self.kind == "mxfp4" else self.values.float()
        return (steps if self.zeros is None else steps - self.zeros[:, groups]) * self.scales[:, groups]


Weight = torch.Tensor | Quantised


def quantise_int8(weight: torch.Tensor) -> Quantised:
    """Rounds to the nearest of 255 steps, with a scale for each output."""
    wide = weight.float()
    scales = wide.abs().amax(dim=1, keepdim=True) / 127
    values = (wide / scales.clamp(min=torch.finfo().tiny)).round().to(torch.int8)
    return Quantised("int8", values, scales, weight.shape[1])


def join_rows(parts: Sequence[Weight]) -> Weight:
    """Stacks matrices. Unlike formats become floats."""
    if len(parts) == 1:
        return parts[0]
    quantised = [part for part in parts if isinstance(part, Quantised)]
    formats = {(part.kind, part.group) for part in quantised}
    if len(quantised) < len(parts) or len(formats) > 1:
        return torch.cat([part.dequantise() if isinstance(part, Quantised) else part for part in parts])
    kind, group = formats.pop()
    zeros = [part.zeros for part in quantised if part.zeros is not None]
    values, scales = [part.values for part in quantised], [part.scales for part in quantised]
    return Quantised(kind, torch.cat(values), torch.cat(scales), group, torch.cat(zeros) if zeros else None)


def pad_rows(weight: Weight, count: int) -> Weight:
    """Appends rows of zeros."""

    def padded(tensor: torch.Tensor) -> torch.Tensor:
        return torch.cat([tensor, tensor.new_zeros(count, tensor.shape[1])])

    if not isinstance(weight, Quantised):
        return padded(weight)
    zeros = None if weight.zeros is None else padded(weight.zeros)
    return Quantised(weight.kind, padded(weight.values), padded(weight.scales), weight.group, zeros)
