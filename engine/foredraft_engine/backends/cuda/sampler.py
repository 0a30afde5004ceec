"""Samples in two calls: one queues the work, and one waits for its single copy to the host."""

import numpy as np
import torch

from foredraft_engine.backends.cuda.device import Device
from foredraft_engine.backends.cuda.kernels.sampling import choose
from foredraft_engine.backends.interface import Collect
from foredraft_engine.sampling import RECORD_WORDS, SamplerOutputs, SamplingBatch

# Bounds the scratch space, which is several times the logits.
SAMPLES_AT_ONCE = 128


def start_sampling(device: Device, logits: torch.Tensor, batch: SamplingBatch) -> Collect:
    guesses, width = batch.result_shape()
    with device.queue():
        host = torch.empty(0, width)
        if len(batch):
            logits = logits.to(device.where, torch.float32).contiguous()
            table = device.upload(torch.from_numpy(batch.words))
            results = [
                choose(logits, batch.records[at:][:SAMPLES_AT_ONCE], _from(table, at), guesses, width)
                for at in range(0, len(batch), SAMPLES_AT_ONCE)
            ]
            host = device.download(torch.cat(results) if len(results) > 1 else results[0])
        wait = device.fence()

    def collect() -> SamplerOutputs:
        # Even with nothing to sample, because callers time their steps.
        wait()
        outputs = SamplerOutputs(host.numpy(), guesses)
        probs = outputs.table[:, 3 : 2 + 2 * guesses : 2]
        np.exp(probs, out=probs)
        return outputs

    return collect


def _from(table: torch.Tensor, record: int) -> torch.Tensor:
    return table.narrow(0, record * RECORD_WORDS, len(table) - record * RECORD_WORDS)
