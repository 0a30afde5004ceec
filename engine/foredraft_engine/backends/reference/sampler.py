"""Sampling, stated plainly."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from foredraft_engine.sampling import SamplerOutput, SamplingMetadata

_WORD = 0xFFFFFFFF


def uniform_noise(seed: int, index: int, vocab_size: int) -> torch.Tensor:
    """Philox4x32-10 keyed by the seed, at counter `(token, index, 0, 0)`, for every token.

    The first word's top 23 bits, plus a half, over 2**23: exact in float32, and never 0 or 1.
    """
    counter: list[NDArray[Any]] = [np.full(vocab_size, word, np.uint64) for word in (0, index, 0, 0)]
    counter[0][:] = range(vocab_size)
    a, b, c, d = counter
    for round_index in range(10):
        low_key, high_key = (
            (seed + round_index * 0x9E3779B9) & _WORD,
            ((seed >> 32) + round_index * 0xBB67AE85) & _WORD,
        )
        from_a, from_c = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (
            (from_c >> 32) ^ b ^ low_key,
            from_c & _WORD,
            (from_a >> 32) ^ d ^ high_key,
            from_a & _WORD,
        )
    return torch.from_numpy(((a >> 9) + 0.5) / 2**23)


def choose(raw: torch.Tensor, sampler_input: SamplingMetadata) -> SamplerOutput:
    params = sampler_input.seq_data.params
    scores = _adjust(raw, sampler_input).double()
    scores -= scores.max()
    if params.temperature > 0:
        noise = -(-uniform_noise(params.seed, sampler_input.index, len(raw)).log()).log()
        scores = _filter(scores, sampler_input) + params.temperature * noise
    token = int(scores.argmax())
    logprobs = raw.log_softmax(dim=0)
    guesses = [guess for guess in _best(scores.softmax(dim=0), sampler_input.guesses) if guess[1] > 0]
    return SamplerOutput(token, float(logprobs[token]), _best(logprobs, sampler_input.logprobs or 0), guesses)


def _best(values: torch.Tensor, count: int) -> list[tuple[int, float]]:
    if count == 0:
        return []
    return [(int(at), float(values[at])) for at in values.argsort(descending=True, stable=True)[:count]]


def _adjust(raw: torch.Tensor, sampler_input: SamplingMetadata) -> torch.Tensor:
    params = sampler_input.seq_data.params

    def counts(tokens: list[int]) -> torch.Tensor:
        return torch.tensor(tokens, dtype=torch.long).bincount(minlength=len(raw))[: len(raw)]

    penalised = torch.where(raw > 0, raw / params.repetition_penalty, raw * params.repetition_penalty)
    logits = torch.where(counts(sampler_input.history) > 0, penalised, raw)
    in_output = counts(sampler_input.history[sampler_input.seq_data.prompt_length :])
    logits -= params.frequency_penalty * in_output + params.presence_penalty * (in_output > 0)
    for token, bias in sampler_input.bias:
        if token < len(raw):
            logits[token] += bias
    if sampler_input.allowed:
        bits = np.unpackbits(
            np.frombuffer(sampler_input.allowed, np.uint8), count=len(raw), bitorder="little"
        )
        logits[torch.from_numpy(bits == 0)] = -math.inf
    return logits


def _filter(scores: torch.Tensor, sampler_input: SamplingMetadata) -> torch.Tensor:
    params = sampler_input.seq_data.params
    ranked, order = scores.sort(descending=True, stable=True)
    if params.top_k:
        ranked[params.top_k :] = -math.inf
    probs = (ranked / params.temperature).softmax(dim=0)
    if params.top_p < 1:
        ranked[probs.cumsum(dim=0) - probs >= params.top_p] = -math.inf
    ranked[probs < params.min_p * probs[0]] = -math.inf
    return torch.empty_like(scores).scatter(0, order, ranked)
