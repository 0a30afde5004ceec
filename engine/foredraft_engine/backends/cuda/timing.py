"""Times steps of a model with random weights, against the speed of the device's memory."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from foredraft.rules import SamplingRules
from foredraft_engine.backends.cuda.backend import CudaBackend
from foredraft_engine.backends.cuda.device import open_device
from foredraft_engine.backends.interface import Ranks
from foredraft_engine.config import ModelConfig
from foredraft_engine.models.decoder import Decoder
from foredraft_engine.sampling import Draw, Transcript
from foredraft_engine.step import Segment
from foredraft_kv import blocks_for

QWEN3_8B: Mapping[str, Any] = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000.0,
}
MOST_ROWS = 256


class RandomTensors:
    """Stands in for a checkpoint. Matrices are made on the device, which is much quicker."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def read(
        self, name: str, *shape: int, rows: range | None = None, columns: range | None = None
    ) -> torch.Tensor:
        spans = zip(shape, (rows, columns), strict=False)
        part = [size if span is None else min(span.stop, size) - span.start for size, span in spans]
        if len(part) == 1:
            return torch.ones(part)
        return torch.empty(part, dtype=torch.bfloat16, device=self._device).normal_(
            std=1 / math.sqrt(shape[1])
        )


class RandomModel:
    """Holds one sequence of `context` tokens, and runs steps that follow it."""

    def __init__(
        self,
        config: ModelConfig,
        device: torch.device,
        context: int,
        *,
        exact: bool = True,
        ranks: Ranks | None = None,
    ) -> None:
        self.config = config
        self.backend = CudaBackend(device, exact=exact)
        self._context = context
        self._blocks = list(range(blocks_for(context + MOST_ROWS)))
        shard = config.shard(ranks.rank, ranks.size) if ranks else config.shard()
        decoder = Decoder(config, shard, RandomTensors(device), self.backend)
        self.executable = self.backend.compile(
            decoder.forward, config.narrowed(shard), len(self._blocks), ranks
        )
        prompt = [at % config.vocab_size for at in range(context)]
        self._transcript = Transcript(prompt, context, SamplingRules(temperature=0), b"")
        self.executable.run([Segment(prompt, self._blocks, 0, 0, 0)])

    @property
    def step_bytes(self) -> int:
        """What a step must read: the keys, the values, and every matrix but the embedding."""
        config = self.config
        embedding = 0 if config.tied_embeddings else 2 * config.vocab_size * config.hidden_size
        return config.weight_bytes() - embedding + self._context * config.kv_bytes_per_token

    def step(self, rows: int) -> None:
        """Verifies a chain as a verifier would, from planning to the choices' arrival on the host."""
        tokens = [at % self.config.vocab_size for at in range(rows)]
        logits = self.executable.run([Segment(tokens, self._blocks, self._context, self._context, rows)])
        self.backend.sample(logits, [Draw(row, self._transcript, tokens[:row]) for row in range(rows)])


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    """The work must wait for the device. Its first run is not counted."""
    times = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def memory_speed(device: torch.device, size: int = 1 << 30) -> float:
    """Bytes a second, when torch sums `size` bytes. That must be far more than the device caches."""
    data, queue, passes = torch.zeros(size // 4, device=device), open_device(device), 20

    def read() -> None:
        with queue.queue():
            for _ in range(passes):
                data.sum()
        queue.fence()()

    return passes * size / median_seconds(read, 5)
