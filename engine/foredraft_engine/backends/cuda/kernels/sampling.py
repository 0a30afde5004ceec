"""Chooses tokens on the device. `backends.reference.sampler` states the mathematics.

Programs rank chunks of the vocabulary, and one more for each sample merges their lists. There are two lists:
noisy scores give the token and the top candidates, and the raw logits give the log probabilities.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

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

_CHUNK = 2048
_LIST = tl.constexpr(32)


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


@triton.jit(do_not_specialize=["width", "most_guesses"])
def _choose(
    logits: tl.tensor,
    table: tl.tensor,
    best: tl.tensor,
    sums: tl.tensor,
    results: tl.tensor,
    vocab: tl.tensor,
    chunks: tl.tensor,
    width: tl.tensor,
    most_guesses: tl.tensor,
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
            best + at * _LIST, sums + at, chunks, logprobs, out + 2 + 2 * most_guesses, CHUNKS
        )
        raw = tl.load(logits + tl.load(args + fields.ROW).to(tl.int64) * vocab + token)
        logprob = bounded(raw) - score_of(likeliest) - log_total
    tl.store(out, token.to(tl.float32))
    tl.store(out + 1, logprob)


def choose(
    logits: torch.Tensor, records: NDArray[Any], table: torch.Tensor, guesses: int, width: int
) -> torch.Tensor:
    """Takes contiguous logits, and some records both on the host and where `table` begins.

    Returns the table of a `SamplerOutputs`, but with the logarithms of the guesses' probabilities.
    """
    count, (rows, vocab) = len(records), logits.shape
    for row in (records["row"].min(), records["row"].max()):
        if not 0 <= row < rows:
            raise ValueError(f"a sample asks for row {row} of {rows} rows of logits")
    if max(guesses, width // 2 - 1 - guesses) > _LIST.value:
        raise ValueError(f"a sample may ask for 0 to {_LIST.value} guesses, and as many logprobs")
    edited = records["history_length"].any() or records["bias_length"].any()
    scores = adjust(logits, table, count, edited=bool(edited))
    cutoffs = find_cutoffs(scores, table, filtered=bool(records["filtered"].any()))
    chunk = min(_CHUNK, triton.next_power_of_2(vocab))
    chunks = triton.cdiv(vocab, chunk)
    best, sums = cutoffs.new_empty(count, 2, chunks, _LIST.value), logits.new_empty(count, 2, chunks)
    _rank_chunks[count, chunks](
        logits, scores, table, cutoffs, best, sums, vocab, chunk, num_warps=8, **STRICT
    )
    results = logits.new_full((count, width), math.nan) if width > 2 else logits.new_empty(count, width)
    padded = triton.next_power_of_2(chunks)
    _choose[(count,)](logits, table, best, sums, results, vocab, chunks, width, guesses, padded, **STRICT)
    return results
