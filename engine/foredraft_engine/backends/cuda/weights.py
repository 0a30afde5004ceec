"""Puts a model's matrices on the device, in the format that the kernels will read."""

from dataclasses import dataclass, replace

import torch

from foredraft_engine.backends.cuda.kernels.matmul import Matrix
from foredraft_engine.backends.cuda.kernels.packing import Unpacked, pack
from foredraft_engine.quantised import Quantised, Weight, quantise_int8

# Quantising takes several float32 copies, which would be gigabytes for a whole head.
_OUTPUTS_AT_ONCE = 4096


@dataclass(frozen=True)
class WeightLoader:
    """With `int8`, weights that arrive as floats are quantised."""

    where: torch.device
    int8: bool

    def matrix(self, weight: Weight, bias: torch.Tensor | None = None) -> Matrix:
        if self.int8 and not isinstance(weight, Quantised):
            weight = self._quantise(weight)
        bias = None if bias is None else self._place(bias, torch.float32)
        if isinstance(weight, Quantised):
            fields = Unpacked(weight.kind, weight.values, weight.scales, weight.group, weight.zeros)
            packed, packing = pack(fields, self.where)
            return Matrix(packed, bias, packing=packing)
        return Matrix(self._place(weight, torch.bfloat16), bias)

    def gated_matrix(self, gate: Weight, up: Weight) -> Matrix:
        if _format(gate) != _format(up):
            # One product reads both, so they need a common format.
            gate, up = (one.dequantise() if isinstance(one, Quantised) else one for one in (gate, up))
        return self.matrix(gate).gate(self.matrix(up))

    def _quantise(self, weight: torch.Tensor) -> Quantised:
        parts = [quantise_int8(part.to(self.where)) for part in torch.split(weight, _OUTPUTS_AT_ONCE)]
        values, scales = torch.cat([one.values for one in parts]), torch.cat([one.scales for one in parts])
        return replace(parts[0], values=values, scales=scales)

    def _place(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return tensor.to(self.where, dtype, copy=True, memory_format=torch.contiguous_format)


def _format(weight: Weight) -> tuple[str, int] | None:
    return (weight.kind, min(weight.group, weight.shape[1])) if isinstance(weight, Quantised) else None
