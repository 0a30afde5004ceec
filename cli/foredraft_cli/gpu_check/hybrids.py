"""Runs models with recurrent layers through real CUDA graphs."""

from functools import partial

import torch

from foredraft_cli.doctor.hybrids import SMALL_HYBRID, check_hybrid
from foredraft_cli.doctor.random_model import QWEN3_8_27B, RandomModel, median_seconds, memory_speed
from foredraft_cli.gpu_check.part import Checks, Finding
from foredraft_engine.backends.cuda.backend import CudaBackend
from foredraft_engine.config import ModelConfig

# Without the head, whose size would hide that of so few layers.
_FEW_LAYERS = {**QWEN3_8_27B, "num_hidden_layers": 8, "vocab_size": 4096}
_CONTEXT, _REPEATS = 1024, 15


def _measure(device: torch.device) -> Finding:
    model = RandomModel(ModelConfig.parse(_FEW_LAYERS), CudaBackend(device), _CONTEXT, device)
    seconds = {rows: median_seconds(partial(model.step, rows), _REPEATS) for rows in (1, 8, 64)}
    prompt = model.blocks.segment(range(_CONTEXT), 0, 1)
    prefill = median_seconds(lambda: model.executable.run([prompt]).cpu(), _REPEATS)
    share = model.step_bytes / seconds[1] / memory_speed(device)
    return Finding(
        f"one row reads at {share:.0%} of the memory's speed, a tree of 8 with its commit costs "
        f"{seconds[8] / seconds[1]:.2f}x, and a prefill of {_CONTEXT} costs {prefill / seconds[1]:.1f}x",
        {"seconds_by_rows": seconds, "share_of_memory_speed": share, "prefill_seconds": prefill},
    )


def checks(device: torch.device) -> Checks:
    found: Checks = {"qwen3.5": lambda: Finding(check_hybrid(SMALL_HYBRID, device))}
    if device.type == "cuda":
        found["qwen3.8-27b"] = partial(_measure, device)
    return found
