"""Runs mixtures of experts through real CUDA graphs, with every expert resident and with an expert cache."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from foredraft_cli.doctor.mixtures import SMALL_MIXTURES, check_mixture
from foredraft_cli.doctor.random_model import (
    GEMMA4_26B_A4B,
    GPT_OSS_120B,
    QWEN3_30B_A3B,
    RandomModel,
    median_seconds,
    memory_speed,
)
from foredraft_cli.gpu_check.part import Checks, Finding
from foredraft_engine.backends.cuda.backend import CudaBackend
from foredraft_engine.config import ModelConfig

_REAL_MIXTURES = {
    "qwen3-30b-a3b": QWEN3_30B_A3B,
    "gpt-oss-120b": GPT_OSS_120B,
    "gemma4-26b-a4b": GEMMA4_26B_A4B,
}
# Without the head, whose size would hide that of so few layers.
_FEW_LAYERS = {"num_hidden_layers": 4, "vocab_size": 4096}
_CONTEXT, _REPEATS = 1024, 15


def _compare(shape: Mapping[str, Any], device: torch.device) -> Finding:
    return Finding(check_mixture(shape, device))


def _measure(shape: Mapping[str, Any], device: torch.device) -> Finding:
    config = ModelConfig.parse({**shape, **_FEW_LAYERS})
    model = RandomModel(config, CudaBackend(device), _CONTEXT, device)
    seconds = {rows: median_seconds(partial(model.step, rows), _REPEATS) for rows in (1, 16, 256)}
    share = model.step_bytes / seconds[1] / memory_speed(device)
    del model
    # So many rows touch most of each layer, and the least cache holds one layer. So they nearly all miss.
    cached = RandomModel(config, CudaBackend(device, expert_cache=0), _CONTEXT, device)
    cached.step(256)
    before = cached.executable.expert_counts().bytes_moved
    loading = median_seconds(partial(cached.step, 256), 3)
    speed = (cached.executable.expert_counts().bytes_moved - before) / 4 / loading
    return Finding(
        f"one row reads its weights at {share:.0%} of the memory's speed, 16 cost "
        f"{seconds[16] / seconds[1]:.2f}x, and the expert cache loads {speed / 1e9:.1f} GB/s",
        {"seconds_by_rows": seconds, "share_of_memory_speed": share, "loaded_bytes_per_second": speed},
    )


def checks(device: torch.device) -> Checks:
    found: Checks = {name: partial(_compare, shape, device) for name, shape in SMALL_MIXTURES.items()}
    if device.type == "cuda":
        found |= {name: partial(_measure, shape, device) for name, shape in _REAL_MIXTURES.items()}
    return found
