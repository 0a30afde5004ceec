"""Checks the noise and the sampler."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace

import torch
import triton
import triton.language as tl

from foredraft_engine.backends.cuda.checks.compare import Inputs, Mismatch
from foredraft_engine.backends.cuda.kernels.arithmetic import STRICT
from foredraft_engine.backends.cuda.kernels.sampler_records import SamplerArgs, pack
from foredraft_engine.backends.cuda.kernels.sampling import (
    SampleResult,
    choose,
    read_result,
    result_width,
    uniform_noise,
)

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


def _sample(logits: torch.Tensor, all_args: Sequence[SamplerArgs]) -> list[SampleResult]:
    table = pack(all_args, logits.shape[1]).to(logits.device)
    results = choose(logits, all_args, table, result_width(all_args)).tolist()
    return [read_result(args, result) for args, result in zip(all_args, results, strict=True)]


def _exact_scores(raw: torch.Tensor, args: SamplerArgs, device: torch.device) -> torch.Tensor:
    scores, tokens = raw.clone(), [*args.history, *args.path]
    for token in set(tokens):
        scores[token] *= args.repetition_penalty ** (-1 if raw[token] > 0 else 1)
        if count := tokens[args.prompt_length :].count(token):
            scores[token] -= args.frequency_penalty * count + args.presence_penalty
    for token, bias in args.bias.items():
        scores[token] += bias
    if args.allowed:
        banned = [not args.allowed[token >> 3] >> (token & 7) & 1 for token in range(len(raw))]
        scores[torch.tensor(banned)] = -math.inf
    if args.temperature == 0:
        return scores
    order = scores.argsort(descending=True, stable=True)[: args.top_k or None]
    probs = (scores[order] / args.temperature).softmax(0)
    kept = order[(probs.cumsum(0) - probs < args.top_p) & (probs >= args.min_p * probs[0])]
    noise = -(-device_noise(args.seed, args.index, len(raw), device).double().log()).log()
    return torch.full_like(scores, -math.inf).scatter(0, kept, (scores + args.temperature * noise)[kept])


def _agrees(ours: Sequence[tuple[int, float]], exact: torch.Tensor, count: int, floor: float) -> bool:
    best = [at for at in exact.argsort(descending=True, stable=True)[:count].tolist() if exact[at] > floor]
    return [token for token, _ in ours] == best and all(abs(value - exact[at]) < 1e-3 for at, value in ours)


def _cases(inputs: Inputs) -> tuple[torch.Tensor, list[SamplerArgs]]:
    logits = 4 * inputs.normal(2, 151_936 if inputs.full_size else 4201)
    # The second row is full of exact ties.
    logits[1] = logits[1].round()
    generator = random.Random(0)
    settings = [
        SamplerArgs(0),
        SamplerArgs(0, temperature=1.0),
        SamplerArgs(0, temperature=0.7, top_k=20, top_p=0.8),
        SamplerArgs(0, temperature=1.0, top_p=0.9),
        SamplerArgs(0, temperature=3.0, top_k=4150),
        SamplerArgs(0, temperature=1.5, min_p=0.2),
    ]
    all_args = []
    for row, likely in enumerate(logits.topk(6).indices.tolist()):
        for at, setting in enumerate(settings):
            args = replace(setting, row=row, seed=generator.getrandbits(64), index=at, guesses=5, logprobs=at)
            if (at + row) % 2:
                args.history, args.prompt_length, args.path = generator.choices(likely, k=6), 3, likely[:1]
                args.repetition_penalty, args.presence_penalty, args.frequency_penalty = 1.25, 0.5, 0.25
                args.bias = {likely[1]: -math.inf, 7: 20.0}
            if at % 3 == row:
                args.allowed = generator.randbytes(-(-logits.shape[1] // 32) * 4)
            all_args.append(args)
    return logits, all_args


def check_sampling(inputs: Inputs) -> str:
    logits, all_args = _cases(inputs)
    for args, output in zip(all_args, _sample(logits, all_args), strict=True):
        raw = logits[args.row].cpu().double()
        scores, logprobs = _exact_scores(raw, args, inputs.device), raw.log_softmax(0)
        if not (
            output.token == scores.argmax()
            and abs(output.logprob - logprobs[output.token]) < 1e-3
            and _agrees(output.guesses, scores.softmax(0), args.guesses, 0)
            and _agrees(output.top_logprobs, logprobs, args.logprobs or 0, -math.inf)
        ):
            raise Mismatch(f"{args} should choose token {int(scores.argmax())}, and gave {output}")
    return f"{len(all_args)} samples over {logits.shape[1]} tokens equal the reference's"


def check_sampling_invariance(inputs: Inputs) -> str:
    logits, all_args = _cases(inputs)
    all_args = all_args if inputs.full_size else all_args[:4]
    for args, output in zip(all_args, _sample(logits, all_args), strict=True):
        if _sample(logits[args.row : args.row + 1].clone(), [replace(args, row=0)]) != [output]:
            raise Mismatch(f"{args} has one answer alone and another in a batch")
    return f"{len(all_args)} samples are the same alone and in a batch"
