"""Kernels with a program for each row. They take values as parts `[part, row, width]`, added in order."""

import torch
import triton
import triton.language as tl

from foredraft_engine.backends.cuda.kernels.arithmetic import STRICT, to_bfloat16
from foredraft_engine.backends.cuda.kernels.layout import HEADER, RECORD

MAX_PARTS = tl.constexpr(8)
_BLOCK = 2048


@triton.jit
def load_sum(first: tl.tensor, exists: tl.tensor, width: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Adds `count` parts. It varies with the rows, so it is masked: one compiled kernel serves every step."""
    stride, counts = tl.num_programs(0).to(tl.int64) * width, tl.where(exists, count, 0)
    total = tl.load(first, exists, 0).to(tl.float32)
    for part in tl.static_range(1, MAX_PARTS):
        total += tl.load(first + part * stride, part < counts, 0).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["count"])
def _add_norm(
    parts: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    summed: tl.tensor,
    normed: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    factor: tl.tensor,
    epsilon: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    at, exists = tl.program_id(0).to(tl.int64) * width + column, column < width
    values = load_sum(parts + at, exists, width, count)
    if residual is not None:
        values += tl.load(residual + at, exists, 0).to(tl.float32)
    values *= factor
    tl.store(summed + at, values, exists)
    scale = tl.rsqrt(tl.sum(values * values) / width + epsilon)
    tl.store(normed + at, to_bfloat16(values * scale * tl.load(weight + column, exists, 0)), exists)


def add_norm(
    parts: torch.Tensor,
    residual: torch.Tensor | None,
    weight: torch.Tensor,
    epsilon: float,
    factor: float = 1.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the float32 sum of the parts and the residual times `factor`, and its norm in bfloat16."""
    count, rows, width = parts.shape
    summed = parts.new_empty(rows, width, dtype=torch.float32)
    normed = parts.new_empty(rows, width, dtype=torch.bfloat16)
    block = triton.next_power_of_2(width)
    _add_norm[(rows,)](
        *(parts, residual, weight, summed, normed, count, width, factor, epsilon, block),
        num_warps=min(max(block // 256, 1), 16),
        **STRICT,
    )
    return summed, normed


@triton.jit(do_not_specialize=["count"])
def _add_parts(
    parts: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    factor: tl.tensor,
    cap: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, exists = row * width + column, column < width
    values = load_sum(parts + row * stride + column, exists, stride, count)
    if residual is not None:
        values += tl.load(residual + at, exists, 0).to(tl.float32)
    values *= factor
    if cap is not None:
        # tanh, which the interpreter lacks.
        values = cap * (1 - 2 / (tl.exp(2 * values / cap) + 1))
    if out.dtype.element_ty == tl.bfloat16:
        values = to_bfloat16(values)
    tl.store(out + at, values, exists)


def add_parts(
    parts: torch.Tensor,
    residual: torch.Tensor | None = None,
    factor: float = 1.0,
    dtype: torch.dtype = torch.float32,
    cap: float | None = None,
) -> torch.Tensor:
    """Returns the same sum as `add_norm`, softly held within `cap`. It can take columns of wider parts."""
    count, rows, width = parts.shape
    if (count, factor, cap, parts.dtype, parts.stride(1)) == (1, 1, None, dtype, width) and residual is None:
        return parts.squeeze(0)
    out = parts.new_empty(rows, width, dtype=dtype)
    grid = (rows, triton.cdiv(width, _BLOCK))
    _add_parts[grid](parts, residual, out, count, width, parts.stride(1), factor, cap, _BLOCK, **STRICT)
    return out


@triton.jit(do_not_specialize=["first", "count"])
def _take_rows(
    table: tl.tensor,
    plan: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    FIELD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = tl.load(plan + HEADER + row * RECORD + FIELD) - first
    held = tl.where((source >= 0) & (source < count), width, 0)
    values = tl.load(table + source.to(tl.int64) * width + column, column < held, 0)
    tl.store(out + row.to(tl.int64) * width + column, values, column < width)


def take_rows(
    table: torch.Tensor, plan: torch.Tensor, field: tl.constexpr, rows: int, first: int = 0
) -> torch.Tensor:
    """Looks up a field of the plan's records in a table that starts at `first`. Misses give zeros."""
    count, width = table.shape
    out = table.new_empty(rows, width)
    _take_rows[rows, triton.cdiv(width, _BLOCK)](
        table, plan, out, first, count, width, field, _BLOCK, **STRICT
    )
    return out
