"""A model with random weights, so that checks and benchmarks need no download."""

import math
import statistics
import time
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from foredraft_common.sampling_params import SamplingParams
from foredraft_engine.backends.interface import Backend, Ranks
from foredraft_engine.config import ModelConfig
from foredraft_engine.lora import Lora
from foredraft_engine.lora_limits import LoraLimits
from foredraft_engine.models.decoder import Decoder
from foredraft_engine.sampling import SamplingMetadata, SequenceData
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
_MOST_ROWS = 256


class RandomTensors:
    """Stands in for a checkpoint. A name gives the same values each time."""

    digest = "random"

    def __init__(self, device: torch.device, for_device: torch.device | None = None) -> None:
        """Each kind of device draws its own values, so a back end elsewhere gets them moved."""
        self._device = device
        self._for_device = for_device or device

    def read(
        self, name: str, *shape: int, rows: range | None = None, columns: range | None = None
    ) -> torch.Tensor:
        spans = zip(shape, (rows, columns), strict=False)
        part = [size if span is None else min(span.stop, size) - span.start for size, span in spans]
        if len(part) == 1:
            return torch.linspace(0.5, 1.5, part[0])
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        matrix = torch.empty(part, dtype=torch.bfloat16, device=self._device)
        return matrix.normal_(std=1 / math.sqrt(shape[1]), generator=generator).to(self._for_device)


class RandomModel:
    """Holds one sequence of `context` tokens, and runs steps that follow it.

    Args:
        made_on: Where the weights are drawn. A GPU is much quicker.
    """

    def __init__(
        self,
        config: ModelConfig,
        backend: Backend[Any],
        context: int,
        made_on: torch.device,
        ranks: Ranks | None = None,
        lora: LoraLimits | None = None,
    ) -> None:
        self.config = config
        self.context = context
        self.blocks = list(range(blocks_for(context + _MOST_ROWS)))
        self._backend = backend
        shard = config.shard(ranks.rank, ranks.size) if ranks else config.shard()
        decoder = Decoder(config, shard, RandomTensors(made_on), backend)
        slots = Lora(lora, decoder.lora_targets()) if lora else None
        self.executable = backend.compile(
            decoder.forward, config.narrowed(shard), len(self.blocks), ranks, slots
        )
        prompt = self._tokens(context)
        self._seq_data = SequenceData(prompt, context, SamplingParams(temperature=0), b"")
        self.executable.run([Segment(prompt, self.blocks, 0, 0, 0)])

    @property
    def step_bytes(self) -> int:
        """What a step must read: the keys, the values, and every matrix but the embedding."""
        config = self.config
        embedding = 0 if config.tied_embeddings else 2 * config.vocab_size * config.hidden_size
        return config.weight_bytes() - embedding + self.context * config.kv_bytes_per_token

    def step(self, rows: int) -> None:
        """Verifies a chain as a verifier would, from planning to the sampled tokens' arrival on the host."""
        tokens = self._tokens(rows)
        logits = self.executable.run([Segment(tokens, self.blocks, self.context, self.context, rows)])
        self._backend.sample(
            logits, [SamplingMetadata(row, self._seq_data, tokens[:row]) for row in range(rows)]
        )

    def _tokens(self, count: int) -> list[int]:
        return [at % self.config.vocab_size for at in range(count)]


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    """The work must wait for the device. Its first run is not counted."""
    times = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def memory_speed(device: torch.device) -> float:
    """Bytes a second, when torch sums far more than the device caches."""
    size, passes = (1 << 30, 20) if device.type == "cuda" else (1 << 29, 1)
    data = torch.ones(size // 4, device=device)
    return passes * size / median_seconds(lambda: [data.sum() for _ in range(passes)][-1].item(), 5)
