"""Normalises and rotates queries and keys, and stores keys and values in the cache."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from foredraft_engine.backends.cuda.kernels.arithmetic import STRICT, to_bfloat16
from foredraft_engine.backends.cuda.kernels.basis import change_halves, count_stages
from foredraft_engine.backends.cuda.kernels.layout import HEADER, POSITION, RECORD
from foredraft_engine.backends.cuda.kernels.pages import LayerCache, row_slot
from foredraft_engine.backends.cuda.kernels.rowwise import load_sum

_MOST_HEADS, _MOST_PAIRS = 8, 512
# A head of zeros has a step of zero.
_SMALLEST_STEP = tl.constexpr(1e-30)


class Norms(NamedTuple):
    """The gains of each kind of head. Heads without any are left alone."""

    query: torch.Tensor | None = None
    key: torch.Tensor | None = None
    value: torch.Tensor | None = None
    epsilon: float = 0.0


def paired_order(heads: torch.Tensor, turned: int, *, undo: bool = False) -> torch.Tensor:
    """Puts the `turned` pairs' dimensions half a head apart, as they are before the change of basis."""
    rest = heads.shape[-1] // 2 - turned
    first, second, third, last = torch.split(
        heads, [turned, rest, turned, rest] if undo else [turned, turned, rest, rest], -1
    )
    return torch.cat([first, third, second, last], -1)


@triton.jit
def _normed(
    values: tl.tensor, factor: tl.tensor, gains: tl.tensor, at: tl.tensor, exists: tl.tensor, ours: tl.tensor
) -> tl.tensor:
    if gains is not None:
        values = tl.where(ours, values * (factor * tl.load(gains + at, exists, 0)), values)
    return values


@triton.jit(do_not_specialize=["parts", "table"], do_not_specialize_on_alignment=["cache_scales"])
def _rotate_and_store(
    qkv: tl.tensor,
    plan: tl.tensor,
    frequencies: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    value_norm: tl.tensor,
    epsilon: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    table: tl.tensor,
    parts: tl.tensor,
    scale: tl.tensor,
    SLOT: tl.constexpr,
    SCALES_SLOT: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TURNED: tl.constexpr,
    HEADS_EACH: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEADS_EACH + tl.arange(0, HEADS_EACH))[:, None]
    pair = tl.arange(0, BLOCK)[None, :]
    is_query, is_value, pair_exists = head < HEADS, head >= HEADS + KV_HEADS, pair < DIM // 2
    exists = (head < HEADS + 2 * KV_HEADS) & pair_exists
    low_at, high_at = pair, pair + DIM // 2
    if 2 * TURNED < DIM:
        low_at = tl.where(pair < TURNED, pair, pair + TURNED)
        high_at = tl.where(pair < TURNED, pair + TURNED, high_at)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM
    low = load_sum(source + low_at, exists, (HEADS + 2 * KV_HEADS) * DIM, parts)
    high = load_sum(source + high_at, exists, (HEADS + 2 * KV_HEADS) * DIM, parts)

    if query_norm is not None:
        factor = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + epsilon)[:, None]
        is_key = (head >= HEADS) & (head < HEADS + KV_HEADS)
        low = _normed(low, factor, query_norm, low_at, pair_exists, is_query)
        low = _normed(low, factor, key_norm, low_at, pair_exists, is_key)
        low = _normed(low, factor, value_norm, low_at, pair_exists, is_value)
        high = _normed(high, factor, query_norm, high_at, pair_exists, is_query)
        high = _normed(high, factor, key_norm, high_at, pair_exists, is_key)
        high = _normed(high, factor, value_norm, high_at, pair_exists, is_value)
    position = tl.load(plan + HEADER + row * RECORD + POSITION).to(tl.float32)
    angle, stretch = (
        position * tl.load(frequencies + pair, pair < TURNED, 0),
        tl.where(pair < TURNED, scale, 1),
    )
    cos, sin = tl.cos(angle) * stretch, tl.sin(angle) * stretch
    turned_low, turned_high = low * cos - high * sin, high * cos + low * sin
    if cache_scales is not None:
        turned_low, turned_high = change_halves(turned_low, turned_high, STAGES)
        if 2 * TURNED < DIM:
            low_at, high_at = tl.where(is_value, low_at, pair), tl.where(is_value, high_at, pair + DIM // 2)
    wide_low, wide_high = tl.where(is_value, low, turned_low), tl.where(is_value, high, turned_high)
    new_low, new_high = to_bfloat16(wide_low), to_bfloat16(wide_high)

    target = queries + (row * HEADS + head) * DIM
    tl.store(target + low_at, new_low, exists & is_query)
    tl.store(target + high_at, new_high, exists & is_query)
    slot = row_slot(plan, row, table)
    kv_index = tl.where(is_value, 2 * (head - HEADS - KV_HEADS) + 1, 2 * (head - HEADS))
    target = cache + slot * SLOT + kv_index * DIM
    stored = exists & (tl.where(is_query, -1, slot) >= 0)
    if cache_scales is not None:
        step = tl.max(tl.maximum(tl.abs(wide_low), tl.abs(wide_high)), 1)[:, None] / 127
        new_low, new_high = _count_steps(wide_low, step), _count_steps(wide_high, step)
        has_scale = (head < HEADS + 2 * KV_HEADS) & (tl.where(is_query, -1, slot) >= 0)
        tl.store(cache_scales + slot * SCALES_SLOT + kv_index, step, has_scale)
    tl.store(target + low_at, new_low, stored)
    tl.store(target + high_at, new_high, stored)


@triton.jit
def _count_steps(values: tl.tensor, step: tl.tensor) -> tl.tensor:
    return tl.floor(values / tl.maximum(step, _SMALLEST_STEP) + 0.5).to(tl.int8)


def rotate_and_store(
    qkv: torch.Tensor,
    plan: torch.Tensor,
    cache: LayerCache,
    heads: int,
    frequencies: torch.Tensor,
    scale: float,
    norms: Norms,
) -> torch.Tensor:
    """Takes parts, which may hold only queries, or none. Returns the queries, as `[row, head, dim]`.

    With an int8 cache, keys and queries change their basis.
    """
    (parts, rows, width), dim = qkv.shape, cache.stored.shape[3]
    # An empty tensor would have no address.
    queries = qkv.new_empty(rows, max(heads, 1), dim, dtype=torch.bfloat16)
    block = triton.next_power_of_2(dim // 2)
    heads_each = min(_MOST_HEADS, _MOST_PAIRS // block)
    _rotate_and_store[rows, triton.cdiv(width // dim, heads_each)](
        *(qkv, plan, frequencies, *norms, queries, cache.stored, cache.scales, cache.table, parts, scale),
        *(*cache.strides, heads, (width // dim - heads) // 2, dim, len(frequencies)),
        *(heads_each, block, count_stages(dim)),
        **STRICT,
    )
    return queries
