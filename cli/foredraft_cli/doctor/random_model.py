"""A model with random weights, so that checks and benchmarks need no download."""

import itertools
import math
import statistics
import time
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from foredraft.errors import SetupError
from foredraft_common.sampling_params import SamplingParams
from foredraft_engine.backends.interface import Backend, Ranks
from foredraft_engine.checkpoint import FLOATS
from foredraft_engine.config import ModelConfig
from foredraft_engine.lora import Lora
from foredraft_engine.lora_limits import LoraLimits
from foredraft_engine.models.loader import Loader
from foredraft_engine.sampling import SamplingMetadata, SequenceData
from foredraft_engine.step import LinearBlocks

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
QWEN3_30B_A3B: Mapping[str, Any] = {
    **QWEN3_8B,
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
GPT_OSS_120B: Mapping[str, Any] = {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "quantization_config": {"quant_method": "mxfp4"},
}
GEMMA4_26B_A4B: Mapping[str, Any] = {
    "model_type": "gemma4_text",
    "vocab_size": 262144,
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_hidden_layers": 30,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
QWEN3_5_08B: Mapping[str, Any] = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
QWEN3_8_27B: Mapping[str, Any] = {
    **QWEN3_5_08B,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 48,
    "tie_word_embeddings": False,
}
# MXFP4's byte for a scale of 1/128, which about keeps the size of the rows.
_MXFP4_SCALE = 120
_MOST_ROWS = 256


class RandomTensors:
    """Stands in for a checkpoint. A name gives the same values each time."""

    digest = "random"

    def __init__(
        self, device: torch.device, for_device: torch.device | None = None, *, mxfp4: bool = False
    ) -> None:
        """Each kind of device draws its own values, so a back end elsewhere gets them moved."""
        self._device = device
        self._for_device = for_device or device
        self._mxfp4 = mxfp4

    def __contains__(self, name: str) -> bool:
        """It is asked only about tensors that a model may lack."""
        return self._mxfp4 and name.endswith("_blocks")

    def describe(self, name: str) -> tuple[str, tuple[int, ...]]:
        raise SetupError("a model with a quantization_config can be read only from its checkpoint")

    def read(
        self,
        name: str,
        *shape: int,
        rows: range | None = None,
        columns: range | None = None,
        dtypes: tuple[str, ...] = FLOATS,
        index: int | None = None,
    ) -> torch.Tensor:
        shape = shape if index is None else shape[1:]
        spans = itertools.zip_longest(shape, (rows, columns)[: len(shape)])
        part = [
            size if span is None else len(range(span.start, min(span.stop, size), span.step))
            for size, span in spans
        ]
        if len(part) == 1:
            return torch.linspace(0.5, 1.5, part[0])
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode(), index or 0))
        if dtypes == ("U8",):
            stored = torch.empty(part, dtype=torch.uint8, device=self._device)
            stored = (
                stored.random_(generator=generator)
                if name.endswith("_blocks")
                else stored.fill_(_MXFP4_SCALE)
            )
            return stored.to(self._for_device)
        if dtypes != FLOATS:
            self.describe(name)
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
        self.blocks = LinearBlocks(config.cache, context + _MOST_ROWS)
        self._backend = backend
        shard = config.shard(ranks.rank, ranks.size) if ranks else config.shard()
        loader = Loader(config, shard, RandomTensors(made_on, mxfp4=config.quantisation is not None), backend)
        decoder = loader.load()
        slots = Lora(lora, loader.lora_targets()) if lora else None
        self.executable = backend.compile(
            decoder.forward, config.narrowed(shard), self.blocks.count, ranks, slots
        )
        prompt = self._tokens(context)
        self._seq_data = SequenceData(prompt, context, SamplingParams(temperature=0), b"")
        self.executable.run([self.blocks.segment(prompt, 0, 0)])

    @property
    def step_bytes(self) -> int:
        """What one row must read: KV, state, and all matrices but the embedding and idle experts."""
        config = self.config
        embedding = 0 if config.tied_embeddings else 2 * config.vocab_size * config.hidden_size
        idle = config.expert_bytes() * max((1 - one.top_k / one.count for one in config.experts), default=0)
        keys = sum(
            min(self.context, group.window or self.context) * len(group.layers) * group.layer_bytes()
            for group in config.cache.groups
        )
        state = torch.float32.itemsize * sum(one.state_lines * one.value_dim for one in config.recurrent)
        return config.weight_bytes() - embedding - int(idle) + keys + state

    def step(self, rows: int) -> None:
        """Verifies a chain as a verifier would, from planning to the sampled tokens' arrival on the host.

        With recurrent layers, several rows are a tree whose even nodes form a line, which is
        committed. A GPU only queues that, so the next step waits for it.
        """
        tokens, is_tree = self._tokens(rows), bool(self.config.recurrent) and rows > 1
        parents = [-1, *(node // 2 * 2 for node in range(rows - 1))] if is_tree else []
        logits = self.executable.run([self.blocks.segment(tokens, self.context, rows, parents)])
        self._backend.sample(
            logits, [SamplingMetadata(row, self._seq_data, tokens[:row]) for row in range(rows)]
        )
        if is_tree:
            accepted = range(0, rows, 2)
            self.executable.commit_states([len(accepted), *accepted])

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
