"""Weights held at 8 or 4 bits, and how a kernel reads a tile of them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl

from foredraft_engine.backends.cuda.kernels.arithmetic import STRICT, to_bfloat16, widen
from foredraft_engine.backends.cuda.kernels.layout import HEADER, RECORD, TOKEN

# Each half of a tile's inputs lies within one group.
_HALF = tl.constexpr(32)
TILE_INPUTS = tl.constexpr(2 * _HALF.value)
_TOKENS_EACH = 16

Kind = Literal["int8", "fp8", "int4"]


class Unpacked(NamedTuple):
    """The fields of a `Quantised`, whose module needs more than a bare GPU image has."""

    kind: Kind
    values: torch.Tensor
    scales: torch.Tensor
    group: int
    zeros: torch.Tensor | None = None


@dataclass(frozen=True, eq=False)
class Packing:
    """How to read a matrix of bytes, whose rows are padded to whole tiles.

    In `int4`, a tile's first half lies in the low bits of its bytes, and its second half in the high bits.

    Attributes:
        scales: float32 `[group, output]`. In `int4` a scale's four lowest bits are the zero point, which
            saves a load. A scale that was published in 16 bits has nothing there.
    """

    kind: Kind
    inputs: int
    group: int
    scales: torch.Tensor


def pack(weight: Unpacked, device: torch.device) -> tuple[torch.Tensor, Packing]:
    outputs, inputs = weight.values.shape
    if weight.group < inputs and (weight.kind == "int8" or weight.group % _HALF.value):
        raise ValueError(f"{weight.kind} weights of {inputs} inputs cannot have groups of {weight.group}")
    values = weight.values.to(device).view(torch.uint8)
    values = torch.nn.functional.pad(values, (0, -inputs % TILE_INPUTS.value)).contiguous()
    scales = weight.scales.to(device, torch.float32, copy=True)
    if weight.zeros is not None:
        low, high = values.view(outputs, -1, 2, _HALF.value).unbind(2)
        values = torch.add(low, high, alpha=16).flatten(1)
        bits = scales.view(torch.int32).bitwise_and(~15).bitwise_or(weight.zeros.to(device))
        scales = bits.view(torch.float32)
    return values, Packing(weight.kind, inputs, min(weight.group, inputs), scales.t().contiguous())


@triton.jit
def load_tile(
    packed: tl.tensor,
    scales: tl.tensor,
    output: tl.tensor,
    exists: tl.tensor,
    first: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    group: tl.tensor,
    KIND: tl.constexpr,
) -> tl.tensor:
    """Returns bfloat16 `[output, input]` from input `first`. `int8` is exact, and is left to be scaled."""
    column = tl.arange(0, TILE_INPUTS)[None, :]
    tile = output.to(tl.int64)[:, None] * tl.cdiv(inputs, TILE_INPUTS) + first // TILE_INPUTS
    if KIND == "int4":
        stored = tl.load(packed + tile * _HALF + column % _HALF, exists[:, None], 0)
    else:
        stored = tl.load(packed + tile * TILE_INPUTS + column, exists[:, None], 0)
    if KIND == "int8":
        weights = widen(stored.to(tl.int8, bitcast=True))
    else:
        second = tl.minimum(first + _HALF, inputs - 1)
        early = tl.load(scales + first // group * outputs + output, exists, 0)
        late = tl.load(scales + second // group * outputs + output, exists, 0)
        scale = tl.where(column < _HALF, early[:, None], late[:, None])
        if KIND == "int4":
            bits = scale.to(tl.int32, bitcast=True)
            steps = ((stored.to(tl.int32) >> (column // _HALF * 4)) & 15) - (bits & 15)
            weights = to_bfloat16(steps.to(tl.float32) * (bits & -16).to(tl.float32, bitcast=True))
        else:
            weights = to_bfloat16(_from_e4m3(stored) * scale)
    return weights


@triton.jit
def _from_e4m3(stored: tl.tensor) -> tl.tensor:
    """Ampere has no such type. Moved into a float16, any value, subnormal or not, is 256 times too small."""
    bits = stored.to(tl.int32)
    half = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)
    return half.to(tl.float32) * 256


@triton.jit(do_not_specialize=["row_count", "first", "count", "group"])
def _take_tokens(
    packed: tl.tensor,
    scales: tl.tensor,
    plan: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    group: tl.tensor,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, start = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * TILE_INPUTS
    token = tl.load(plan + HEADER + row * RECORD + TOKEN, row < row_count, -1) - first
    held = (token >= 0) & (token < count)
    values = load_tile(packed, scales, token, held, start, count, width, group, KIND).to(tl.float32)
    if KIND == "int8":
        values *= tl.load(scales + token, held, 0)[:, None]
    column = start + tl.arange(0, TILE_INPUTS)[None, :]
    exists = (row < row_count)[:, None] & (column < width)
    tl.store(out + row.to(tl.int64)[:, None] * width + column, values, exists)


def take_tokens(
    packed: torch.Tensor, packing: Packing, plan: torch.Tensor, rows: int, first: int = 0
) -> torch.Tensor:
    """Looks up the plan's tokens in a table that starts at `first`, as float32. Misses give zeros."""
    out = packing.scales.new_empty(rows, packing.inputs)
    _take_tokens[triton.cdiv(rows, _TOKENS_EACH), triton.cdiv(packing.inputs, TILE_INPUTS.value)](
        *(packed, packing.scales, plan, out, rows, first, len(packed), packing.inputs, packing.group),
        *(packing.kind, _TOKENS_EACH),
        **STRICT,
    )
    return out
