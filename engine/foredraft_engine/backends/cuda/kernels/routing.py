"""Chooses each row's experts, and groups the rows by expert.

A *pair* is a row and one of its choices, numbered `rank * rows + row`. Where a pair comes in its expert's
list is left to chance, since a product gives a row the same bits at any place in a tile.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from foredraft_engine.backends.cuda.kernels.arithmetic import STRICT
from foredraft_engine.backends.cuda.kernels.rowwise import load_sum
from foredraft_engine.layer_specs import ExpertsSpec

_TAKEN = tl.constexpr(-(2**31))
_ZEROS_AT_ONCE = tl.constexpr(1024)


class Routing(NamedTuple):
    """`pairs` is `[expert, place]`, valid up to each expert's `tally`. `weights` has one for each pair."""

    tally: torch.Tensor
    pairs: torch.Tensor
    weights: torch.Tensor


@triton.jit(do_not_specialize=["parts", "field"])
def _route(
    logits: tl.tensor,
    parts: tl.tensor,
    plan: tl.tensor,
    field: tl.tensor,
    expert_scales: tl.tensor,
    tally: tl.tensor,
    pairs: tl.tensor,
    weights: tl.tensor,
    results: tl.tensor,
    hidden: tl.tensor,
    COUNT: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALISE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, rows, expert = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK)
    if row < tl.load(plan + field):
        values = load_sum(logits + row * COUNT + expert, expert < COUNT, COUNT, parts)
        # Integers in the floats' order, so that even a row of NaN takes `TOP_K` experts that exist.
        bits = values.to(tl.int32, bitcast=True)
        keys = tl.where(expert < COUNT, tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), _TAKEN + 1), _TAKEN)
        ranks = tl.full((BLOCK,), TOP_K, tl.int32)
        for rank in tl.static_range(TOP_K):
            best = expert == tl.min(tl.where(keys == tl.max(keys), expert, BLOCK))
            ranks, keys = tl.where(best, rank, ranks), tl.where(best, _TAKEN, keys)
        chosen = ranks < TOP_K
        values = tl.where(chosen if RENORMALISE else expert < COUNT, values, -float("inf"))
        shares = tl.exp(values - tl.max(values))
        shares /= tl.sum(shares)
        if expert_scales is not None:
            shares *= tl.load(expert_scales + expert, chosen, 0)
        tl.store(weights + ranks * rows + row, shares, chosen)
        place = tl.atomic_add(tally + expert, 1, chosen, sem="relaxed")
        tl.store(pairs + expert * rows + place, ranks * rows + row, chosen)
    elif results is not None:
        for pair in range(row, TOP_K * rows, rows):
            for first in range(0, hidden, _ZEROS_AT_ONCE):
                column = first + tl.arange(0, _ZEROS_AT_ONCE)
                tl.store(results + tl.cast(pair, tl.int64) * hidden + column, 0, column < hidden)


def route(
    logits: torch.Tensor,
    spec: ExpertsSpec,
    plan: torch.Tensor,
    field: tl.constexpr,
    tally: torch.Tensor,
    expert_scales: torch.Tensor | None = None,
    results: torch.Tensor | None = None,
) -> Routing:
    """Takes parts, and a `tally` of zeros. The `field` of the plan's header counts the rows to be routed.

    The rest are padding, which touches no expert, and gets zeros in `results`.
    """
    parts, rows, _ = logits.shape
    routing = Routing(
        tally, tally.new_empty(spec.count, rows), tally.new_empty(spec.top_k, rows, dtype=torch.float32)
    )
    _route[(rows,)](
        *(logits, parts, plan, field.value, expert_scales, *routing, results, spec.hidden),
        *(spec.count, spec.top_k, spec.renormalise, triton.next_power_of_2(spec.count)),
        # One warp reduces without any barrier.
        num_warps=1,
        **STRICT,
    )
    return routing
