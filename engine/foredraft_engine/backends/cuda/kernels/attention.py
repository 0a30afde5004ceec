"""Paged attention for prefill, decoding and trees alike.

A row's keys are numbered as plain decoding would number them, and cut into tiles and splits at fixed numbers.
Each split is summed from nothing, and the splits are merged from left to right, by whichever program. Keys
that a row does not see weigh exactly zero. So a row's result depends on its own keys alone.

An int8 cache goes to the tensor cores unscaled: a key's scale multiplies its score, and a value's its weight.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from foredraft_engine.backends.cuda.kernels import layout
from foredraft_engine.backends.cuda.kernels.arithmetic import STRICT, dot, is_hopper, to_bfloat16, widen
from foredraft_engine.backends.cuda.kernels.layout import HEADER, RECORD, SPLIT
from foredraft_engine.backends.cuda.kernels.pages import LayerCache
from foredraft_kv import BLOCK_SIZE

# The peak score of no keys at all. It is finite, so that merging two such sums gives no NaN.
_EMPTY = tl.constexpr(-1e30)
_PAGE = tl.constexpr(BLOCK_SIZE)
# A part holds a head's weighted sum, then its peak score and total weight, padded to keep the alignment.
_PART_EXTRA = tl.constexpr(4)
_NO_WINDOW = 2**30
_HEADS_EACH = 4
_LOG2_E = tl.constexpr(math.log2(math.e))


class _Tile(NamedTuple):
    """It sets the order of the sums, so it depends on nothing but the chip and the layer.

    Attributes:
        lanes: The query heads, of one row or several, that share each load of keys.
        values: The columns of the result that a program sums. Registers hold no more, so the programs of a
            wider head each compute all of its scores.
    """

    lanes: int
    keys: int
    values: int
    warps: int
    stages: int


def _block(dim: int) -> int:
    return int(max(16, triton.next_power_of_2(dim)))


def _tile(cache: LayerCache, heads: int) -> _Tile:
    _, kv_heads, _, dim = cache.stored.shape
    hopper, int8, block = is_hopper(cache.stored.device), cache.scales is not None, _block(dim)
    # The block table takes half of the stages, so five load keys two tiles ahead.
    if block <= 128:
        # Only Hopper's tensor cores leave enough registers for four warps, or for widening 64 keys at once.
        tile = _Tile(64, 64 if hopper or not int8 else 32, block, 4 if hopper and not int8 else 8, 5)
    elif hopper:
        tile = _Tile(64, 32, 128, 8, 5)
    else:
        # Elsewhere the queries stay in registers, which hold few wide ones.
        tile = _Tile(16, 32, 128, 4, 5)
    return tile._replace(lanes=max(tile.lanes, triton.next_power_of_2(heads // kv_heads)))


def group_rows(cache: LayerCache, heads: int) -> int:
    """The most rows in one of a plan's groups."""
    return _tile(cache, heads).lanes // (heads // cache.stored.shape[1])


def unit_programs(cache: LayerCache, heads: int) -> int:
    """The programs that one of a plan's units keeps busy."""
    _, kv_heads, _, dim = cache.stored.shape
    return kv_heads * math.ceil(dim / _tile(cache, heads).values)


def part_floats(heads: int, dim: int) -> int:
    return heads * (dim + int(_PART_EXTRA.value))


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


@triton.jit(
    do_not_specialize=["pattern", "cache_part", "window"], do_not_specialize_on_alignment=["cache_scales"]
)
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    plan: tl.tensor,
    parts: tl.tensor,
    pattern: tl.tensor,
    cache_part: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    CACHE_PARTS: tl.constexpr,
    SLOT: tl.constexpr,
    SCALES_SLOT: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    TILE: tl.constexpr,
    VALUES: tl.constexpr,
    BLOCK: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> None:
    SLICES: tl.constexpr = (DIM + VALUES - 1) // VALUES
    kv_head, first_value = tl.program_id(0) // SLICES, tl.program_id(0) % SLICES * VALUES
    lane, column = tl.arange(0, LANES), tl.arange(0, BLOCK)[None, :]
    value = first_value + tl.arange(0, VALUES)[None, :]
    head = kv_head * GROUP + lane % GROUP
    entry = plan + layout.FIRST_PATTERN + pattern * layout.PATTERN
    unit_count, units = tl.load(entry + layout.UNITS), plan + tl.load(entry + layout.UNITS_AT)
    # A graph fixes the number of programs, so they share however many units the step has.
    for unit in range(tl.program_id(1), unit_count, tl.num_programs(1)):
        group, split = plan + tl.load(units + unit), tl.load(units + unit_count + unit)
        table = plan + tl.load(group + layout.TABLE_AT) + cache_part
        tail = plan + tl.load(group + layout.TAIL_AT) + cache_part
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
        no_total = tl.full((LANES, VALUES), 0, tl.float32)
        peak, weight, total = no_peak, no_weight, no_total
        all_peak, all_weight, all_total = no_peak, no_weight, no_total
        for first in range(begin, end, TILE):
            key = first + tl.arange(0, TILE)
            # Other slots may hold anything, so keys that no row sees are read as one that some row does.
            read = tl.minimum(tl.maximum(key, oldest), end - 1)
            page = tl.load(table + read // _PAGE * CACHE_PARTS, read < leading, 0)
            branched = tl.load(tail + (read - leading) * CACHE_PARTS, read >= leading, 0)
            slot = tl.where(read < leading, page * _PAGE + read % _PAGE, branched).to(tl.int64)
            stored = cache + slot[:, None] * SLOT + kv_head * (2 * DIM)
            keys = tl.load(stored + column, column < DIM, 0)
            values = tl.load(stored + DIM + value, (value < DIM) | (DIM % VALUES == 0), 0)
            if cache_scales is not None:
                keys, values = widen(keys), widen(values)
                steps = cache_scales + slot * SCALES_SLOT + kv_head * 2
                key_steps, value_steps = tl.load(steps), tl.load(steps + 1)

            scores = dot(query, tl.trans(keys), tl.full((LANES, TILE), 0, tl.float32)) * scale
            if cache_scales is not None:
                scores *= key_steps[None, :]
            age = index[:, None] - key[None, :]
            near = age >= 0 if CAUSAL else (-age < window) & (key < end)[None, :]
            scores = tl.where(near & (age < window), scores, -float("inf"))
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
        part = tl.load(plan + tl.load(entry + layout.PARTS_AT) + 2 * row) + tl.maximum(split - folded + 1, 0)
        target = parts + (part.to(tl.int64) * KV_HEADS * GROUP + head) * (DIM + _PART_EXTRA)
        reached = index >= (split * SPLIT if CAUSAL else 0)
        tl.store(target[:, None] + value, all_total, reached[:, None] & (value < DIM))
        if first_value == 0:
            tl.store(target + DIM, all_peak, reached)
            tl.store(target + DIM + 1, all_weight, reached)


@triton.jit(do_not_specialize=["pattern"])
def _merge_parts(
    parts: tl.tensor,
    plan: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    pattern: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEADS_EACH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    head = tl.program_id(1) * HEADS_EACH + tl.arange(0, HEADS_EACH)
    exists = (head < HEADS)[:, None] & (column < DIM)
    own = plan + tl.load(plan + layout.FIRST_PATTERN + pattern * layout.PATTERN + layout.PARTS_AT) + 2 * row
    first = tl.load(own).to(tl.int64)
    peak, weight = tl.full((HEADS_EACH,), _EMPTY, tl.float32), tl.full((HEADS_EACH,), 0, tl.float32)
    total = tl.full((HEADS_EACH, BLOCK), 0, tl.float32)
    for part in tl.range(0, tl.load(own + 1), num_stages=4):
        source = parts + ((first + part) * HEADS + head) * (DIM + _PART_EXTRA)
        next_total = tl.load(source[:, None] + column, exists, 0)
        next_peak = tl.load(source + DIM, head < HEADS, 0)
        next_weight = tl.load(source + DIM + 1, head < HEADS, 0)
        peak, weight, total = _merge(peak, weight, total, next_peak, next_weight, next_total)
    if sinks is not None:
        sink = tl.load(sinks + head, head < HEADS, 0) * _LOG2_E
        _, weight, total = _merge(peak, weight, total, sink, 1.0, 0.0)
    # A row's best key weighs 1. Padding has no keys, and gets zeros.
    attended = total / tl.where(weight == 0, 1, weight)[:, None]
    if out.dtype.element_ty == tl.bfloat16:
        attended = to_bfloat16(attended)
    tl.store(out + (row * HEADS + head[:, None]) * DIM + column, attended, exists)


def attend(
    queries: torch.Tensor,
    cache: LayerCache,
    plan: torch.Tensor,
    parts: torch.Tensor,
    window: int | None,
    scale: float,
    programs: int,
    pattern: int = 0,
    sinks: torch.Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    *,
    causal: bool = True,
) -> torch.Tensor:
    """Returns `[row, head * dim]`. `parts` is float32 scratch space for the parts of the plan's `pattern`.

    The checks ask for float32, because rounding to bfloat16 hides most differences in the last bit.
    """
    (rows, heads, dim), kv_heads = queries.shape, cache.stored.shape[1]
    tile, each, block = _tile(cache, heads), unit_programs(cache, heads), _block(dim)
    _attend[each, triton.cdiv(programs, each)](
        *(queries, cache.stored, cache.scales, plan, parts, pattern, cache.part),
        *(min(window or _NO_WINDOW, _NO_WINDOW), _LOG2_E.value * scale, cache.parts, *cache.strides),
        *(kv_heads, heads // kv_heads, dim, tile.lanes, tile.keys, tile.values, block, causal),
        num_warps=tile.warps,
        num_stages=tile.stages,
        **STRICT,
    )
    out = queries.new_empty(rows, heads * dim, dtype=dtype)
    _merge_parts[rows, triton.cdiv(heads, _HEADS_EACH)](
        parts, plan, sinks, out, pattern, heads, dim, _HEADS_EACH, block, **STRICT
    )
    return out
