"""Samples in two calls: one queues the work, and one waits for its single copy to the host."""

from collections.abc import Sequence

import torch

from foredraft_engine.backends.cuda.device import Device
from foredraft_engine.backends.cuda.kernels.asks import Ask, pack
from foredraft_engine.backends.cuda.kernels.sampling import choose, read_answer, result_width
from foredraft_engine.backends.interface import Collect
from foredraft_engine.sampling import Choice, Draw

# Bounds the scratch space, which is several times the logits.
DRAWS_AT_ONCE = 128


def start_sampling(device: Device, logits: torch.Tensor, asks: Sequence[Ask]) -> Collect:
    width = result_width(asks)
    batches = [asks[at : at + DRAWS_AT_ONCE] for at in range(0, len(asks), DRAWS_AT_ONCE)]
    tables = [pack(batch, logits.shape[1]) for batch in batches]
    with device.queue():
        logits = logits.to(device.where, torch.float32).contiguous()
        results = [
            choose(logits, batch, device.upload(table), width)
            for batch, table in zip(batches, tables, strict=True)
        ]
        host = device.download(torch.cat(results) if len(results) > 1 else results[0]) if results else None
        wait = device.fence()

    def collect() -> list[Choice]:
        # Even without draws, because callers time their steps.
        wait()
        rows = [] if host is None else host.tolist()
        return [Choice(*read_answer(ask, row)) for ask, row in zip(asks, rows, strict=True)]

    return collect


def to_ask(draw: Draw) -> Ask:
    transcript, rules = draw.transcript, draw.transcript.rules
    bias: dict[int, float] = {}
    for token, value in draw.bias:
        bias[token] = bias.get(token, 0) + value
    return Ask(
        row=draw.row,
        index=draw.index,
        seed=rules.seed,
        temperature=rules.temperature,
        top_k=rules.top_k,
        top_p=rules.top_p,
        min_p=rules.min_p,
        repetition_penalty=rules.repetition_penalty,
        presence_penalty=rules.presence_penalty,
        frequency_penalty=rules.frequency_penalty,
        history=transcript.tokens if rules.has_penalties else (),
        prompt_length=transcript.prompt_length,
        path=draw.path if rules.has_penalties else (),
        bias=bias,
        logprobs=draw.logprobs,
        guesses=draw.guesses,
        allowed=draw.allowed,
    )
