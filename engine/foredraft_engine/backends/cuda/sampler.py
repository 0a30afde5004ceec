"""Samples in two calls: one queues the work, and one waits for its single copy to the host."""

from collections.abc import Sequence

import torch

from foredraft_engine.backends.cuda.device import Device
from foredraft_engine.backends.cuda.kernels.sampler_records import SamplerArgs, pack
from foredraft_engine.backends.cuda.kernels.sampling import choose, read_result, result_width
from foredraft_engine.backends.interface import Collect
from foredraft_engine.sampling import SamplerOutput, SamplingMetadata

# Bounds the scratch space, which is several times the logits.
SAMPLES_AT_ONCE = 128


def start_sampling(device: Device, logits: torch.Tensor, all_args: Sequence[SamplerArgs]) -> Collect:
    width = result_width(all_args)
    batches = [all_args[at : at + SAMPLES_AT_ONCE] for at in range(0, len(all_args), SAMPLES_AT_ONCE)]
    tables = [pack(batch, logits.shape[1]) for batch in batches]
    with device.queue():
        logits = logits.to(device.where, torch.float32).contiguous()
        results = [
            choose(logits, batch, device.upload(table), width)
            for batch, table in zip(batches, tables, strict=True)
        ]
        host = device.download(torch.cat(results) if len(results) > 1 else results[0]) if results else None
        wait = device.fence()

    def collect() -> list[SamplerOutput]:
        # Even with nothing to sample, because callers time their steps.
        wait()
        rows = [] if host is None else host.tolist()
        return [SamplerOutput(*read_result(args, row)) for args, row in zip(all_args, rows, strict=True)]

    return collect


def to_sampler_args(sampler_input: SamplingMetadata) -> SamplerArgs:
    seq_data, params = sampler_input.seq_data, sampler_input.seq_data.params
    bias: dict[int, float] = {}
    for token, value in sampler_input.bias:
        bias[token] = bias.get(token, 0) + value
    return SamplerArgs(
        row=sampler_input.row,
        index=sampler_input.index,
        seed=params.seed,
        temperature=params.temperature,
        top_k=params.top_k,
        top_p=params.top_p,
        min_p=params.min_p,
        repetition_penalty=params.repetition_penalty,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        history=seq_data.tokens if params.has_penalties else (),
        prompt_length=seq_data.prompt_length,
        path=sampler_input.path if params.has_penalties else (),
        bias=bias,
        logprobs=sampler_input.logprobs,
        guesses=sampler_input.guesses,
        allowed=sampler_input.allowed,
    )
