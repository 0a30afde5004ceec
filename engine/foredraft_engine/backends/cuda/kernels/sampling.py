"""Chooses tokens on the device. `backends.reference.sampler` states the mathematics.

Programs rank chunks of the vocabulary, and one more for each sample merges their lists. There are two lists:
noisy scores give the token and the top candidates, and the raw logits give the log probabilities.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from foredraft_engine.backends.cuda.kernels import sampler_records as fields
from foredraft_engine.backends.cuda.kernels.arithmetic import STRICT, load_float
from foredraft_engine.backends.cuda.kernels.filters import find_cutoffs
from foredraft_engine.backends.cuda.kernels.penalties import adjust
from foredraft_engine.backends.cuda.kernels.ranking import (
    LOWEST_SCORE,
    NO_KEY,
    bounded,
    score_of,
    to_key,
    token_of,
)
from foredraft_engine.backends.cuda.kernels.sampler_records import SamplerArgs

_CHUNK = 2048
_LIST = tl.constexpr(32)


class SampleResult(NamedTuple):
    """A `SamplerOutput` in plain values."""

    token: int
    logprob: float
    top_logprobs: list[tuple[int, float]]
    guesses: list[tuple[int, float]]


@triton.jit
def uniform_noise(seed: tl.tensor, index: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Philox4x32-10 keyed by the seed, at counter `(token, index, 0, 0)`, as on every back end."""
    zero = token * 0
    word, _, _, _ = tl.philox(seed, token, zero + index, zero, zero, 10)
    return ((word >> 9).to(tl.float32) + 0.5) * (1 / 2**23)


@triton.jit
def _list_chunk(
    score: tl.tensor, token: tl.tensor, exists: tl.tensor, wanted: tl.tensor, best: tl.tensor, sums: tl.tensor
) -> None:
    """Stores the chunk's best keys, and its sum of exponentials relative to the very best."""
    key = tl.where(exists, to_key(score, token), NO_KEY)
    top = tl.max(key)
    tl.store(best, top)
    tl.store(sums, tl.sum(tl.exp(tl.where(exists, score - score_of(top), LOWEST_SCORE))))
    for rank in range(1, wanted):
        top = tl.max(tl.where(key < top, key, NO_KEY))
        tl.store(best + rank, top)


@triton.jit
def _rank_chunks(
    logits: tl.tensor,
    scores: tl.tensor,
    table: tl.tensor,
    cutoffs: tl.tensor,
    best: tl.tensor,
    sums: tl.tensor,
    vocab: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    sample_index, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    args, exists = table + sample_index * fields.RECORD, token < vocab
    score = tl.load(scores + sample_index * vocab + token, exists, LOWEST_SCORE)
    temperature = load_float(args + fields.TEMPERATURE)
    if temperature > 0:
        cutoff = tl.load(cutoffs + sample_index, tl.load(args + fields.FILTERED) != 0, NO_KEY)
        low, high = tl.load(args + fields.SEED).to(tl.int64), tl.load(args + fields.SEED + 1).to(tl.int64)
        uniform = uniform_noise((high << 32) | (low & 0xFFFFFFFF), tl.load(args + fields.INDEX), token)
        # Scaling the noise up, not the logits down, is safe at any temperature.
        noisy = score - temperature * tl.log(-tl.log(uniform))
        score = tl.where(to_key(score, token) >= cutoff, noisy, LOWEST_SCORE)
    at = sample_index * 2 * tl.num_programs(1) + tl.program_id(1)
    _list_chunk(score, token, exists, tl.load(args + fields.GUESSES), best + at * _LIST, sums + at)

    logprobs = tl.load(args + fields.LOGPROBS)
    if logprobs >= 0:
        raw = tl.load(logits + tl.load(args + fields.ROW).to(tl.int64) * vocab + token, exists, 0)
        at += tl.num_programs(1)
        _list_chunk(bounded(raw), token, exists, logprobs, best + at * _LIST, sums + at)


@triton.jit
def _merge_list(
    best: tl.tensor,
    sums: tl.tensor,
    chunks: tl.tensor,
    wanted: tl.tensor,
    out: tl.tensor,
    CHUNKS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Stores pairs of a token and its log softmax. Returns the best key, and the log of the sum below it."""
    chunk, ranks = tl.arange(0, CHUNKS), tl.arange(0, _LIST)[None, :]
    firsts = tl.load(best + chunk * _LIST, chunk < chunks, NO_KEY)
    winner = tl.max(firsts)
    peak = score_of(winner)
    gaps = tl.where(chunk < chunks, score_of(firsts), peak) - peak
    log_total = tl.log(tl.sum(tl.load(sums + chunk, chunk < chunks, 0) * tl.exp(gaps)))
    keys = tl.load(
        best + chunk[:, None] * _LIST + ranks, (chunk < chunks)[:, None] & (ranks < wanted), NO_KEY
    )
    top = winner
    for rank in range(wanted):
        tl.store(out + 2 * rank, token_of(top).to(tl.float32))
        tl.store(out + 2 * rank + 1, score_of(top) - peak - log_total)
        top = tl.max(tl.where(keys < top, keys, NO_KEY))
    return winner, log_total


@triton.jit(do_not_specialize=["width"])
def _choose(
    logits: tl.tensor,
    table: tl.tensor,
    best: tl.tensor,
    sums: tl.tensor,
    results: tl.tensor,
    vocab: tl.tensor,
    chunks: tl.tensor,
    width: tl.tensor,
    CHUNKS: tl.constexpr,
) -> None:
    sample_index = tl.program_id(0).to(tl.int64)
    args, out, at = (
        table + sample_index * fields.RECORD,
        results + sample_index * width,
        sample_index * 2 * chunks,
    )
    guesses, logprobs = tl.load(args + fields.GUESSES), tl.load(args + fields.LOGPROBS)
    winner, _ = _merge_list(best + at * _LIST, sums + at, chunks, guesses, out + 2, CHUNKS)
    token, logprob = token_of(winner), tl.full((), 0, tl.float32)
    if logprobs >= 0:
        at += chunks
        likeliest, log_total = _merge_list(
            best + at * _LIST, sums + at, chunks, logprobs, out + 2 + 2 * guesses, CHUNKS
        )
        raw = tl.load(logits + tl.load(args + fields.ROW).to(tl.int64) * vocab + token)
        logprob = bounded(raw) - score_of(likeliest) - log_total
    tl.store(out, token.to(tl.float32))
    tl.store(out + 1, logprob)


def result_width(all_args: Sequence[SamplerArgs]) -> int:
    return max((2 * (1 + args.guesses + (args.logprobs or 0)) for args in all_args), default=0)


def choose(
    logits: torch.Tensor, all_args: Sequence[SamplerArgs], table: torch.Tensor, width: int
) -> torch.Tensor:
    """Takes contiguous logits, and the arguments both plain and packed. Returns rows for `read_result`."""
    count, (rows, vocab) = len(all_args), logits.shape
    for args in all_args:
        if not 0 <= args.row < rows:
            raise ValueError(f"a sample asks for row {args.row} of {rows} rows of logits")
        if not (0 <= args.guesses <= _LIST.value and 0 <= (args.logprobs or 0) <= _LIST.value):
            raise ValueError(f"a sample may ask for 0 to {_LIST.value} guesses, and as many logprobs")
    scores = adjust(logits, table, count, edited=any(args.edited for args in all_args))
    cutoffs = find_cutoffs(scores, table, filtered=any(args.filtered for args in all_args))
    chunk = min(_CHUNK, triton.next_power_of_2(vocab))
    chunks = triton.cdiv(vocab, chunk)
    best, sums = cutoffs.new_empty(count, 2, chunks, _LIST.value), logits.new_empty(count, 2, chunks)
    _rank_chunks[count, chunks](
        logits, scores, table, cutoffs, best, sums, vocab, chunk, num_warps=8, **STRICT
    )
    results = logits.new_empty(count, width)
    _choose[(count,)](
        logits, table, best, sums, results, vocab, chunks, width, triton.next_power_of_2(chunks), **STRICT
    )
    return results


def read_result(args: SamplerArgs, result: Sequence[float]) -> SampleResult:
    def pairs(first: int, count: int) -> list[tuple[int, float]]:
        # A list longer than the vocabulary ends in NaNs.
        offsets = range(first, first + 2 * count, 2)
        return [(int(result[at]), result[at + 1]) for at in offsets if not math.isnan(result[at + 1])]

    probs = ((token, math.exp(logprob)) for token, logprob in pairs(2, args.guesses))
    top_logprobs = pairs(2 + 2 * args.guesses, args.logprobs or 0)
    return SampleResult(int(result[0]), result[1], top_logprobs, [guess for guess in probs if guess[1] > 0])
