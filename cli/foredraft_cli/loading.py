"""Loads a model the way that the flags ask. Importing it imports torch."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from foredraft.errors import SetupError
from foredraft_cli.flags import BackendName, Weights, draft_backend
from foredraft_engine.backends.choice import BackendChoice
from foredraft_engine.backends.factory import MAX_RUNNING, count_blocks, create_backend
from foredraft_engine.checkpoint import Progress
from foredraft_engine.config import ModelConfig
from foredraft_engine.machine import count_cores
from foredraft_engine.runner import Model, Runner
from foredraft_kv import BLOCK_SIZE
from foredraft_verifier.ranks.model import start_ranks
from foredraft_verifier.ranks.plan import Plan

__all__ = ["MAX_RUNNING", "Compute", "load_runner", "load_target"]

_log = logging.getLogger(__name__)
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


def _choose_backend(compute: Compute) -> BackendChoice:
    missing = {
        "--backend cuda": compute.backend == BackendName.cuda,
        "--device cuda": compute.device.startswith("cuda"),
        "--no-exact": not compute.exact,
    }
    if flag := next((flag for flag, given in missing.items() if given), None):
        raise SetupError(f"{flag} is not implemented")
    name = compute.backend or BackendName.cpu
    return BackendChoice(
        name, compute.threads or count_cores(), compute.kernels, compute.weights == Weights.int8
    )


def _log_cache(model: Model) -> None:
    tokens, gigabytes = model.blocks * BLOCK_SIZE, model.blocks * model.storage.block_bytes / 1e9
    _log.info("the KV cache holds %d tokens (%.2f GB)", tokens, gigabytes)


def _load_here(folder: Path, compute: Compute) -> Runner:
    choice = _choose_backend(compute)
    backend = create_backend(choice)
    blocks = count_blocks(ModelConfig.read(folder), choice, compute.kv_cache_tokens)
    runner = Runner(folder, backend, blocks, _progress_logger())
    _log.info("loaded on %s, %d threads", backend.identity, choice.threads)
    _log_cache(runner)
    return runner


def load_runner(folder: Path, compute: Compute) -> Runner:
    """Loads a draft model, whole and into this process, whatever the served model's ranks."""
    backend = draft_backend(compute.backend, compute.draft_device)
    device = compute.draft_device or compute.device
    return _load_here(folder, replace(compute, backend=backend, device=device, tp=1, ray=None))


@contextmanager
def load_target(folder: Path, compute: Compute) -> Iterator[Model]:
    """Loads the served model, for as long as the context lasts."""
    if compute.tp == 1:
        if compute.ray:
            raise SetupError("--ray needs --tp above 1: a single rank runs in the verifier's own process")
        yield _load_here(folder, compute)
        return
    choice = _choose_backend(compute)
    plan = Plan(
        str(folder.resolve()), compute.tp, choice, compute.threads, compute.kv_cache_tokens, compute.ray
    )
    with start_ranks(plan, _progress_logger()) as model:
        for index, rank in enumerate(model.ranks):
            where = f"rank {index} is process {rank.pid} on {rank.host}"
            _log.info("%s: loaded on %s, %d threads", where, rank.backend, rank.threads)
        _log_cache(model)
        yield model
