"""Times one draft of a DFlash or EAGLE-3 drafter on the cpu back end, taking in two new tokens included.

The hidden states are random, so the trees are not those of real text.
Usage: feature_draft.py DRAFTER TARGET [THREADS]
"""

import random
import statistics
import sys
import time
from dataclasses import dataclass

import torch

from foredraft_common.model_files import locate
from foredraft_common.sampling_params import SamplingParams
from foredraft_drafter.hidden_states.loading import load_hidden_state_proposer
from foredraft_drafter.hidden_states.proposer import HiddenStateProposer
from foredraft_engine.backends.cpu.backend import CpuBackend
from foredraft_engine.proposer import DraftBudget, DraftRequest
from foredraft_engine.sampling import SequenceData

STEPS = 40
# Requests, their tokens, and their temperature.
CASES = ((1, 200, 0.0), (1, 200, 0.7), (1, 2000, 0.0), (8, 200, 0.0))


@dataclass
class RandomHiddenStates:
    rows: torch.Tensor
    count: int

    def read(self, start: int, stop: int) -> torch.Tensor:
        return self.rows[start:stop]


def measure(
    proposer: HiddenStateProposer, requests: int, length: int, temperature: float
) -> tuple[float, float]:
    """Returns the median seconds on the clock, and those of this thread's CPU time."""
    rows = torch.randn(length + 2 * STEPS, proposer.spec.width).bfloat16()
    params = SamplingParams(temperature=temperature)
    prompts = [random.choices(range(100), k=length) for _ in range(requests)]
    sequences = [SequenceData(prompt, length, params, b"") for prompt in prompts]
    draft_budget, clock, cpu = DraftBudget(1.0, 100.0 * requests, [0.1] * 16 * requests), [], []
    for _ in range(STEPS):
        for seq_data in sequences:
            seq_data.tokens += random.choices(range(100), k=2)
        asked = [
            DraftRequest(number, one, 64, hidden_states=RandomHiddenStates(rows, len(one.tokens) - 1))
            for number, one in enumerate(sequences)
        ]
        started, used = time.perf_counter(), time.thread_time()
        proposer.propose(asked, draft_budget)
        clock.append(time.perf_counter() - started)
        cpu.append(time.thread_time() - used)
    for number in range(requests):
        proposer.release(number)
    return statistics.median(clock), statistics.median(cpu)


def main(drafter: str, target: str, threads: str = "2") -> None:
    torch.set_num_threads(1)
    backend = CpuBackend(threads=int(threads), int8=True)
    folder, target_folder = (locate(name, weights=True) for name in (drafter, target))
    proposer = load_hidden_state_proposer(folder, target_folder, backend, 8192)
    for requests, length, temperature in CASES:
        clock, cpu = measure(proposer, requests, length, temperature)
        print(f"{requests} x {length} tokens at {temperature}: {clock * 1e3:.2f} ms, CPU {cpu * 1e3:.2f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
