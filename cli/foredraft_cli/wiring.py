"""Loads models, and puts drafters and verifiers together. Importing it imports torch."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from foredraft import rpc
from foredraft.errors import SetupError
from foredraft.model_files import check_same_tokenizer, locate
from foredraft_cli.flags import BackendName, Weights
from foredraft_cli.machine import count_cores, memory_bytes
from foredraft_drafter.draft_model import DraftModelProposer
from foredraft_drafter.lookup import LookupProposer
from foredraft_engine.backends.cpu.backend import CpuBackend
from foredraft_engine.backends.interface import Backend
from foredraft_engine.backends.reference.backend import ReferenceBackend
from foredraft_engine.checkpoint import Progress
from foredraft_engine.config import ModelConfig
from foredraft_engine.proposer import Proposer
from foredraft_engine.runner import Runner
from foredraft_engine.step_costs import StepCosts
from foredraft_kv import BLOCK_SIZE, blocks_for
from foredraft_verifier.controller import AdaptiveController, Controller, FixedController
from foredraft_verifier.remote_proposer import RemoteProposer
from foredraft_verifier.server import serve_verifier
from foredraft_verifier.speculator import Speculator
from foredraft_verifier.verifier import Verifier

_log = logging.getLogger(__name__)
_DEFAULT_KV_BYTES = 4 << 30
_MAX_RUNNING = 64
_PROGRESS_LINES = 4


@dataclass(frozen=True)
class Compute:
    """How a model is run. None stands for the default."""

    backend: BackendName
    kernels: str | None
    threads: int | None
    kv_cache_tokens: int | None
    weights: Weights = Weights.bfloat16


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
        tokens = min(fitting, _MAX_RUNNING * config.context_length)
    if tokens * config.kv_bytes_per_token > memory:
        raise SetupError(
            f"a KV cache of {tokens} tokens needs {tokens * config.kv_bytes_per_token / 1e9:.1f} GB, and "
            f"there are {memory / 1e9:.1f} GB of memory: lower --kv-cache-tokens"
        )
    return blocks_for(tokens)


def _load(folder: Path, compute: Compute) -> Runner:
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


def load_draft_model(model: str, compute: Compute) -> DraftModelProposer:
    return DraftModelProposer(_load(locate(model, weights=True), compute))


@asynccontextmanager
async def run_verifier(
    model: str,
    name: str,
    endpoint: rpc.Endpoint,
    compute: Compute,
    *,
    step_tokens: int,
    draft_tokens: int | None,
    colocated_draft: str | None,
    draft_weights: Weights,
) -> AsyncIterator[str]:
    """Serves until the context is left. Yields the address."""
    folder = locate(model, weights=True)
    colocated = None
    if colocated_draft:
        check_same_tokenizer(folder, locate(colocated_draft, weights=False))
        colocated = load_draft_model(colocated_draft, replace(compute, weights=draft_weights))
    runner = _load(folder, compute)
    controller: Controller = (
        AdaptiveController(StepCosts.measure(runner))
        if draft_tokens is None
        else FixedController(draft_tokens)
    )
    with closing(RemoteProposer(runner.tokenizer_hash)) as remote:
        drafter: Proposer = colocated or remote
        speculator = Speculator(controller, runner.config.vocab_size, LookupProposer(), drafter)
        verifier = Verifier(runner, speculator, step_tokens, _MAX_RUNNING)
        async with serve_verifier(verifier, name, endpoint) as address:
            yield address
