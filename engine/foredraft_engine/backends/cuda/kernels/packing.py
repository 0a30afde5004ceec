"""Weights held at 8 or 4 bits, and how a kernel reads a tile of them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl

from foredraft_engine.backends.cuda.kernels.arithmetic import INTERPRETED, STRICT, to_bfloat16, widen
from foredraft_engine.backends.cuda.kernels.layout import HEADER, RECORD, TOKEN

# Each half of a tile's inputs lies within one group.
HALF = tl.constexpr(32)
TILE_INPUTS = tl.constexpr(2 * HALF.value)
_TOKENS_EACH = 16
_INTERPRETED = tl.constexpr(INTERPRETED)
# Widens four FP4 values in 6 instructions a pair, where Triton's own arithmetic would not keep up with the
# memory. It is `_from_e2m1`, on the two halves of each register.
_FROM_E2M1 = """{{
.reg .b32 unit, zero;
mov.b32 unit, 0x7E807E80;
mov.b32 zero, 0x80008000;
.reg .b32 pair<2>;
prmt.b32 pair0, $2, 0, 0x4140;
prmt.b32 pair1, $2, 0, 0x4342;
and.b32 pair0, pair0, {mask};
and.b32 pair1, pair1, {mask};
mul.lo.u32 pair0, pair0, {spread};
mul.lo.u32 pair1, pair1, {spread};
and.b32 pair0, pair0, 0x81C081C0;
and.b32 pair1, pair1, 0x81C081C0;
fma.rn.bf16x2 pair0, pair0, unit, zero;
fma.rn.bf16x2 pair1, pair1, unit, zero;
fma.rn.bf16x2 pair0, pair0, $3, zero;
fma.rn.bf16x2 pair1, pair1, $4, zero;
mov.b32 $0, pair0;
mov.b32 $1, pair1;
}}"""
_FROM_LOW = tl.constexpr(_FROM_E2M1.format(mask=0x000F000F, spread=0x1040))
_FROM_HIGH = tl.constexpr(_FROM_E2M1.format(mask=0x00F000F0, spread=0x104))

Kind = Literal["int8", "fp8", "int4", "mxfp4"]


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

    At 4 bits, a tile's first half lies in the low bits of its bytes, and its second half in the high bits.

    Attributes:
        scales: float32 `[group, output]`. In `int4` a scale's four lowest bits are the zero point, which
            saves a load. A scale that was published in 16 bits has nothing there. In `mxfp4` a scale is
            its exponent's byte, and they are int32 `[group // 4, output]`: narrower loads are not pipelined.
    """

    kind: Kind
    inputs: int
    group: int
    scales: torch.Tensor


def pack(weight: Unpacked, device: torch.device) -> tuple[torch.Tensor, Packing]:
    outputs, inputs = weight.values.shape
    whole_groups = weight.group >= inputs or (weight.kind != "int8" and weight.group % HALF.value == 0)
    if not whole_groups or (weight.kind == "mxfp4" and min(weight.group, inputs) > HALF.value):
        raise ValueError(f"{weight.kind} weights of {inputs} inputs cannot have groups of {weight.group}")
    values = weight.values.to(device).view(torch.uint8)
    values = torch.nn.functional.pad(values, (0, -inputs % TILE_INPUTS.value)).contiguous()
    scales = weight.scales.to(device, torch.float32, copy=True)
    if weight.kind in ("int4", "mxfp4"):
        low, high = values.view(outputs, -1, 2, HALF.value).unbind(2)
        values = torch.add(low, high, alpha=16).flatten(1)
    if weight.kind == "mxfp4":
        exponents = scales.view(torch.int32).bitwise_right_shift(23).to(torch.uint8)
        exponents = torch.nn.functional.pad(exponents, (0, -exponents.shape[1] % 4))
        scales = exponents.contiguous().view(torch.int32)
    if weight.zeros is not None:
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
        stored = tl.load(packed + tile * HALF + column % HALF, exists[:, None], 0)
    else:
        stored = tl.load(packed + tile * TILE_INPUTS + column, exists[:, None], 0)
    if KIND == "int8":
        weights = widen(stored.to(tl.int8, bitcast=True))
    else:
        second = tl.minimum(first + HALF, inputs - 1)
        early = tl.load(scales + first // group * outputs + output, exists, 0)
        late = tl.load(scales + second // group * outputs + output, exists, 0)
        scale = tl.where(column < HALF, early[:, None], late[:, None])
        if KIND == "int4":
            bits = scale.to(tl.int32, bitcast=True)
            steps = ((stored.to(tl.int32) >> (column // HALF * 4)) & 15) - (bits & 15)
            weights = to_bfloat16(steps.to(tl.float32) * (bits & -16).to(tl.float32, bitcast=True))
        else:
            weights = to_bfloat16(_from_e4m3(stored) * scale)
    return weights


@triton.jit
def load_halves(
    packed: tl.tensor,
    scales: tl.tensor,
    output: tl.tensor,
    exists: tl.tensor,
    first: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """`load_tile` for `mxfp4`. It is exact. Joining the halves would move them between threads."""
    tile = output.to(tl.int64)[:, None] * tl.cdiv(inputs, TILE_INPUTS) + first // TILE_INPUTS
    stored = tl.load(packed + tile * HALF + tl.arange(0, HALF)[None, :], exists[:, None], 0)
    exponents = tl.load(scales + first // (4 * HALF) * outputs + output, exists, 0) >> (first // HALF % 4 * 8)
    return _from_e2m1(stored, exponents, False), _from_e2m1(stored, exponents >> 8, True)


@triton.jit
def _from_e2m1(stored: tl.tensor, exponents: tl.tensor, HIGH: tl.constexpr) -> tl.tensor:
    """Moved into a bfloat16, any value, subnormal or not, is 2**126 times too small."""
    if _INTERPRETED:
        bits = stored.to(tl.uint32)
        moved = ((bits & 0xF0) * 0x104 if HIGH else (bits & 0x0F) * 0x1040) & 0x81C0
        scale = ((exponents & 255) << 23).to(tl.float32, bitcast=True)[:, None]
        weights = to_bfloat16((moved << 16).to(tl.float32, bitcast=True) * 2.0**126 * scale)
    else:
        scale = ((exponents & 255) << 7).to(tl.uint16).to(tl.bfloat16, bitcast=True)[:, None]
        weights = tl.inline_asm_elementwise(
            _FROM_HIGH if HIGH else _FROM_LOW, "=r,=r,r,r,r", [stored, scale], tl.bfloat16, True, 4
        )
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
    if packing.kind == "mxfp4":
        raise ValueError("a table of tokens cannot be in MXFP4")
    out = packing.scales.new_empty(rows, packing.inputs)
    _take_tokens[triton.cdiv(rows, _TOKENS_EACH), triton.cdiv(packing.inputs, TILE_INPUTS.value)](
        *(packed, packing.scales, plan, out, rows, first, len(packed), packing.inputs, packing.group),
        *(packing.kind, _TOKENS_EACH),
        **STRICT,
    )
    return out
