"""Checks the noise and the sampler."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl

from foredraft_common.sampling_params import SamplingParams
from foredraft_engine.backends.cuda.checks.compare import Inputs, Mismatch
from foredraft_engine.backends.cuda.device import open_device
from foredraft_engine.backends.cuda.kernels.arithmetic import STRICT
from foredraft_engine.backends.cuda.kernels.sampling import uniform_noise
from foredraft_engine.backends.cuda.sampler import start_sampling
from foredraft_engine.sampling import SamplerOutput, SamplingBatch, SamplingMetadata, SequenceData

# The seed, the index and the token, and the top 23 bits of the first word of Philox4x32-10.
NOISE_VECTORS = {
    (0, 0, 0): 0x6627E8D5 >> 9,
    (7, 1, 499): 0x6FD3E0,
    (2**64 - 1, 4095, 3): 0x0C23CE,
    (2**40 + 3, 2**31 - 1, 258): 0x6AB0BA,
}


@triton.jit(do_not_specialize=["index"])
def _write_noise(
    seed: tl.tensor, index: tl.tensor, out: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + token, uniform_noise(tl.load(seed), index, token), token < count)


def device_noise(seed: int, index: int, count: int, device: torch.device) -> torch.Tensor:
    out, block = torch.empty(count, device=device), 8192
    signed = torch.tensor([seed - (seed >> 63 << 64)], device=device)
    _write_noise[(triton.cdiv(count, block),)](signed, index, out, count, block, num_warps=16, **STRICT)
    return out.cpu()


def check_noise(inputs: Inputs) -> str:
    for (seed, index, token), bits in NOISE_VECTORS.items():
        ours, theirs = float(device_noise(seed, index, 512, inputs.device)[token]), (bits + 0.5) / 2**23
        if ours != theirs:
            raise Mismatch(f"the noise for seed {seed}, index {index}, token {token} is {ours}, not {theirs}")
    return f"{len(NOISE_VECTORS)} values equal the CPU's"


def _sample(logits: torch.Tensor, cases: Sequence[SamplingMetadata]) -> list[SamplerOutput]:
    return list(start_sampling(open_device(logits.device), logits, SamplingBatch.of(cases))())


def _exact_scores(raw: torch.Tensor, case: SamplingMetadata, device: torch.device) -> torch.Tensor:
    scores, tokens, params = raw.clone(), case.history, case.seq_data.params
    for token in set(tokens):
        scores[token] *= params.repetition_penalty ** (-1 if raw[token] > 0 else 1)
        if count := tokens[case.seq_data.prompt_length :].count(token):
            scores[token] -= params.frequency_penalty * count + params.presence_penalty
    for token, bias in case.bias:
        scores[token] += bias
    if case.allowed:
        banned = [not case.allowed[token >> 3] >> (token & 7) & 1 for token in range(len(raw))]
        scores[torch.tensor(banned)] = -math.inf
    if params.temperature == 0:
        return scores
    order = scores.argsort(descending=True, stable=True)[: params.top_k or None]
    probs = (scores[order] / params.temperature).softmax(0)
    kept = order[(probs.cumsum(0) - probs < params.top_p) & (probs >= params.min_p * probs[0])]
    noise = -(-device_noise(params.seed, case.index, len(raw), device).double().log()).log()
    return torch.full_like(scores, -math.inf).scatter(0, kept, (scores + params.temperature * noise)[kept])


def _agrees(ours: Sequence[tuple[int, float]], exact: torch.Tensor, count: int, floor: float) -> bool:
    best = [at for at in exact.argsort(descending=True, stable=True)[:count].tolist() if exact[at] > floor]
    return [token for token, _ in ours] == best and all(abs(value - exact[at]) < 1e-3 for at, value in ours)


def _cases(inputs: Inputs) -> tuple[torch.Tensor, list[SamplingMetadata]]:
    logits = 4 * inputs.normal(2, 151_936 if inputs.full_size else 4201)
    # The second row is full of exact ties.
    logits[1] = logits[1].round()
    generator = random.Random(0)
    settings = [
        SamplingParams(temperature=0),
        SamplingParams(temperature=1.0),
        SamplingParams(temperature=0.7, top_k=20, top_p=0.8),
        SamplingParams(temperature=1.0, top_p=0.9),
        SamplingParams(temperature=3.0, top_k=4150),
        SamplingParams(temperature=1.5, min_p=0.2),
    ]
    cases = []
    for row, likely in enumerate(logits.topk(6).indices.tolist()):
        edits: dict[str, Any] = {
            "repetition_penalty": 1.25,
            "presence_penalty": 0.5,
            "frequency_penalty": 0.25,
        }
        edits |= {"logit_bias": {7: 20.0}, "min_tokens": 99, "end_token_ids": frozenset(likely[1:2])}
        for at, setting in enumerate(settings):
            params = replace(setting, seed=generator.getrandbits(64), **(edits if (at + row) % 2 else {}))
            seq_data = SequenceData(generator.choices(likely, k=3 + at), 3, params, b"")
            allowed = generator.randbytes(-(-logits.shape[1] // 32) * 4) if at % 3 == row else b""
            cases.append(SamplingMetadata(row, seq_data, likely[:1], at, 5, allowed))
    return logits, cases


def check_sampling(inputs: Inputs) -> str:
    logits, cases = _cases(inputs)
    for case, output in zip(cases, _sample(logits, cases), strict=True):
        raw = logits[case.row].cpu().double()
        scores, logprobs = _exact_scores(raw, case, inputs.device), raw.log_softmax(0)
        if not (
            output.token == scores.argmax()
            and abs(output.logprob - logprobs[output.token]) < 1e-3
            and _agrees(output.guesses, scores.softmax(0), case.guesses, 0)
            and _agrees(output.top_logprobs, logprobs, case.logprobs or 0, -math.inf)
        ):
            raise Mismatch(f"{case} should choose token {int(scores.argmax())}, and gave {output}")
    return f"{len(cases)} samples over {logits.shape[1]} tokens equal the reference's"


def check_sampling_invariance(inputs: Inputs) -> str:
    logits, cases = _cases(inputs)
    cases = cases if inputs.full_size else cases[:4]
    for case, output in zip(cases, _sample(logits, cases), strict=True):
        if _sample(logits[case.row : case.row + 1].clone(), [replace(case, row=0)]) != [output]:
            raise Mismatch(f"{case} has one answer alone and another in a batch")
    return f"{len(cases)} samples are the same alone and in a batch"
