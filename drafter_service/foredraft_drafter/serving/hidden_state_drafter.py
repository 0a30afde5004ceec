"""A drafter that reads hidden states, as a member of a cluster."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import torch

from foredraft_common.model_files import tokenizer_hash
from foredraft_drafter.hidden_states.proposer import HiddenStateProposer
from foredraft_engine.config import ModelConfig
from foredraft_engine.hidden_state_wire import read_hidden_state_format
from foredraft_engine.runner import read_end_tokens
from foredraft_kv import BLOCK_SIZE
from foredraft_kv.costs import PrefillCost
from foredraft_kv.pool import BlockPool


class TargetIdentity:
    """Implements `Engine` and `Identity`, with the target's tokenizer and limits.

    It caches no blocks, so it has none to share. Its KV is rebuilt from the verifier's hidden states.
    """

    def __init__(self, target_folder: Path, pool: BlockPool, fingerprint: str, device: torch.device) -> None:
        self.pool = pool
        self.prefill_cost = PrefillCost()
        self.config = ModelConfig.read(target_folder)
        self.context_length = min(self.config.context_length, self.pool.size * BLOCK_SIZE)
        self.tokenizer_hash = tokenizer_hash(target_folder)
        self.eos_token_ids = read_end_tokens(target_folder, self.config)
        self.fingerprint = fingerprint
        self.storage = _NoBlocks(device)

    @property
    def runner(self) -> Self:
        return self

    def problem(self) -> str:
        return ""


class HiddenStateDrafter(TargetIdentity):
    def __init__(self, proposer: HiddenStateProposer, target_folder: Path) -> None:
        self.proposer = proposer
        self.state_format = read_hidden_state_format(proposer.spec, target_folder)
        super().__init__(target_folder, proposer.pool, self.state_format.fusion[:32], proposer.device)


class _NoBlocks:
    block_bytes = 1

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def read_blocks(self, blocks: Sequence[int]) -> torch.Tensor:
        raise IndexError("no such KV block")

    def write_blocks(self, blocks: Sequence[int], data: torch.Tensor) -> None:
        raise IndexError("no such KV block")
