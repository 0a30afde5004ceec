"""Loads DFlash, EAGLE-3 or an MTP head, and of its target at most the embedding and the head."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from foredraft.errors import SetupError
from foredraft_drafter.hidden_states.block_drafter import BlockDrafter
from foredraft_drafter.hidden_states.level_drafter import LevelDrafter
from foredraft_drafter.hidden_states.proposer import Drafter, HiddenStateProposer
from foredraft_drafter.hidden_states.runner import DraftRunner
from foredraft_drafter.hidden_states.selector import Selector
from foredraft_drafter.hidden_states.tables import load_tables
from foredraft_engine.backends.factory import DEFAULT_KV_BYTES, MAX_RUNNING
from foredraft_engine.backends.interface import Backend
from foredraft_engine.cache_layout import CacheLayout
from foredraft_engine.checkpoint import Checkpoint
from foredraft_engine.config import ModelConfig
from foredraft_engine.drafter_config import DFlashConfig, DrafterConfig, read_drafter_config
from foredraft_engine.hidden_state_spec import final_hidden_states, read_hidden_state_spec
from foredraft_engine.machine import memory_bytes, return_freed_memory
from foredraft_engine.models.dflash import DFlash
from foredraft_engine.models.drafter import DraftFamily
from foredraft_engine.models.eagle3 import Eagle3
from foredraft_engine.models.loader import Loader
from foredraft_engine.models.qwen3_5_mtp import Qwen35Mtp
from foredraft_engine.mtp_config import holds_mtp_head, mtp_config
from foredraft_engine.shard import Shard
from foredraft_kv import blocks_for


def load_hidden_state_proposer(
    folder: Path, target_folder: Path, backend: Backend[Any], cache_tokens: int | None
) -> HiddenStateProposer:
    """If the two folders are one, it loads that model's own MTP head."""
    target = ModelConfig.read(target_folder)
    try:
        if folder.resolve() == target_folder.resolve() and holds_mtp_head(folder, target):
            proposer = _load_mtp_head(folder, target, backend, cache_tokens)
        else:
            proposer = _load_checkpoint(folder, target, target_folder, backend, cache_tokens)
    except torch.OutOfMemoryError as error:
        raise SetupError(
            f"{backend.device} ran out of memory for {folder}: lower --kv-cache-tokens. {error}"
        ) from error
    return_freed_memory()
    return proposer


def _load_mtp_head(
    folder: Path, target: ModelConfig, backend: Backend[Any], cache_tokens: int | None
) -> HiddenStateProposer:
    model = mtp_config(target)
    build = Loader(model, Shard(), Checkpoint(folder, renames=Qwen35Mtp.renames), backend)
    try:
        family = Qwen35Mtp(model.family(build))
    except SetupError as error:
        raise SetupError(f"cannot load the MTP head, whose mtp.* is read as model.*: {error}") from error
    blocks = _count_blocks(model.kv_bytes_per_token, target.context_length, backend.device, cache_tokens)
    runner = DraftRunner(family.forward, model, backend, blocks, store_context=family.store_context)
    return HiddenStateProposer(final_hidden_states(target), LevelDrafter(runner, target.hidden_size))


def _load_checkpoint(
    folder: Path, target: ModelConfig, target_folder: Path, backend: Backend[Any], cache_tokens: int | None
) -> HiddenStateProposer:
    config, spec = read_drafter_config(folder, target), read_hidden_state_spec(folder, target)
    if not config or not spec:
        raise SetupError(f"{folder} holds no DFlash or EAGLE-3 drafter", reason="UNSUPPORTED_ARCHITECTURE")
    checkpoint = Checkpoint(folder, renames=Eagle3.renames)
    # The verifier applies it, but a wrong shape should stop this process too.
    checkpoint.read("fc.weight", spec.width, len(spec.layers) * target.hidden_size, rows=range(1))
    drafter = _load_drafter(config, checkpoint, target, target_folder, backend, cache_tokens)
    return HiddenStateProposer(spec, drafter)


def _load_drafter(
    config: DrafterConfig,
    checkpoint: Checkpoint,
    target: ModelConfig,
    target_folder: Path,
    backend: Backend[Any],
    cache_tokens: int | None,
) -> Drafter:
    tables, vocabulary = load_tables(config, checkpoint, target, target_folder, backend)
    model, method = _model_config(config, target), config.method
    build = Loader(model, Shard(), checkpoint, backend)
    family: DraftFamily = (
        DFlash(build, config, method, tables)
        if isinstance(method, DFlashConfig)
        else Eagle3(build, config, method, tables)
    )
    blocks = _count_blocks(model.kv_bytes_per_token, target.context_length, backend.device, cache_tokens)
    runner = DraftRunner(
        family.forward, model, backend, blocks, vocabulary, store_context=family.store_context
    )
    if not isinstance(method, DFlashConfig):
        return LevelDrafter(runner, config.hidden_size)
    second = method.dflash2
    selector = Selector(checkpoint, second, config.vocab_size, backend.device) if second else None
    return BlockDrafter(runner, method, selector)


def _model_config(config: DrafterConfig, target: ModelConfig) -> ModelConfig:
    """The drafter, as a loader and a back end know a model. Its cache keeps the keys behind a window too."""
    return replace(
        target,
        values=json.dumps({"hidden_size": config.hidden_size, "rms_norm_eps": config.norm_epsilon}),
        hidden_size=config.hidden_size,
        layers=len(config.attention),
        norm_epsilon=config.norm_epsilon,
        attention=config.attention,
        recurrent=(),
        experts=(),
        cache=CacheLayout.of(config.attention, keeps_all=True),
        quantisation=None,
    )


def _count_blocks(token_bytes: int, context_length: int, device: torch.device, tokens: int | None) -> int:
    memory = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else memory_bytes()
    if tokens is None:
        # A drafter loads first, and must leave a shared GPU's memory to the served model.
        budget = min(DEFAULT_KV_BYTES, memory // 4)
        tokens = min(budget // token_bytes, MAX_RUNNING * context_length)
    if tokens * token_bytes > memory:
        raise SetupError(
            f"a drafter's cache of {tokens} tokens needs {tokens * token_bytes / 1e9:.1f} GB, and there are "
            f"{memory / 1e9:.1f} GB of memory: lower --kv-cache-tokens"
        )
    return max(1, blocks_for(tokens))
