"""Applies penalties, bias and a grammar's mask to logits."""

import torch
import triton
import triton.language as tl

from foredraft_engine.backends.cuda.kernels import sampler_records
from foredraft_engine.backends.cuda.kernels.arithmetic import STRICT, load_float
from foredraft_engine.backends.cuda.kernels.ranking import bounded

_BLOCK = 2048


@triton.jit
def _count(
    marks: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    prompt_length: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A mark's lowest bit says that the token is in the prompt, and the rest count it in the output."""
    for first in range(0, length, BLOCK):
        at = first + tl.arange(0, BLOCK)
        token = tl.load(tokens + at, at < length, -1)
        known = (token >= 0) & (token < vocab)
        tl.atomic_or(marks + token, 1, known & (at < prompt_length), sem="relaxed")
        tl.atomic_add(marks + token, 2, known & (at >= prompt_length), sem="relaxed")


@triton.jit
def _spread_edits(table: tl.tensor, edits: tl.tensor, vocab: tl.tensor, BLOCK: tl.constexpr) -> None:
    args, marks = (
        table + tl.program_id(0) * sampler_records.RECORD,
        edits + tl.program_id(0).to(tl.int64) * 2 * vocab,
    )
    history, path = (
        args + tl.load(args + sampler_records.HISTORY_AT),
        args + tl.load(args + sampler_records.PATH_AT),
    )
    _count(
        marks,
        history,
        tl.load(args + sampler_records.HISTORY_LENGTH),
        tl.load(args + sampler_records.PROMPT_LENGTH),
        vocab,
        BLOCK,
    )
    _count(marks, path, tl.load(args + sampler_records.PATH_LENGTH), 0, vocab, BLOCK)
    biased, length = (
        args + tl.load(args + sampler_records.BIAS_AT),
        tl.load(args + sampler_records.BIAS_LENGTH),
    )
    for first in range(0, length, BLOCK):
        at = first + tl.arange(0, BLOCK)
        token = tl.load(biased + at, at < length, -1)
        bias = tl.load(biased + length + at, at < length, 0)
        tl.store(marks + vocab + token, bias, (token >= 0) & (token < vocab))


@triton.jit
def _adjust(
    logits: tl.tensor,
    table: tl.tensor,
    edits: tl.tensor,
    scores: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    sample_index, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    args, exists = table + sample_index * sampler_records.RECORD, token < vocab
    score = tl.load(logits + tl.load(args + sampler_records.ROW).to(tl.int64) * vocab + token, exists, 0)
    if edits is not None:
        marks = tl.load(edits + sample_index * 2 * vocab + token, exists, 0)
        bias = tl.load(edits + (sample_index * 2 + 1) * vocab + token, exists, 0).to(tl.float32, bitcast=True)
        repetition, count = load_float(args + sampler_records.REPETITION), marks >> 1
        score = tl.where(marks > 0, tl.where(score > 0, score / repetition, score * repetition), score)
        penalty = load_float(args + sampler_records.FREQUENCY) * count.to(tl.float32) + load_float(
            args + sampler_records.PRESENCE
        )
        score = tl.where(count > 0, score - penalty, score) + bias
    allowed = args + tl.load(args + sampler_records.ALLOWED_AT)
    words = tl.load(args + sampler_records.ALLOWED_LENGTH)
    # No mask allows every token, and a short one none beyond its end.
    word = tl.load(allowed + (token >> 5), (token >> 5) < words, 0) | tl.where(words > 0, 0, -1)
    score = tl.where(((word >> (token & 31)) & 1) != 0, score, -float("inf"))
    tl.store(scores + sample_index * vocab + token, bounded(score), exists)


def adjust(logits: torch.Tensor, table: torch.Tensor, count: int, *, edited: bool) -> torch.Tensor:
    """Returns scores `[sample, token]`. `edited` says whether any sample has penalties or a bias."""
    vocab, edits = logits.shape[1], None
    if edited:
        edits = table.new_zeros(count, 2, vocab)
        _spread_edits[(count,)](table, edits, vocab, 256, **STRICT)
    scores = logits.new_empty(count, vocab)
    _adjust[count, triton.cdiv(vocab, _BLOCK)](logits, table, edits, scores, vocab, _BLOCK, **STRICT)
    return scores
