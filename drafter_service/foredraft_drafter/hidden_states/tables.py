"""Loads a drafter's embedding and head, from its own checkpoint or from its target's."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

import torch

from foredraft.errors import SetupError
from foredraft_drafter.hidden_states.vocabulary import DraftVocabulary
from foredraft_engine.backends.interface import Backend
from foredraft_engine.checkpoint import Checkpoint
from foredraft_engine.config import ModelConfig
from foredraft_engine.drafter_config import DFlashConfig, DrafterConfig
from foredraft_engine.models.drafter import Tables
from foredraft_engine.models.loader import open_checkpoint
from foredraft_engine.tying import EMBEDDING_WEIGHT, HEAD_WEIGHT


def embedding_sha256(embedding: torch.Tensor) -> str:
    return hashlib.sha256(
        embedding.to(torch.bfloat16).contiguous().view(torch.uint8).numpy().data
    ).hexdigest()


def load_tables(
    config: DrafterConfig, own: Checkpoint, target: ModelConfig, target_folder: Path, backend: Backend[Any]
) -> tuple[Tables, DraftVocabulary | None]:
    """There is a vocabulary if the head has only some tokens."""

    @cache
    def of_target(name: str) -> torch.Tensor:
        return open_checkpoint(target_folder, target).read(name, target.vocab_size, target.hidden_size)

    def table(name: str, rows: int, target_name: str) -> torch.Tensor:
        if name in own or (rows, config.hidden_size) != (target.vocab_size, target.hidden_size):
            return own.read(name, rows, config.hidden_size)
        return of_target(target_name)

    if config.record and config.record.embedding_sha256 != embedding_sha256(of_target(EMBEDDING_WEIGHT)):
        raise SetupError(
            f"the drafter in {own.folder} was made for another target: it was trained for "
            f"{config.record.target}, and its target_embedding_sha256 is not that of {target_folder}",
            reason="DRAFTER_MISMATCH",
        )
    embedding = table("embed_tokens.weight", config.vocab_size, EMBEDDING_WEIGHT)
    head = table(
        HEAD_WEIGHT, config.draft_vocab_size, EMBEDDING_WEIGHT if target.tied_embeddings else HEAD_WEIGHT
    )
    shortlist, vocabulary = config.record.shortlist if config.record else (), None
    if config.draft_vocab_size < config.vocab_size:
        vocabulary = DraftVocabulary(_head_tokens(own, config), config.vocab_size, backend.device)
    elif 0 < len(shortlist) < config.vocab_size:
        cap = config.method.logit_cap if isinstance(config.method, DFlashConfig) else None
        vocabulary = DraftVocabulary(torch.tensor(shortlist), config.vocab_size, backend.device, head, cap)
        head = head[list(shortlist)]
    packed = backend.matrix(embedding)
    return Tables(packed, packed if head is embedding else backend.matrix(head)), vocabulary


def _head_tokens(checkpoint: Checkpoint, config: DrafterConfig) -> torch.Tensor:
    offsets = checkpoint.read("d2t", config.draft_vocab_size, dtypes=("I64", "I32"))
    tokens = torch.arange(config.draft_vocab_size) + offsets
    if tokens.min() < 0 or tokens.max() >= config.vocab_size or len(set(tokens.tolist())) < len(tokens):
        raise SetupError(
            f"d2t in {checkpoint.folder} must hold offsets to distinct ids below {config.vocab_size}"
        )
    return tokens
