"""A row-invariant matrix product.

The inputs are cut into spans that depend on the matrix's shape alone, and a result is the spans' sums added
from left to right. With few rows each span has programs of its own, which fills the chip, and the next kernel
adds the parts. With many rows one program adds them, in the same order.

Quantised weights become bfloat16 a tile at a time, on their way from memory to the tensor cores.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
import triton
import triton.language as tl

from foredraft_engine.backends.cuda.kernels.arithmetic import STRICT, dot, to_bfloat16
from foredraft_engine.backends.cuda.kernels.packing import TILE_INPUTS, Packing, load_tile
from foredraft_engine.backends.cuda.kernels.rowwise import MAX_PARTS

_DEPTH: int = TILE_INPUTS.value
_MIN_SPAN = 512
# About two for each multiprocessor of an H100. It decides the spans, so it cannot come from the device.
_PROGRAMS_WANTED = 256
# Rows, outputs, warps, pipeline stages.
_TILES = ((16, 64, 4, 5), (64, 64, 4, 4), (128, 128, 8, 3))
# Few rows wait for memory, and narrower weights need more tiles under way to keep it as busy.
_PACKED_TILES = ((16, 64, 4, 8), *_TILES[1:])
# A step of each size uses another tile, and so another compiled kernel.
TILE_ROWS = tuple(tile[0] for tile in _TILES)


@dataclass(frozen=True, eq=False)
class Matrix:
    """bfloat16 `[outputs, inputs]`, or bytes with a `packing`, and a float32 bias.

    In a gated one, gate and up outputs alternate.
    """

    weight: torch.Tensor
    bias: torch.Tensor | None = None
    gated: bool = False
    packing: Packing | None = None

    @classmethod
    def interleave(cls, gate: torch.Tensor, up: torch.Tensor) -> Self:
        return cls(torch.stack([gate, up], dim=1).flatten(0, 1), gated=True)

    def gate(self, up: Self) -> Self:
        """Returns the gated matrix in which this one gates `up`, which has the same format."""
        both = self.interleave(self.weight, up.weight)
        if self.packing and up.packing:
            scales = torch.stack([self.packing.scales, up.packing.scales], dim=2).flatten(1)
            return replace(both, packing=replace(self.packing, scales=scales))
        return both

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.weight), self.packing.inputs if self.packing else self.weight.shape[1]

    @property
    def span(self) -> int:
        outputs, inputs = self.shape
        wanted = 1 if self.gated else triton.cdiv(_PROGRAMS_WANTED, triton.cdiv(outputs, _TILES[0][1]))
        spans = max(1, min(triton.next_power_of_2(wanted), inputs // _MIN_SPAN, MAX_PARTS.value))
        return int(triton.cdiv(inputs, spans * _DEPTH) * _DEPTH)


@triton.jit
def _silu_times(pairs: tl.tensor) -> tl.tensor:
    gate, up = tl.split(pairs)
    return to_bfloat16(gate / (1 + tl.exp(-gate)) * up)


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
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    part = tl.program_id(2)
    row_exists, output_exists = row < row_count, output < outputs
    weight_starts = weight + output.to(tl.int64)[:, None] * inputs
    row_starts = rows + row.to(tl.int64)[None, :] * inputs

    # The weights are the left operand, so that every tile, however few its rows, is large enough for the
    # same family of tensor-core instructions.
    total = tl.full((OUTPUTS, ROWS), 0, tl.float32)
    if bias is not None:
        total += tl.load(bias + output, output < tl.where(part == 0, outputs, 0), 0)[:, None]
    for index in range(spans_each):
        first = (part * spans_each + index) * span
        partial = tl.full((OUTPUTS, ROWS), 0, tl.float32)
        for offset in range(0, tl.minimum(span, inputs - first), DEPTH):
            at = first + offset + tl.arange(0, DEPTH)
            if KIND is None:
                held = output_exists[:, None] & (at < inputs)[None, :]
                weights = tl.load(weight_starts + at[None, :], held, 0)
            else:
                weights = load_tile(
                    weight, scales, output, output_exists, first + offset, outputs, inputs, group, KIND
                )
            values = tl.load(row_starts + at[:, None], row_exists[None, :] & (at < inputs)[:, None], 0)
            partial = dot(weights, values, partial)
        if KIND == "int8":
            partial *= tl.load(scales + output, output_exists, 0)[:, None]
        total += partial

    place = (part * row_count + row).to(tl.int64)[:, None]
    if GATED:
        pair = tl.program_id(1) * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)
        activated = _silu_times(tl.reshape(tl.trans(total), (ROWS, OUTPUTS // 2, 2)))
        exists = row_exists[:, None] & (pair < outputs // 2)[None, :]
        tl.store(out + place * (outputs // 2) + pair[None, :], activated, exists)
    else:
        exists = row_exists[:, None] & output_exists[None, :]
        tl.store(out + place * outputs + output[None, :], tl.trans(total), exists)


def matmul(rows: torch.Tensor, matrix: Matrix) -> torch.Tensor:
    """Returns float32 parts `[part, row, output]` to be added in order, or bfloat16 SwiGLU if it is gated."""
    count, (outputs, inputs), span = len(rows), matrix.shape, matrix.span
    packing, tiles = matrix.packing, _PACKED_TILES if matrix.packing else _TILES
    tile_rows, tile_outputs, warps, stages = next((one for one in tiles if count <= one[0]), tiles[-1])
    grid = (triton.cdiv(count, tile_rows), triton.cdiv(outputs, tile_outputs))
    spans = triton.cdiv(inputs, span)
    parts = 1 if count > 2 * _TILES[-1][0] else spans
    if matrix.gated:
        out = rows.new_empty(1, count, outputs // 2)
    else:
        out = rows.new_empty(parts, count, outputs, dtype=torch.float32)
    _matmul[(*grid, parts)](
        *(rows, matrix.weight, matrix.bias, out, count, outputs, inputs, span, spans // parts),
        *((packing.scales, packing.group, packing.kind) if packing else (None, None, None)),
        *(matrix.gated, tile_rows, tile_outputs, _DEPTH),
        num_warps=warps,
        num_stages=stages,
        **STRICT,
    )
    return out


@triton.jit
def _swiglu(pairs: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * width + column
    both = tl.load(pairs + 2 * at[:, None] + tl.arange(0, 2)[None, :], (column < width)[:, None], 0)
    tl.store(out + at, _silu_times(both.to(tl.float32)), column < width)


def library_matmul(rows: torch.Tensor, matrix: Matrix) -> torch.Tensor:
    """Like `matmul`, but by cuBLAS: one bfloat16 part, whose bits depend on the number of rows."""
    if matrix.packing:
        # cuBLAS would need a bfloat16 copy, and writing one costs more than the whole product.
        return matmul(rows, matrix)
    bias = None if matrix.bias is None else matrix.bias.to(torch.bfloat16)
    product = torch.nn.functional.linear(rows, matrix.weight, bias)
    if not matrix.gated:
        return product.unsqueeze(0)
    count, width, block = len(rows), product.shape[1] // 2, 1024
    out = rows.new_empty(1, count, width)
    _swiglu[count, triton.cdiv(width, block)](product, out, width, block, **STRICT)
    return out
