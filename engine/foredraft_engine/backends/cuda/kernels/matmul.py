"""A row-invariant matrix product.

The inputs are cut into spans that depend on the matrix's shape alone, and a result is the spans' sums added
from left to right. With few rows each span has programs of its own, which fills the chip, and the next kernel
adds the parts. With many rows one program adds them, in the same order.

Quantised weights become bfloat16 a tile at a time, on their way from memory to the tensor cores.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
import triton
import triton.language as tl

from foredraft_engine.backends.cuda.kernels.activations import activate_pairs, gate_pairs
from foredraft_engine.backends.cuda.kernels.arithmetic import STRICT, dot
from foredraft_engine.backends.cuda.kernels.packing import HALF, TILE_INPUTS, Packing, load_halves, load_tile
from foredraft_engine.backends.cuda.kernels.rowwise import MAX_PARTS
from foredraft_engine.backends.cuda.kernels.tiles import (
    DEFAULT_PACKED_TILES,
    DEFAULT_TILES,
    Tile,
    Tiles,
    row_class,
)
from foredraft_engine.layer_specs import Activation

_DEPTH: int = TILE_INPUTS.value
_MIN_SPAN = 512
# About two for each multiprocessor of an H100. It decides the spans, so it cannot come from the device.
_PROGRAMS_WANTED, _OUTPUTS_EACH = 256, 64


@dataclass(frozen=True, eq=False)
class Matrix:
    """bfloat16 `[outputs, inputs]`, or bytes with a `packing`, and a float32 bias.

    In a gated one, gate and up outputs alternate, and the `activation` follows if there is one. `tiles` were
    chosen for it on the device, if any were. The products of a `precise` one are never rounded to bfloat16.
    """

    weight: torch.Tensor
    bias: torch.Tensor | None = None
    gated: bool = False
    packing: Packing | None = None
    tiles: Tiles = ()
    activation: Activation | None = None
    precise: bool = False

    @classmethod
    def interleave(cls, gate: torch.Tensor, up: torch.Tensor, activation: Activation = "silu") -> Self:
        return cls(torch.stack([gate, up], dim=1).flatten(0, 1), gated=True, activation=activation)

    def gate(self, up: Self, activation: Activation = "silu") -> Self:
        """Returns the gated matrix in which this one gates `up`, which has the same format."""
        both = self.interleave(self.weight, up.weight, activation)
        if self.bias is not None and up.bias is not None:
            both = replace(both, bias=torch.stack([self.bias, up.bias], dim=1).flatten())
        if self.packing and up.packing:
            scales = torch.stack([self.packing.scales, up.packing.scales], dim=2).flatten(1)
            return replace(both, packing=replace(self.packing, scales=scales))
        return both

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.weight), self.packing.inputs if self.packing else self.weight.shape[1]

    @cached_property
    def span(self) -> int:
        outputs, inputs = self.shape
        wanted = 1 if self.gated else triton.cdiv(_PROGRAMS_WANTED, triton.cdiv(outputs, _OUTPUTS_EACH))
        spans = max(1, min(triton.next_power_of_2(wanted), inputs // _MIN_SPAN, MAX_PARTS.value))
        return int(triton.cdiv(inputs, spans * _DEPTH) * _DEPTH)

    @property
    def spans(self) -> int:
        return int(triton.cdiv(self.shape[1], self.span))

    def tile(self, rows: int) -> Tile:
        return (self.tiles or (DEFAULT_PACKED_TILES if self.packing else DEFAULT_TILES))[row_class(rows)]


@triton.jit
def _load_rows(
    rows: tl.tensor, starts: tl.tensor, exists: tl.tensor, at: tl.tensor, inputs: tl.tensor
) -> tl.tensor:
    return tl.load(rows + (starts[None, :] + at[:, None]), exists[None, :] & (at < inputs)[:, None], 0)


@triton.jit
def sum_span(
    rows: tl.tensor,
    row_starts: tl.tensor,
    row_exists: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    first_output: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    group: tl.tensor,
    KIND: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Returns `[output, row]`: the products with `count` inputs from `first`, summed from nothing.

    The weights are the left operand, so that every tile, however few its rows, is large enough for the same
    family of tensor-core instructions.
    """
    output = first_output + tl.arange(0, OUTPUTS)
    output_exists = output < outputs
    # Offsets within a tile fit 32 bits, which saves registers.
    tile_weights = weight + first_output.to(tl.int64) * inputs
    weight_starts = tl.arange(0, OUTPUTS)[:, None] * inputs
    total = tl.full((OUTPUTS, row_starts.shape[0]), 0, tl.float32)
    for offset in range(0, count, DEPTH):
        if KIND == "mxfp4":
            at = first + offset + tl.arange(0, HALF)
            early, late = load_halves(weight, scales, output, output_exists, first + offset, outputs, inputs)
            total = dot(early, _load_rows(rows, row_starts, row_exists, at, inputs), total)
            total = dot(late, _load_rows(rows, row_starts, row_exists, at + HALF, inputs), total)
        else:
            at = first + offset + tl.arange(0, DEPTH)
            if KIND is None:
                held = output_exists[:, None] & (at < inputs)[None, :]
                weights = tl.load(tile_weights + (weight_starts + at[None, :]), held, 0)
            else:
                weights = load_tile(
                    weight, scales, output, output_exists, first + offset, outputs, inputs, group, KIND
                )
            total = dot(weights, _load_rows(rows, row_starts, row_exists, at, inputs), total)
    if KIND == "int8":
        total *= tl.load(scales + output, output_exists, 0)[:, None]
    return total


@triton.jit(do_not_specialize=["row_count", "spans_each", "group"])
def _matmul(
    rows: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    span: tl.tensor,
    spans_each: tl.tensor,
    scales: tl.tensor,
    group: tl.tensor,
    KIND: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    ONE_SPAN: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    part = tl.program_id(2)
    row_exists, output_exists = row < row_count, output < outputs
    tile_rows, row_starts = rows + tl.program_id(0).to(tl.int64) * ROWS * inputs, tl.arange(0, ROWS) * inputs

    total = tl.full((OUTPUTS, ROWS), 0, tl.float32)
    if bias is not None:
        total += tl.load(bias + output, output < tl.where(part == 0, outputs, 0), 0)[:, None]
    # Known to be one, the two sums need not be held at once, which leaves room for larger tiles.
    for index in range(1 if ONE_SPAN else spans_each):
        first = (part * spans_each + index) * span
        # fmt: off
        total += sum_span(
            tile_rows, row_starts, row_exists, weight, scales, tl.program_id(1) * OUTPUTS,
            first, tl.minimum(span, inputs - first), outputs, inputs, group, KIND, OUTPUTS, DEPTH,
        )
        # fmt: on

    out_row = (part * row_count + row).to(tl.int64)[:, None]
    if ACTIVATION is not None:
        pair = tl.program_id(1) * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)
        activated = activate_pairs(tl.reshape(tl.trans(total), (ROWS, OUTPUTS // 2, 2)), ACTIVATION)
        exists = row_exists[:, None] & (pair < outputs // 2)[None, :]
        tl.store(out + out_row * (outputs // 2) + pair[None, :], activated, exists)
    else:
        exists = row_exists[:, None] & output_exists[None, :]
        tl.store(out + out_row * outputs + output[None, :], tl.trans(total), exists)


def matmul(rows: torch.Tensor, matrix: Matrix, tile: Tile | None = None) -> torch.Tensor:
    """Returns float32 parts `[part, row, output]` to be added in order, or one activated bfloat16 part."""
    count, (outputs, inputs), packing = len(rows), matrix.shape, matrix.packing
    tile = tile or matrix.tile(count)
    parts = matrix.spans if tile.split else 1
    if matrix.activation:
        out = rows.new_empty(1, count, outputs // 2)
    else:
        out = rows.new_empty(parts, count, outputs, dtype=torch.float32)
    _matmul[triton.cdiv(count, tile.rows), triton.cdiv(outputs, tile.outputs), parts](
        *(rows, matrix.weight, matrix.bias, out, count, outputs, inputs, matrix.span, matrix.spans // parts),
        *((packing.scales, packing.group, packing.kind) if packing else (None, None, None)),
        *(matrix.activation, tile.rows, tile.outputs, tile.depth, parts == matrix.spans),
        num_warps=tile.warps,
        num_stages=tile.stages,
        # Left free, the assembler spills a little of int4's unpacking to reach a round number of registers.
        maxnreg=255 if packing and packing.kind == "int4" else None,
        **STRICT,
    )
    return out


def library_matmul(rows: torch.Tensor, matrix: Matrix) -> torch.Tensor:
    """Like `matmul`, but by cuBLAS: one bfloat16 part, whose bits depend on the number of rows."""
    # cuBLAS would need a bfloat16 copy of packed weights, and writing one costs more than the whole product.
    if matrix.packing or matrix.precise:
        return matmul(rows, matrix)
    bias = None if matrix.bias is None else matrix.bias.to(torch.bfloat16)
    product = torch.nn.functional.linear(rows, matrix.weight, bias)
    return gate_pairs(product, matrix.activation) if matrix.activation else product.unsqueeze(0)
