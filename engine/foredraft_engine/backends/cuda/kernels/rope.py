"""Normalises and rotates queries and keys, and stores keys and values in the cache."""

import torch
import triton
import triton.language as tl

from foredraft_engine.backends.cuda.kernels.arithmetic import STRICT, to_bfloat16
from foredraft_engine.backends.cuda.kernels.basis import change_halves, count_stages
from foredraft_engine.backends.cuda.kernels.layout import HEADER, POSITION, RECORD, SLOT
from foredraft_engine.backends.cuda.kernels.rowwise import load_sum

_HEADS_EACH = 8
# A head of zeros has a step of zero.
_SMALLEST_STEP = tl.constexpr(1e-30)


@triton.jit(do_not_specialize=["parts"])
def _rotate_and_store(
    qkv: tl.tensor,
    plan: tl.tensor,
    frequencies: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    parts: tl.tensor,
    scale: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEADS_EACH: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEADS_EACH + tl.arange(0, HEADS_EACH))[:, None]
    pair = tl.arange(0, BLOCK)[None, :]
    is_query, is_value, pair_exists = head < HEADS, head >= HEADS + KV_HEADS, pair < DIM // 2
    exists = (head < HEADS + 2 * KV_HEADS) & pair_exists
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM + pair
    raw_low = load_sum(source, exists, (HEADS + 2 * KV_HEADS) * DIM, parts)
    raw_high = load_sum(source + DIM // 2, exists, (HEADS + 2 * KV_HEADS) * DIM, parts)

    low, high = raw_low, raw_high
    if query_norm is not None:
        factor = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + epsilon)[:, None]
        low *= factor * _norm_weights(query_norm + pair, key_norm + pair, is_query, pair_exists)
        high *= factor * _norm_weights(
            query_norm + DIM // 2 + pair, key_norm + DIM // 2 + pair, is_query, pair_exists
        )
    record = plan + HEADER + row * RECORD
    angle = tl.load(record + POSITION).to(tl.float32) * tl.load(frequencies + pair, pair_exists, 0)
    cos, sin = tl.cos(angle) * scale, tl.sin(angle) * scale
    low, high = low * cos - high * sin, high * cos + low * sin
    if cache_scales is not None:
        low, high = change_halves(low, high, STAGES)
    wide_low, wide_high = tl.where(is_value, raw_low, low), tl.where(is_value, raw_high, high)
    new_low, new_high = to_bfloat16(wide_low), to_bfloat16(wide_high)

    target = queries + (row * HEADS + head) * DIM + pair
    tl.store(target, new_low, exists & is_query)
    tl.store(target + DIM // 2, new_high, exists & is_query)
    slot = tl.load(record + SLOT).to(tl.int64)
    kv_index = tl.where(is_value, 2 * (head - HEADS - KV_HEADS) + 1, 2 * (head - HEADS))
    target = cache + (slot * KV_HEADS * 2 + kv_index) * DIM + pair
    stored = exists & (tl.where(is_query, -1, slot) >= 0)
    if cache_scales is not None:
        step = tl.max(tl.maximum(tl.abs(wide_low), tl.abs(wide_high)), 1)[:, None] / 127
        new_low, new_high = _count_steps(wide_low, step), _count_steps(wide_high, step)
        has_scale = (head < HEADS + 2 * KV_HEADS) & (tl.where(is_query, -1, slot) >= 0)
        tl.store(cache_scales + slot * KV_HEADS * 2 + kv_index, step, has_scale)
    tl.store(target, new_low, stored)
    tl.store(target + DIM // 2, new_high, stored)


@triton.jit
def _count_steps(values: tl.tensor, step: tl.tensor) -> tl.tensor:
    return tl.floor(values / tl.maximum(step, _SMALLEST_STEP) + 0.5).to(tl.int8)


@triton.jit
def _norm_weights(query: tl.tensor, key: tl.tensor, is_query: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return tl.where(is_query, tl.load(query, exists, 0), tl.load(key, exists, 0))


def rotate_and_store(
    qkv: torch.Tensor,
    plan: torch.Tensor,
    cache: torch.Tensor,
    frequencies: torch.Tensor,
    scale: float,
    norms: tuple[torch.Tensor, torch.Tensor, float] | None,
    cache_scales: torch.Tensor | None = None,
) -> torch.Tensor:
    """Takes parts, and one layer's cache `[slot, kv head, 2, dim]`. Returns queries `[row, head, dim]`.

    `norms` has the weights for query heads, those for key heads, and epsilon. An int8 cache comes with its
    float32 scales, `[slot, kv head, 2]`, and then keys and queries change their basis.
    """
    parts, rows, width = qkv.shape
    _, kv_heads, _, dim = cache.shape
    heads = width // dim - 2 * kv_heads
    queries = cache.new_empty(rows, heads, dim, dtype=torch.bfloat16)
    query_norm, key_norm, epsilon = norms or (None, None, 0.0)
    _rotate_and_store[rows, triton.cdiv(width // dim, _HEADS_EACH)](
        *(qkv, plan, frequencies, query_norm, key_norm, queries, cache, cache_scales, parts, scale, epsilon),
        *(heads, kv_heads, dim, _HEADS_EACH, triton.next_power_of_2(dim // 2), count_stages(dim)),
        **STRICT,
    )
    return queries
