"""Puts a model's matrices on the device, in the format that the kernels will read."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from foredraft_engine.backends.cuda.kernels.experts import RecordFormat
from foredraft_engine.backends.cuda.kernels.matmul import Matrix
from foredraft_engine.backends.cuda.kernels.packing import Unpacked, pack
from foredraft_engine.backends.interface import Expert
from foredraft_engine.layer_specs import Activation, ExpertsSpec
from foredraft_engine.quantised import Quantised, Weight, quantise_int8

# Quantising takes several float32 copies, which would be gigabytes for a whole head.
_OUTPUTS_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class Experts:
    """One layer's. `records` is bytes `[expert, record]`, on the host if there is an expert cache."""

    spec: ExpertsSpec
    form: RecordFormat
    records: torch.Tensor
    scales: torch.Tensor | None


@dataclass(frozen=True)
class WeightLoader:
    """With `int8`, weights that arrive as floats are quantised."""

    where: torch.device
    int8: bool

    def matrix(self, weight: Weight, bias: torch.Tensor | None = None, *, quantise: bool = True) -> Matrix:
        if self.int8 and quantise and not isinstance(weight, Quantised):
            weight = self._quantise(weight)
        bias = None if bias is None else self._place(bias, torch.float32)
        if isinstance(weight, Quantised):
            fields = Unpacked(weight.kind, weight.values, weight.scales, weight.group, weight.zeros)
            packed, packing = pack(fields, self.where)
            return Matrix(packed, bias, packing=packing, precise=not quantise)
        return Matrix(self._place(weight, torch.bfloat16), bias, precise=not quantise)

    def gated_matrix(
        self,
        gate: Weight,
        up: Weight,
        activation: Activation,
        gate_bias: torch.Tensor | None = None,
        up_bias: torch.Tensor | None = None,
    ) -> Matrix:
        if _format(gate) != _format(up):
            # One product reads both, so they need a common format.
            gate, up = (one.dequantise() if isinstance(one, Quantised) else one for one in (gate, up))
        return self.matrix(gate, gate_bias).gate(self.matrix(up, up_bias), activation)

    def experts(
        self,
        spec: ExpertsSpec,
        read: Callable[[int], Expert],
        scales: torch.Tensor | None,
        allocate: Callable[[int, int], torch.Tensor],
    ) -> Experts:
        """Only one expert at a time passes through the device, on its way into what `allocate` gives."""

        def load(index: int) -> tuple[Matrix, Matrix]:
            expert = read(index)
            gate_bias, up_bias, down_bias = expert.biases or (None, None, None)
            gate_up = self.gated_matrix(expert.gate, expert.up, spec.activation, gate_bias, up_bias)
            return gate_up, self.matrix(expert.down, down_bias)

        form = RecordFormat.of(*(first := load(0)))
        records = allocate(spec.count, form.size)
        for index in range(spec.count):
            form.write(records.select(0, index), *(load(index) if index else first))
        return Experts(spec, form, records, None if scales is None else self._place(scales, torch.float32))

    def _quantise(self, weight: torch.Tensor) -> Quantised:
        parts = [quantise_int8(part.to(self.where)) for part in torch.split(weight, _OUTPUTS_AT_ONCE)]
        values, scales = torch.cat([one.values for one in parts]), torch.cat([one.scales for one in parts])
        return replace(parts[0], values=values, scales=scales)

    def _place(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return tensor.to(self.where, dtype, copy=True, memory_format=torch.contiguous_format)


def _format(weight: Weight) -> tuple[str, int] | None:
    return (weight.kind, min(weight.group, weight.shape[1])) if isinstance(weight, Quantised) else None
