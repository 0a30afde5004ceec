"""Loads a model the way that the flags ask. Importing it imports torch."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch

from foredraft.errors import SetupError
from foredraft_cli.flag_groups import EngineFlags
from foredraft_cli.flags import STEP_TOKENS, BackendName, Weights, draft_backend
from foredraft_drafter.hidden_states.loading import load_hidden_state_proposer
from foredraft_drafter.hidden_states.proposer import HiddenStateProposer
from foredraft_engine.backends.choice import GPU_MAX_OUTPUTS, GPU_MAX_RUNNING, GPU_STEP_TOKENS, BackendChoice
from foredraft_engine.backends.driver import has_gpu
from foredraft_engine.backends.expert_share import with_expert_share
from foredraft_engine.backends.factory import (
    DEFAULT_KV_BYTES,
    MAX_RUNNING,
    check_backend,
    count_blocks,
    create_backend,
)
from foredraft_engine.checkpoint import Progress
from foredraft_engine.config import ModelConfig
from foredraft_engine.hidden_state_spec import HiddenStateSpec
from foredraft_engine.kv_budget import KvBudget
from foredraft_engine.lora_limits import LoraLimits
from foredraft_engine.machine import count_cores
from foredraft_engine.runner import Model, Runner
from foredraft_kv import BLOCK_SIZE
from foredraft_verifier.ranks.model import start_ranks
from foredraft_verifier.ranks.plan import Plan

__all__ = [
    "Compute",
    "choose_backend",
    "choose_batch",
    "for_drafter",
    "load_hidden_state_drafter",
    "load_runner",
    "load_target",
    "plan_ranks",
]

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
    insecure: bool = False
    link_host: str = "127.0.0.1"
    # These are for the served model alone.
    kv_dtype: Weights = Weights.bfloat16
    expert_cache: float | None = None
    budget: KvBudget | None = None
    hidden_states: HiddenStateSpec | None = None
    lora: LoraLimits | None = None

    @classmethod
    def from_flags(cls, engine: EngineFlags) -> Self:
        """For a draft model. The served model has further flags."""
        return cls(
            engine.backend,
            engine.kernels,
            engine.threads,
            engine.kv_cache_tokens,
            engine.draft_weights,
            engine.device,
            exact=not engine.no_exact,
        )


def _progress_logger() -> Progress:
    shown = 0

    def report(done: int, total: int) -> None:
        nonlocal shown
        if shown < (reached := done * _PROGRESS_LINES // total) < _PROGRESS_LINES:
            shown = reached
            _log.info("loading weights: %d%% of %.3g GB", 100 * done // total, total / 1e9)

    return report


def choose_backend(compute: Compute) -> BackendChoice:
    """The back end and the device follow each other. If neither is given, a GPU is taken if there is one."""
    backend, device = compute.backend, compute.device
    if device == "auto":
        device = "cuda" if backend == BackendName.cuda or (not backend and has_gpu()) else "cpu"
    if device != "cpu" and backend not in (None, BackendName.cuda):
        raise SetupError(f"--backend {backend} runs on the CPU, not on --device {device}")
    name = backend or (BackendName.cpu if device == "cpu" else BackendName.cuda)
    int8, kv_int8 = compute.weights == Weights.int8, compute.kv_dtype == Weights.int8
    return BackendChoice(
        *(name.value, device, compute.threads or count_cores(), compute.kernels),
        *(int8, compute.exact, kv_int8, compute.expert_cache),
    )


def choose_batch(on_gpu: bool, step_tokens: int | None, max_num_seqs: int | None = None) -> tuple[int, int]:
    """Returns the most tokens in a verifier's step, and the most sequences that it runs at once."""
    default, max_running = (GPU_STEP_TOKENS, GPU_MAX_RUNNING) if on_gpu else (STEP_TOKENS, MAX_RUNNING)
    if max_num_seqs:
        # Each sequence needs a row of logits, and a GPU's memory is planned for a fixed number of those.
        if on_gpu and max_num_seqs > GPU_MAX_OUTPUTS:
            raise SetupError(f"--max-num-seqs can be at most {GPU_MAX_OUTPUTS} on a GPU")
        default, max_running = max(default, 2 * max_num_seqs), max_num_seqs
    tokens = step_tokens or default
    if tokens <= max_running:
        _log.warning(
            "--step-tokens %d lets %d sequences run at once, with no row to spare for prompts or drafts; the "
            "batch holds %d, and its default is %d",
            *(tokens, tokens, max_running, default),
        )
    return tokens, min(max_running, tokens)


def plan_ranks(folder: Path, compute: Compute) -> Plan:
    # What this machine has says nothing about an existing cluster.
    by_cluster = compute.ray and compute.device == "auto" and not compute.backend
    choice = choose_backend(replace(compute, device="cpu") if by_cluster else compute)
    if ":" in choice.device:
        raise SetupError(
            f"--device {choice.device} names one GPU, and --tp {compute.tp} needs one for each rank: pass "
            "--device cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES"
        )
    if by_cluster:
        choice = replace(choice, device="auto")
    elif not compute.ray and choice.on_gpu and (gpus := torch.cuda.device_count()) < compute.tp:
        raise SetupError(
            f"--tp {compute.tp} needs a GPU for each rank, and torch {torch.__version__} sees {gpus}: lower "
            "--tp, or pass --ray or --device cpu"
        )
    plan = Plan(
        str(folder.resolve()),
        compute.tp,
        choice,
        compute.threads,
        compute.kv_cache_tokens,
        compute.ray,
        compute.insecure,
        compute.hidden_states,
        compute.budget,
        compute.link_host,
        compute.lora,
    )
    if compute.ray:
        plan.check_nodes([compute.ray.rpartition(":")[0]])
    return plan


def _log_cache(model: Model) -> None:
    layout, gigabytes = model.config.cache, model.blocks * model.storage.block_bytes / 1e9
    tokens = (model.blocks - layout.state_parts) // layout.parts * BLOCK_SIZE
    _log.info("the KV cache holds %d tokens (%.2f GB)", tokens, gigabytes)
    if layout.state_parts:
        each = layout.state_parts // layout.parts * BLOCK_SIZE
        _log.info("each further request, and each saved state, takes the room of %d tokens more", each)


def _log_expert_share(compute: Compute, share: float | None) -> None:
    if compute.expert_cache is None and share != 1:
        _log.warning(
            "the weights do not fit in memory, so this runs as with --expert-cache %g: the other experts are "
            "loaded when they are needed, which is slower and gives the same text",
            share,
        )


def _load_here(folder: Path, compute: Compute, *, draft: bool = False) -> Runner:
    choice, config = choose_backend(compute), ModelConfig.read(folder)
    check_backend(choice)
    choice = with_expert_share(
        config, choice, compute.kv_cache_tokens, hidden_states=compute.hidden_states, lora=compute.lora
    )
    _log_expert_share(compute, choice.expert_cache)
    backend = create_backend(choice)
    blocks = count_blocks(
        config, choice, compute.kv_cache_tokens, hidden_states=compute.hidden_states, lora=compute.lora
    )
    if draft and choice.on_gpu and not compute.kv_cache_tokens:
        # A draft model loads first, and must leave a shared GPU's memory to the served model.
        blocks = min(blocks, DEFAULT_KV_BYTES // (BLOCK_SIZE * config.cache.slot_bytes()))
    runner = Runner(
        folder,
        backend,
        blocks,
        _progress_logger(),
        hidden_states=compute.hidden_states,
        budget=compute.budget,
        lora=compute.lora,
    )
    _log.info("loaded on %s, %d threads", backend.identity, choice.threads)
    _log_cache(runner)
    return runner


def for_drafter(compute: Compute) -> Compute:
    """Leaves out what concerns only the served model."""
    backend = draft_backend(compute.backend, compute.draft_device)
    device = compute.draft_device or compute.device
    own = replace(
        compute,
        backend=backend,
        device=device,
        kv_dtype=Weights.bfloat16,
        expert_cache=None,
        budget=None,
        hidden_states=None,
        lora=None,
    )
    return replace(own, weights=Weights.bfloat16) if backend == BackendName.reference else own


def load_runner(folder: Path, compute: Compute) -> Runner:
    """Loads a draft model, whole and into this process, whatever the served model's ranks."""
    return _load_here(folder, for_drafter(compute), draft=True)


def load_hidden_state_drafter(folder: Path, target_folder: Path, compute: Compute) -> HiddenStateProposer:
    """Loads DFlash, EAGLE-3 or an MTP head, as `load_runner` does an ordinary one."""
    choice = choose_backend(for_drafter(compute))
    backend = create_backend(choice)
    proposer = load_hidden_state_proposer(folder, target_folder, backend, compute.kv_cache_tokens)
    _log.info("loaded the drafter on %s, %d threads", backend.identity, choice.threads)
    _log.info("its cache holds %d tokens", proposer.pool.size * BLOCK_SIZE)
    return proposer


@contextmanager
def load_target(folder: Path, compute: Compute) -> Iterator[Model]:
    """Loads the served model, for as long as the context lasts."""
    if compute.tp == 1:
        if compute.ray:
            raise SetupError("--ray needs --tp above 1: a single rank runs in the verifier's own process")
        yield _load_here(folder, compute)
        return
    with start_ranks(plan_ranks(folder, compute), _progress_logger()) as model:
        for index, rank in enumerate(model.ranks):
            where = f"rank {index} is process {rank.pid} on {rank.host}"
            _log.info("%s: loaded on %s, %d threads", where, rank.backend, rank.threads)
        _log_expert_share(compute, min(rank.expert_cache for rank in model.ranks))
        _log_cache(model)
        yield model
