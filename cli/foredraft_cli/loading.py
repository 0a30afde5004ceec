"""Loads a model the way that the flags ask. Importing it imports torch."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from foredraft.errors import SetupError
from foredraft_cli.flags import BackendName, Weights
from foredraft_cli.machine import count_cores, memory_bytes
from foredraft_engine.backends.cpu.backend import CpuBackend
from foredraft_engine.backends.interface import Backend
from foredraft_engine.backends.reference.backend import ReferenceBackend
from foredraft_engine.checkpoint import Progress
from foredraft_engine.config import ModelConfig
from foredraft_engine.runner import Model, Runner
from foredraft_kv import BLOCK_SIZE, blocks_for

_log = logging.getLogger(__name__)
_DEFAULT_KV_BYTES = 4 << 30
MAX_RUNNING = 64
_PROGRESS_LINES = 4


@dataclass(frozen=True)
class Compute:
    """How a model is run. None stands for the default."""

    backend: BackendName | None
    kernels: str | None
    threads: int | None
    kv_cache_tokens: int | None
    weights: Weights = Weights.bfloat16
    device: str = "auto"
    # Where a draft model runs that shares the process with the served model.
    draft_device: str | None = None
    exact: bool = True
    tp: int = 1
    ray: str | None = None


def _progress_logger() -> Progress:
    shown = 0

    def report(done: int, total: int) -> None:
        nonlocal shown
        if shown < (reached := done * _PROGRESS_LINES // total) < _PROGRESS_LINES:
            shown = reached
            _log.info("loading weights: %d%% of %.3g GB", 100 * done // total, total / 1e9)

    return report


def _count_blocks(folder: Path, tokens: int | None) -> int:
    config, memory = ModelConfig.read(folder), memory_bytes()
    if tokens is None:
        fitting = min(_DEFAULT_KV_BYTES, memory // 4) // config.kv_bytes_per_token
        tokens = min(fitting, MAX_RUNNING * config.context_length)
    if tokens * config.kv_bytes_per_token > memory:
        raise SetupError(
            f"a KV cache of {tokens} tokens needs {tokens * config.kv_bytes_per_token / 1e9:.1f} GB, and "
            f"there are {memory / 1e9:.1f} GB of memory: lower --kv-cache-tokens"
        )
    return blocks_for(tokens)


def load_runner(folder: Path, compute: Compute) -> Runner:
    missing = {
        "--tp above 1": compute.tp > 1,
        "--ray": compute.ray,
        "--backend cuda": compute.backend == BackendName.cuda,
        "--device cuda": compute.device.startswith("cuda"),
        "--draft-device cuda": (compute.draft_device or "").startswith("cuda"),
        "--no-exact": not compute.exact,
    }
    if flag := next((flag for flag, given in missing.items() if given), None):
        raise SetupError(f"{flag} is not implemented")
    threads = compute.threads or count_cores()
    backend: Backend[Any]
    if compute.backend == BackendName.reference:
        torch.set_num_threads(threads)
        backend = ReferenceBackend()
    else:
        # Idle torch threads would spin against the kernels' own.
        torch.set_num_threads(1)
        backend = CpuBackend(compute.kernels, threads, int8=compute.weights == Weights.int8)
    runner = Runner(folder, backend, _count_blocks(folder, compute.kv_cache_tokens), _progress_logger())
    tokens = runner.blocks * BLOCK_SIZE
    _log.info(
        "loaded on %s, %d threads; the KV cache holds %d tokens (%.2f GB)",
        backend.identity,
        threads,
        tokens,
        tokens * runner.config.kv_bytes_per_token / 1e9,
    )
    return runner


@contextmanager
def load_target(folder: Path, compute: Compute) -> Iterator[Model]:
    """Loads the served model, for as long as the context lasts."""
    yield load_runner(folder, compute)
