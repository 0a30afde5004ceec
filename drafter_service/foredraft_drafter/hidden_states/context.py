"""What a drafter holds for one request. All of it can be rebuilt from the target's hidden states."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from foredraft_engine.proposer import DraftBudget, DraftRequest
from foredraft_engine.sampling import SequenceData
from foredraft_kv import BLOCK_SIZE
from foredraft_kv.pool import BlockPool
from foredraft_kv.table import BlockTable

Integers = NDArray[np.int64]


class Context:
    """The first `covered` of its slots hold keys and values. A draft may overwrite the others."""

    def __init__(self, seq_data: SequenceData, pool: BlockPool) -> None:
        self.seq_data = seq_data
        self.covered = 0
        self.used_at = 0.0
        self.slots: Integers = np.empty(0, np.int64)
        # EAGLE-3 starts a draft from it.
        self.last_hidden_state = torch.empty(0)
        # The sequence's tokens outside the draft vocabulary, oldest first, and how many were scanned.
        self.rare_tokens: dict[int, None] = {}
        self.searched = 0
        self._table = BlockTable(pool, b"")

    def reserve(self, slots: int) -> bool:
        if slots <= len(self.slots):
            return True
        if not self._table.reserve(slots):
            return False
        self.slots = (np.array(self._table.blocks)[:, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)).ravel()
        return True

    def release(self) -> None:
        self._table.shrink(0)


@dataclass(frozen=True, slots=True)
class Chunk:
    """A context's next `count` tokens, from `start`."""

    context: Context
    start: int
    count: int


@dataclass(frozen=True, slots=True)
class DraftBatch:
    """One verifier's requests whose contexts cover all tokens but the last."""

    requests: list[DraftRequest]
    contexts: list[Context]
    draft_budget: DraftBudget
