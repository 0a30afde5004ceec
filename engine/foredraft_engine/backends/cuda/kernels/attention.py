"""Paged attention for prefill, decoding and trees alike.

A row's keys are numbered as plain decoding would number them, and cut into tiles and splits at fixed numbers.
Each split is summed from nothing, and the splits are merged from left to right, by whichever program. Keys
that a row does not see weigh exactly zero. So a row's result depends on its own keys alone.

An int8 cache goes to the tensor cores unscaled: a key's scale multiplies its score, and a value's its weight.
"""

import math

import torch
import triton
import triton.language as tl

from foredraft_engine.backends.cuda.kernels import layout
from foredraft_engine.backends.cuda.kernels.arithmetic import STRICT, dot, is_hopper, to_bfloat16, widen
from foredraft_engine.backends.cuda.kernels.layout import HEADER, RECORD, SPLIT
from foredraft_kv import BLOCK_SIZE

# The peak score of no keys at all. It is finite, so that merging two such sums gives no NaN.
_EMPTY = tl.constexpr(-1e30)
_PAGE = tl.constexpr(BLOCK_SIZE)
# A part holds a head's weighted sum, then its peak score and total weight, padded to keep the alignment.
_PART_EXTRA = tl.constexpr(4)
_NO_WINDOW = 2**30
_HEADS_EACH = 4


def _lanes(group: int) -> int:
    """The query heads, of one row or several, that share each load of keys."""
    return int(max(64, triton.next_power_of_2(group)))


def group_rows(heads: int, kv_heads: int) -> int:
    """The most rows in one of a plan's groups."""
    return _lanes(heads // kv_heads) // (heads // kv_heads)


def part_shape(heads: int, dim: int) -> tuple[int, int]:
    return heads, dim + _PART_EXTRA.value


@triton.jit
def _merge(
    peak: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    next_peak: tl.tensor,
    next_weight: tl.tensor,
    next_total: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    higher = tl.maximum(peak, next_peak)
    old, new = tl.exp2(peak - higher), tl.exp2(next_peak - higher)
    return higher, weight * old + next_weight * new, total * old[:, None] + next_total * new[:, None]


@triton.jit(do_not_specialize=["window"])
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    plan: tl.tensor,
    parts: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    kv_head, lane, column = tl.program_id(0), tl.arange(0, LANES), tl.arange(0, BLOCK)[None, :]
    head = kv_head * GROUP + lane % GROUP
    unit_count, units = tl.load(plan + layout.UNITS), plan + tl.load(plan + layout.UNITS_AT)
    # A graph fixes the number of programs, so they share however many units the step has.
    for unit in range(tl.program_id(1), unit_count, tl.num_programs(1)):
        group, split = plan + tl.load(units + unit), tl.load(units + unit_count + unit)
        table, tail = plan + tl.load(group + layout.TABLE_AT), plan + tl.load(group + layout.TAIL_AT)
        leading, folded = tl.load(group + layout.LEADING), tl.load(group + layout.FOLDED)
        oldest = tl.maximum(tl.load(group + layout.LOWEST_INDEX) - window + 1, 0)
        begin = tl.maximum(split * SPLIT, oldest // TILE * TILE)
        end = tl.minimum(tl.maximum(split + 1, folded) * SPLIT, tl.load(group + layout.END))

        used = lane < tl.load(group + layout.ROW_COUNT) * GROUP
        row = tl.load(group + layout.GROUP_ROWS + lane // GROUP, used, 0)
        index = tl.load(plan + HEADER + row * RECORD + layout.INDEX, used, -1)
        query_at = (row.to(tl.int64) * KV_HEADS * GROUP + head)[:, None] * DIM + column
        query = tl.load(queries + query_at, used[:, None] & (column < DIM), 0)

        no_peak, no_weight = tl.full((LANES,), _EMPTY, tl.float32), tl.full((LANES,), 0, tl.float32)
        no_total = tl.full((LANES, BLOCK), 0, tl.float32)
        peak, weight, total = no_peak, no_weight, no_total
        all_peak, all_weight, all_total = no_peak, no_weight, no_total
        for first in range(begin, end, TILE):
            key = first + tl.arange(0, TILE)
            page = tl.load(table + key // _PAGE, (key < leading) & (key < end), 0)
            branched = tl.load(tail + (key - leading), (key >= leading) & (key < end), 0)
            slot = tl.where(key < leading, page * _PAGE + key % _PAGE, branched).to(tl.int64)
            stored = cache + (slot[:, None] * KV_HEADS + kv_head) * (2 * DIM) + column
            exists = (key < end)[:, None] & (column < DIM)
            keys, values = tl.load(stored, exists, 0), tl.load(stored + DIM, exists, 0)
            if cache_scales is not None:
                keys, values = widen(keys), widen(values)
                steps = cache_scales + (slot * KV_HEADS + kv_head) * 2
                key_steps, value_steps = tl.load(steps, key < end, 0), tl.load(steps + 1, key < end, 0)

            scores = dot(query, tl.trans(keys), tl.full((LANES, TILE), 0, tl.float32)) * scale
            if cache_scales is not None:
                scores *= key_steps[None, :]
            age = index[:, None] - key[None, :]
            scores = tl.where((age >= 0) & (age < window), scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1))
            fade, weights = tl.exp2(peak - higher), tl.exp2(scores - higher[:, None])
            peak, weight = higher, weight * fade + tl.sum(weights, 1)
            if cache_scales is not None:
                weights *= value_steps[None, :]
            total = dot(to_bfloat16(weights), values, total * fade[:, None])
            following = first + TILE
            if (following % SPLIT == 0) | (following >= end):
                all_peak, all_weight, all_total = _merge(all_peak, all_weight, all_total, peak, weight, total)
                peak, weight, total = no_peak, no_weight, no_total

        # Loaded again, because holding it through the loop would spill registers.
        row = tl.load(group + layout.GROUP_ROWS + lane // GROUP, index >= 0, 0)
        part = tl.load(plan + HEADER + row * RECORD + layout.FIRST_PART) + tl.maximum(split - folded + 1, 0)
        target = parts + (part.to(tl.int64) * KV_HEADS * GROUP + head) * (DIM + _PART_EXTRA)
        reached = index >= split * SPLIT
        tl.store(target[:, None] + column, all_total, reached[:, None] & (column < DIM))
        tl.store(target + DIM, all_peak, reached)
        tl.store(target + DIM + 1, all_weight, reached)


@triton.jit
def _merge_parts(
    parts: tl.tensor,
    plan: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEADS_EACH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    head = tl.program_id(1) * HEADS_EACH + tl.arange(0, HEADS_EACH)
    exists = (head < HEADS)[:, None] & (column < DIM)
    record = plan + HEADER + row * RECORD
    first = tl.load(record + layout.FIRST_PART).to(tl.int64)
    peak, weight = tl.full((HEADS_EACH,), _EMPTY, tl.float32), tl.full((HEADS_EACH,), 0, tl.float32)
    total = tl.full((HEADS_EACH, BLOCK), 0, tl.float32)
    for part in tl.range(0, tl.load(record + layout.PARTS), num_stages=4):
        source = parts + ((first + part) * HEADS + head) * (DIM + _PART_EXTRA)
        next_total = tl.load(source[:, None] + column, exists, 0)
        next_peak = tl.load(source + DIM, head < HEADS, 0)
        next_weight = tl.load(source + DIM + 1, head < HEADS, 0)
        peak, weight, total = _merge(peak, weight, total, next_peak, next_weight, next_total)
    # A row's best key weighs 1. Padding has no keys, and gets zeros.
    attended = total / tl.where(weight == 0, 1, weight)[:, None]
    if out.dtype.element_ty == tl.bfloat16:
        attended = to_bfloat16(attended)
    tl.store(out + (row * HEADS + head[:, None]) * DIM + column, attended, exists)


def attend(
    queries: torch.Tensor,
    cache: torch.Tensor,
    plan: torch.Tensor,
    parts: torch.Tensor,
    window: int | None,
    programs: int,
    dtype: torch.dtype = torch.bfloat16,
    cache_scales: torch.Tensor | None = None,
) -> torch.Tensor:
    """Returns `[row, head * dim]`. `parts` is float32 scratch space for the plan's parts.

    The checks ask for float32, because rounding to bfloat16 hides most differences in the last bit.
    """
    (rows, heads, dim), kv_heads = queries.shape, cache.shape[1]
    group, block = heads // kv_heads, max(16, triton.next_power_of_2(dim))
    # Only Hopper's tensor cores leave enough registers for four warps, or for widening 64 keys at once.
    roomy, int8 = is_hopper(cache.device), cache_scales is not None
    tile = 64 if block <= 128 and (roomy or not int8) else 32
    _attend[kv_heads, triton.cdiv(programs, kv_heads)](
        *(queries, cache, cache_scales, plan, parts),
        *(min(window or _NO_WINDOW, _NO_WINDOW), math.log2(math.e) / dim**0.5),
        *(kv_heads, group, dim, _lanes(group), tile, block),
        num_warps=4 if block <= 128 and roomy and not int8 else 8,
        # The block table takes half, so five load keys two tiles ahead. Wide heads lack the room on sm_89.
        num_stages=5 if block <= 128 else 3,
        **STRICT,
    )
    out = queries.new_empty(rows, heads * dim, dtype=dtype)
    _merge_parts[rows, triton.cdiv(heads, _HEADS_EACH)](
        parts, plan, out, heads, dim, _HEADS_EACH, block, **STRICT
    )
    return out
