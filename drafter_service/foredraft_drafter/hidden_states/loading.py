"""Loads a DFlash or EAGLE-3 checkpoint, and of its target at most the embedding and the head."""

import hashlib
from pathlib import Path
from typing import Any

import torch

from foredraft.errors import SetupError
from foredraft_drafter.hidden_states.attention import PagedCache
from foredraft_drafter.hidden_states.block_drafter import BlockDrafter
from foredraft_drafter.hidden_states.dflash import DFlash
from foredraft_drafter.hidden_states.eagle import Eagle
from foredraft_drafter.hidden_states.guessing import DraftSampler
from foredraft_drafter.hidden_states.layers import Weights
from foredraft_drafter.hidden_states.level_drafter import LevelDrafter
from foredraft_drafter.hidden_states.proposer import HiddenStateProposer
from foredraft_drafter.hidden_states.selector import Selector
from foredraft_drafter.hidden_states.vocabulary import Vocabulary
from foredraft_engine.backends.factory import DEFAULT_KV_BYTES, MAX_RUNNING
from foredraft_engine.backends.interface import Backend
from foredraft_engine.checkpoint import Checkpoint
from foredraft_engine.config import ModelConfig
from foredraft_engine.drafter_config import DFlashConfig, DrafterConfig, read_drafter_config
from foredraft_engine.hidden_state_spec import read_hidden_state_spec
from foredraft_engine.machine import memory_bytes, return_freed_memory
from foredraft_kv import blocks_for

_TARGET_EMBEDDING = "model.embed_tokens.weight"


def embedding_sha256(embedding: torch.Tensor) -> str:
    return hashlib.sha256(
        embedding.to(torch.bfloat16).contiguous().view(torch.uint8).numpy().data
    ).hexdigest()


def load_hidden_state_proposer(
    folder: Path, target_folder: Path, backend: Backend[Any], cache_tokens: int | None
) -> HiddenStateProposer:
    target = ModelConfig.read(target_folder)
    config, spec = read_drafter_config(folder, target), read_hidden_state_spec(folder, target)
    if not config or not spec:
        raise SetupError(f"{folder} holds no DFlash or EAGLE-3 drafter", reason="UNSUPPORTED_ARCHITECTURE")
    weights = Weights(config, Checkpoint(folder), backend)
    # The verifier applies it, but a wrong shape should stop this process too.
    weights.checkpoint.read("fc.weight", spec.width, len(spec.layers) * target.hidden_size, rows=range(1))
    try:
        vocabulary = _load_vocabulary(weights, folder, target_folder, target)
        blocks = _count_blocks(config, target, backend.device, cache_tokens)
        drafter = _load_drafter(weights, vocabulary, PagedCache(config, blocks, backend.device))
    except torch.OutOfMemoryError as error:
        raise SetupError(
            f"{backend.device} ran out of memory for {folder}: lower --kv-cache-tokens. {error}"
        ) from error
    return_freed_memory()
    return HiddenStateProposer(spec, drafter, blocks, backend.device)


def _load_drafter(weights: Weights, vocabulary: Vocabulary, cache: PagedCache) -> BlockDrafter | LevelDrafter:
    method, draft_sampler = weights.config.method, DraftSampler(weights.backend, weights.config.vocab_size)
    draft_sampler.warm_up()
    if not isinstance(method, DFlashConfig):
        return LevelDrafter(Eagle(weights, method, vocabulary, cache), draft_sampler)
    selector = Selector(weights, method.dflash2, vocabulary, draft_sampler) if method.dflash2 else None
    return BlockDrafter(DFlash(weights, method, vocabulary, cache), draft_sampler, selector)


def _load_vocabulary(weights: Weights, folder: Path, target_folder: Path, target: ModelConfig) -> Vocabulary:
    config, own = weights.config, weights.checkpoint
    from_target: dict[str, torch.Tensor] = {}

    def of_target(name: str) -> torch.Tensor:
        if name not in from_target:
            from_target[name] = Checkpoint(target_folder).read(name, target.vocab_size, target.hidden_size)
        return from_target[name]

    def table(name: str, rows: int, target_name: str) -> torch.Tensor:
        if name in own or (rows, config.hidden_size) != (target.vocab_size, target.hidden_size):
            return own.read(name, rows, config.hidden_size)
        return of_target(target_name)

    if config.record and config.record.embedding_sha256 != embedding_sha256(of_target(_TARGET_EMBEDDING)):
        raise SetupError(
            f"the drafter in {folder} was made for another target: it was trained for "
            f"{config.record.target}, and its target_embedding_sha256 is not that of {target_folder}",
            reason="DRAFTER_MISMATCH",
        )
    embedding = table("embed_tokens.weight", config.vocab_size, _TARGET_EMBEDDING)
    target_head = _TARGET_EMBEDDING if target.tied_embeddings else "lm_head.weight"
    head = table("lm_head.weight", config.draft_vocab_size, target_head)
    return Vocabulary(weights, embedding, head, _head_tokens(own, config, folder))


def _head_tokens(checkpoint: Checkpoint, config: DrafterConfig, folder: Path) -> torch.Tensor | None:
    if config.draft_vocab_size == config.vocab_size:
        return None
    offsets = checkpoint.read("d2t", config.draft_vocab_size, dtypes=("I64", "I32"))
    tokens = torch.arange(config.draft_vocab_size) + offsets
    if tokens.min() < 0 or tokens.max() >= config.vocab_size or len(set(tokens.tolist())) < len(tokens):
        raise SetupError(f"d2t in {folder} must hold offsets to distinct ids below {config.vocab_size}")
    return tokens


def _count_blocks(
    config: DrafterConfig, target: ModelConfig, device: torch.device, tokens: int | None
) -> int:
    token_bytes = (
        len(config.attention_masks)
        * 2
        * config.kv_heads
        * config.head_dim
        * PagedCache.dtype(device).itemsize
    )
    memory = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else memory_bytes()
    if tokens is None:
        # A drafter loads first, and must leave a shared GPU's memory to the served model.
        budget = min(DEFAULT_KV_BYTES, memory // 4)
        tokens = min(budget // token_bytes, MAX_RUNNING * target.context_length)
    if tokens * token_bytes > memory:
        raise SetupError(
            f"a drafter's cache of {tokens} tokens needs {tokens * token_bytes / 1e9:.1f} GB, and there are "
            f"{memory / 1e9:.1f} GB of memory: lower --kv-cache-tokens"
        )
    return max(1, blocks_for(tokens))
