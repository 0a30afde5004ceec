"""The experts' two products, each in one launch for all experts, as in vLLM's fused_moe.

A program multiplies one tile of an expert's rows by one tile of its outputs, over all the inputs in order.
Programs that read the same weights are neighbours, so memory delivers each touched expert once.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl

from foredraft_engine.backends.cuda.kernels.activations import activate_pairs
from foredraft_engine.backends.cuda.kernels.arithmetic import STRICT, is_hopper
from foredraft_engine.backends.cuda.kernels.matmul import Matrix, sum_span
from foredraft_engine.backends.cuda.kernels.packing import Kind
from foredraft_engine.backends.cuda.kernels.routing import Routing
from foredraft_engine.backends.cuda.kernels.tiles import Tile, expert_tile, expert_tiles
from foredraft_engine.layer_specs import Activation, ExpertsSpec

_ALIGNMENT = 256
_ALIGNED_BITS = tl.constexpr(8 * _ALIGNMENT)


class _Field(NamedTuple):
    start: int
    size: int
    dtype: torch.dtype

    def of(self, records: torch.Tensor) -> torch.Tensor:
        return records.narrow(-1, self.start, self.size).view(self.dtype)


class _Product(NamedTuple):
    """`fields` say where its weights, scales and bias lie."""

    shape: tuple[int, int]
    kind: Kind | None
    group: int | None
    fields: tuple[_Field | None, ...]


def _tensors(matrix: Matrix) -> tuple[torch.Tensor | None, ...]:
    return matrix.weight, matrix.packing.scales if matrix.packing else None, matrix.bias


@dataclass(frozen=True)
class RecordFormat:
    """An expert is one run of bytes, a *record*, so that a single copy moves it."""

    gate_up: _Product
    down: _Product
    size: int

    @classmethod
    def of(cls, gate_up: Matrix, down: Matrix) -> Self:
        size = 0

        def place(matrix: Matrix) -> Iterator[_Field | None]:
            nonlocal size
            for tensor in _tensors(matrix):
                yield None if tensor is None else _Field(size, tensor.nbytes, tensor.dtype)
                size += 0 if tensor is None else triton.cdiv(tensor.nbytes, _ALIGNMENT) * _ALIGNMENT

        def describe(matrix: Matrix) -> _Product:
            kind, group = (matrix.packing.kind, matrix.packing.group) if matrix.packing else (None, None)
            return _Product(matrix.shape, kind, group, tuple(place(matrix)))

        return cls(describe(gate_up), describe(down), size)

    def write(self, record: torch.Tensor, gate_up: Matrix, down: Matrix) -> None:
        if self.of(gate_up, down) != self:
            raise ValueError("the experts of a layer must be stored alike")
        for product, matrix in ((self.gate_up, gate_up), (self.down, down)):
            for field, tensor in zip(product.fields, _tensors(matrix), strict=True):
                if field and tensor is not None:
                    field.of(record).copy_(tensor.flatten())


class Resident(NamedTuple):
    """Bytes `[slot, record]` on the device, and the slot of each expert that is in use."""

    records: torch.Tensor
    slots: torch.Tensor


@triton.jit
def _field(first: tl.tensor, units: tl.tensor) -> tl.tensor:
    """Moves a pointer by so many times the alignment, which the compiler can then rely on."""
    return first + units * (_ALIGNED_BITS // first.dtype.element_ty.primitive_bitwidth)


@triton.jit(
    do_not_specialize=["row_count", "record_units", "group"],
    do_not_specialize_on_alignment=["slots", "tally"],
)
def _expert_matmul(
    rows: tl.tensor,
    tally: tl.tensor,
    pairs: tl.tensor,
    pair_weights: tl.tensor,
    slots: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    record_units: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    group: tl.tensor,
    KIND: tl.constexpr,
    ACTIVATION: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    experts, tile = tl.arange(0, BLOCK), tl.program_id(0)
    counts, all_slots = (
        tl.load(tally + experts, experts < COUNT, 0),
        tl.load(slots + experts, experts < COUNT),
    )
    tiles = (counts + ROWS - 1) // ROWS
    ends = tl.cumsum(tiles)
    # A graph fixes the number of programs, at the most that any routing needs.
    if tile < tl.max(ends):
        ours = (ends - tiles <= tile) & (tile < ends)
        first = tl.sum(tl.where(ours, experts * row_count + (tile - ends + tiles) * ROWS, 0))
        row_exists = first + tl.arange(0, ROWS) < tl.sum(tl.where(ours, experts * row_count + counts, 0))
        pair = tl.load(pairs + first + tl.arange(0, ROWS), row_exists, 0)
        record = tl.sum(tl.where(ours, all_slots, 0)).to(tl.int64) * record_units
        own_scales = None if scales is None else _field(scales, record)
        first_output, source = tl.program_id(1) * OUTPUTS, pair if ACTIVATION is None else pair % row_count
        # fmt: off
        total = sum_span(
            rows, source * inputs, row_exists, _field(weight, record), own_scales, first_output,
            0, inputs, outputs, inputs, group, KIND, OUTPUTS, DEPTH,
        )
        # fmt: on
        output, out_row = first_output + tl.arange(0, OUTPUTS), pair.to(tl.int64)[:, None]
        if bias is not None:
            total += tl.load(_field(bias, record) + output, output < outputs, 0)[:, None]
        if ACTIVATION is None:
            total *= tl.load(pair_weights + pair, row_exists, 0)[None, :]
            exists = row_exists[:, None] & (output < outputs)[None, :]
            tl.store(out + out_row * outputs + output[None, :], tl.trans(total), exists)
        else:
            column = tl.program_id(1) * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)
            activated = activate_pairs(tl.reshape(tl.trans(total), (ROWS, OUTPUTS // 2, 2)), ACTIVATION)
            exists = row_exists[:, None] & (column < outputs // 2)[None, :]
            tl.store(out + out_row * (outputs // 2) + column[None, :], activated, exists)


def _multiply(
    rows: torch.Tensor,
    routing: Routing,
    resident: Resident,
    product: _Product,
    activation: Activation | None,
    tile: Tile,
    out: torch.Tensor,
) -> None:
    (count, row_count), pairs, (outputs, inputs) = routing.pairs.shape, routing.weights.numel(), product.shape
    touched = min(count, pairs)
    tiles = min(touched + (pairs - touched) // tile.rows, touched * triton.cdiv(row_count, tile.rows))
    first_record = resident.records.select(0, 0)
    _expert_matmul[tiles, triton.cdiv(outputs, tile.outputs)](
        *(rows, *routing, resident.slots, *(field and field.of(first_record) for field in product.fields)),
        *(out, row_count, resident.records.shape[1] // _ALIGNMENT, outputs, inputs, product.group),
        *(product.kind, activation, count, triton.next_power_of_2(count)),
        *(tile.rows, tile.outputs, tile.depth),
        num_warps=tile.warps,
        num_stages=tile.stages,
        # Left free, the assembler spills a little of int4's unpacking to reach a round number of registers.
        maxnreg=255 if product.kind == "int4" else None,
        **STRICT,
    )


def run_experts(
    rows: torch.Tensor,
    spec: ExpertsSpec,
    routing: Routing,
    form: RecordFormat,
    resident: Resident,
    results: torch.Tensor,
    tile: Tile | None = None,
) -> None:
    """Fills float32 `results`, `[rank, row, hidden]`, with the weighted outputs: parts to add in order."""
    tiles = expert_tiles(packed=bool(form.gate_up.kind or form.down.kind), hopper=is_hopper(rows.device))
    tile = tile or expert_tile(tiles, len(rows), spec.top_k / spec.count)
    inner = rows.new_empty(spec.top_k * len(rows), form.down.shape[1])
    _multiply(rows, routing, resident, form.gate_up, spec.activation, tile, inner)
    _multiply(inner, routing, resident, form.down, None, tile, results)
