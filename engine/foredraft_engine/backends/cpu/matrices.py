"""Hands weights of any format to the kernels."""

from collections.abc import Sequence

import torch

from foredraft_engine.backends.cpu import _native
from foredraft_engine.lora import Target, Update
from foredraft_engine.quantised import Quantised, Weight, quantise_int8

# Quantising this many outputs at a time keeps the float32 copies in the CPU's cache.
_OUTPUTS_AT_ONCE = 64


def quantise(weight: torch.Tensor) -> Quantised:
    values = torch.empty(weight.shape, dtype=torch.int8)
    scales = torch.empty(len(weight), 1, dtype=torch.float32)
    for first in range(0, len(weight), _OUTPUTS_AT_ONCE):
        outputs = slice(first, first + _OUTPUTS_AT_ONCE)
        part = quantise_int8(weight[outputs])
        values[outputs], scales[outputs] = part.values, part.scales
    return Quantised("int8", values, scales, weight.shape[1])


def as_floats(values: torch.Tensor | None) -> list[float]:
    return [] if values is None else values.tolist()


def pack(device: _native.Device, weight: Weight, bias: torch.Tensor | None) -> _native.Matrix:
    biases = as_floats(bias)
    if not isinstance(weight, Quantised):
        values = weight.to(torch.bfloat16).contiguous().view(torch.uint8)
        return _native.Matrix(device, values.numpy(), _native.Format.bfloat16, biases)
    return _native.Matrix(
        device,
        weight.values.contiguous().view(torch.uint8).numpy(),
        _native.Format[weight.kind],
        biases,
        weight.scales.contiguous().numpy(),
        None if weight.zeros is None else weight.zeros.contiguous().numpy(),
        weight.group,
    )


def pack_adapter(targets: Sequence[Target[_native.Matrix]], updates: Sequence[Update]) -> _native.Adapter:
    given = list(zip(targets, updates, strict=True))
    words = sum(
        _native.Adapter.count_words(sum(len(a) for a, _ in update), target.inputs, target.matrix.outputs)
        for target, update in given
    )
    adapter = _native.Adapter(words)
    for target, update in given:
        a, b = torch.cat([pair.a for pair in update]), torch.block_diag(*(pair.b for pair in update))  # type: ignore[no-untyped-call]
        b = _interleave(*b.chunk(2)) if target.gated else b
        adapter.add(*(half.contiguous().view(torch.uint16).numpy() for half in (a, b)))
    return adapter


def interleave(gate: Weight, up: Weight) -> Weight:
    """Gives each panel some gate columns and the matching up columns. Unlike formats become floats."""
    if (
        isinstance(gate, Quantised)
        and isinstance(up, Quantised)
        and (gate.kind, gate.group) == (up.kind, up.group)
    ):
        values = _interleave(gate.values.view(torch.uint8), up.values.view(torch.uint8))
        zeros = None if gate.zeros is None or up.zeros is None else _interleave(gate.zeros, up.zeros)
        scales = _interleave(gate.scales, up.scales)
        return Quantised(gate.kind, values.view(gate.values.dtype), scales, gate.group, zeros)
    return _interleave(*(half.dequantise() if isinstance(half, Quantised) else half for half in (gate, up)))


def interleave_biases(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return _interleave(gate[:, None], up[:, None])[:, 0]


def _interleave(*halves: torch.Tensor) -> torch.Tensor:
    padding = (0, 0, 0, -len(halves[0]) % _native.PANEL)
    panels = [
        torch.unflatten(torch.nn.functional.pad(half, padding), 0, (-1, _native.PANEL // 2))
        for half in halves
    ]
    return torch.cat(panels, dim=1).flatten(0, 1)
