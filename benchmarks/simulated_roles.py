"""`foredraft verifier` and `foredraft drafter`, with a simulated GPU each. For simulated_device.py.

The device computes nothing: a token is a hash of its request's seed and its index, among those that a grammar
allows. Everything else is the real code.
"""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from foredraft_cli import main, wiring
from foredraft_cli.loading import Compute, load_runner, load_target
from foredraft_drafter.serving import server
from foredraft_engine.backends.cuda.plan import Limits, Pattern, make_plan
from foredraft_engine.backends.interface import Collect
from foredraft_engine.runner import Model
from foredraft_engine.sampling import RECORD_WORDS, SamplerOutputs, SamplingBatch, SamplingMetadata
from foredraft_engine.step import Segment, Step
from foredraft_kv.streams import POLL_SECONDS

STEP_SECONDS, ROW_SECONDS, LEVEL_SECONDS, ACCURACY = 6e-3, 3e-5, 1e-3, 0.7
# Names a file of one float64: the seconds for which the verifier's device has been busy.
BUSY_FILE = "BUSY_FILE"
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class SimulatedGpu:
    on_gpu = True
    # A GPU's step cannot be interrupted.
    executable = None

    def __init__(self, model: Model) -> None:
        self._model = model
        self._limits = Limits(model.config.vocab_size, model.blocks, (Pattern(16, 10_000, 12),))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def occupy(self, rows: int) -> float:
        raise NotImplementedError

    def start(self, segments: Iterable[Segment], sampler_inputs: Iterable[SamplingMetadata]) -> Collect:
        step = Step.of(segments)
        # The host does this before a real GPU can begin.
        make_plan(step, step.rows, self._limits)
        ends_at = time.perf_counter() + self.occupy(step.rows)

        def collect() -> SamplerOutputs:
            outputs = self.sample(SamplingBatch.of(sampler_inputs))
            # As the cuda back end waits for its GPU.
            while time.perf_counter() < ends_at:
                time.sleep(POLL_SECONDS)
            return outputs

        return collect

    def sample(self, batch: SamplingBatch) -> SamplerOutputs:
        records, vocab_size = batch.records, self._model.config.vocab_size
        mixed = (records["seed"] + records["index"]) * _MULTIPLIER
        hashes = ((mixed ^ mixed >> 32) * _MULTIPLIER >> 40).astype(np.int64)
        table = np.zeros((len(records), 2), np.float32)
        # Token 0 would end the answer.
        table[:, 0] = 1 + hashes % (vocab_size - 1)
        if len(masked := records["allowed_length"].nonzero()[0]):
            starts = masked * RECORD_WORDS + records["allowed_at"][masked]
            words = batch.words[starts[:, None] + np.arange(vocab_size // 32)]
            counts = np.unpackbits(words.view(np.uint8), axis=1, bitorder="little").cumsum(
                axis=1, dtype=np.int16
            )
            table[masked, 0] = (counts > (hashes[masked] % counts[:, -1])[:, None]).argmax(axis=1)
        return SamplerOutputs(table)

    def execute(
        self, segments: Iterable[Segment], sampler_inputs: Iterable[SamplingMetadata]
    ) -> SamplerOutputs:
        return self.start(segments, sampler_inputs)()


class Target(SimulatedGpu):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._busy = np.memmap(os.environ[BUSY_FILE], np.float64, "r+")

    def occupy(self, rows: int) -> float:
        seconds = max(STEP_SECONDS, ROW_SECONDS * rows)
        self._busy[0] += seconds
        return seconds


class Draft(SimulatedGpu):
    """It has one guess for each node: the target's token, spoilt at random."""

    _random = np.random.default_rng(0)

    def occupy(self, rows: int) -> float:
        return LEVEL_SECONDS

    def sample(self, batch: SamplingBatch) -> SamplerOutputs:
        tokens = super().sample(batch).table[:, 0]
        guesses = (tokens + (self._random.random(len(tokens)) > ACCURACY)) % self._model.config.vocab_size
        table = np.full((len(tokens), 4), ACCURACY, np.float32)
        table[:, 0] = table[:, 2] = guesses
        return SamplerOutputs(table, 1)


@contextmanager
def load_simulated_target(folder: Path, compute: Compute) -> Iterator[Target]:
    with load_target(folder, compute) as model:
        yield Target(model)


if __name__ == "__main__":
    vars(wiring).update(
        load_target=load_simulated_target, load_runner=lambda *given: Draft(load_runner(*given))
    )
    # The two devices are apart, though the hosts share their cores.
    vars(server).update(can_draft_ahead=lambda gpu, verifier: True)
    main.main()
