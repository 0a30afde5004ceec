"""Finds the last token that top-k, top-p and min-p allow, without sorting the vocabulary.

A cheap bound rules out most tokens. The rest are packed together, and searched by bisection.
"""

import torch
import triton
import triton.language as tl

from foredraft_engine.backends.cuda.kernels import sampler_records
from foredraft_engine.backends.cuda.kernels.arithmetic import STRICT, load_float
from foredraft_engine.backends.cuda.kernels.ranking import LAST_TOKEN, LOWEST_SCORE, NO_KEY, score_of, to_key

_BLOCK = 4096
_ABOVE_ALL_KEYS = tl.constexpr(2**63 - 1)


@triton.jit
def _weigh(
    keys: tl.tensor,
    count: tl.tensor,
    border: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the mass of the keys from `border` up, the least of them, and the greatest of the others.

    At a sharpness of zero every key has a mass of one.
    """
    mass = tl.full((BLOCK,), 0, tl.float32)
    least, greatest = tl.full((BLOCK,), _ABOVE_ALL_KEYS, tl.int64), tl.full((BLOCK,), NO_KEY, tl.int64)
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        key = tl.load(keys + at, at < count, NO_KEY)
        inside = (at < count) & (key >= border)
        mass += tl.where(inside, tl.exp((tl.where(inside, score_of(key), peak) - peak) * sharpness), 0)
        least = tl.minimum(least, tl.where(inside, key, _ABOVE_ALL_KEYS))
        greatest = tl.maximum(greatest, tl.where(inside, NO_KEY, key))
    return tl.sum(mass), tl.min(least), tl.max(greatest)


@triton.jit
def _last_needed(
    keys: tl.tensor,
    count: tl.tensor,
    wanted: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns the key at which the mass, counted from the best, reaches `wanted`, or else `NO_KEY`."""
    low, high = tl.full((), NO_KEY, tl.int64), to_key(peak, 0)
    while low < high:
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
        mass, least, greatest = _weigh(keys, count, middle, peak, sharpness, BLOCK)
        enough = (mass >= wanted) & (mass > 0)
        low, high = tl.where(enough, least, low), tl.where(enough, high, greatest)
    return low


@triton.jit
def _pack_keys(
    scores: tl.tensor, keys: tl.tensor, bound: tl.tensor, vocab: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    count = 0
    # The threads read each other's keys, before this and after.
    tl.debug_barrier()
    for first in range(0, vocab, BLOCK):
        token = first + tl.arange(0, BLOCK)
        score = tl.load(scores + token, token < vocab, LOWEST_SCORE)
        kept = (token < vocab) & (score >= bound)
        tl.store(keys + count + tl.cumsum(kept.to(tl.int32), 0) - 1, to_key(score, token), kept)
        count += tl.sum(kept.to(tl.int32))
    tl.debug_barrier()
    return count


@triton.jit
def _find_cutoff(
    all_scores: tl.tensor,
    table: tl.tensor,
    all_keys: tl.tensor,
    cutoffs: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    sample_index, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    args, scores, keys = (
        table + sample_index * sampler_records.RECORD,
        all_scores + sample_index * vocab,
        all_keys + sample_index * vocab,
    )
    if tl.load(args + sampler_records.FILTERED) != 0:
        top_k, top_p = tl.load(args + sampler_records.TOP_K), load_float(args + sampler_records.TOP_P)
        top_k = tl.where(top_k < vocab, top_k, 0)
        temperature = load_float(args + sampler_records.TEMPERATURE)
        lane_peaks = tl.full((BLOCK,), LOWEST_SCORE, tl.float32)
        for first in range(0, vocab, BLOCK):
            score = tl.load(scores + first + lane, first + lane < vocab, LOWEST_SCORE)
            lane_peaks = tl.maximum(lane_peaks, score)
        peak, sharpness = tl.max(lane_peaks), 1 / temperature
        cutoff = to_key(peak - load_float(args + sampler_records.MIN_P_GAP), LAST_TOKEN)

        bound, total = tl.full((), LOWEST_SCORE, tl.float32), tl.full((), 0, tl.float32)
        if (top_k > 0) & (top_k <= BLOCK):
            # At least k tokens reach the k-th best of the lanes' peaks.
            tl.store(keys + lane, to_key(lane_peaks, lane), lane < vocab)
            tl.debug_barrier()
            bound = score_of(_last_needed(keys, tl.minimum(vocab, BLOCK), top_k, peak, 0.0, BLOCK))
        elif (top_k == 0) & (top_p < 1):
            masses = tl.full((BLOCK,), 0, tl.float32)
            for first in range(0, vocab, BLOCK):
                score = tl.load(scores + first + lane, first + lane < vocab, LOWEST_SCORE)
                masses += tl.exp((score - peak) * sharpness)
            total = tl.sum(masses)
            # Even a whole vocabulary of tokens this unlikely would not fill what top-p leaves out.
            bound = peak + temperature * tl.log((1 - top_p) * total / (2 * vocab))

        if (top_k > 0) | (top_p < 1):
            count = _pack_keys(scores, keys, bound, vocab, BLOCK)
            cutoff = tl.maximum(cutoff, to_key(bound, LAST_TOKEN))
            if top_k > 0:
                last = _last_needed(keys, count, top_k, peak, 0.0, BLOCK)
                total, _, _ = _weigh(keys, count, last, peak, sharpness, BLOCK)
                cutoff = tl.maximum(cutoff, last)
            if top_p < 1:
                cutoff = tl.maximum(cutoff, _last_needed(keys, count, top_p * total, peak, sharpness, BLOCK))
        tl.store(cutoffs + sample_index, cutoff)


def find_cutoffs(scores: torch.Tensor, table: torch.Tensor, *, filtered: bool) -> torch.Tensor:
    """Returns the least key allowed, for the samples that filter. `filtered` says whether any does."""
    count, vocab = scores.shape
    cutoffs = scores.new_empty(count, dtype=torch.int64)
    if filtered:
        keys, block = torch.empty_like(scores, dtype=torch.int64), min(_BLOCK, triton.next_power_of_2(vocab))
        _find_cutoff[(count,)](scores, table, keys, cutoffs, vocab, block, num_warps=16, **STRICT)
    return cutoffs
