"""What a drafter holds for one request. All of it can be rebuilt from the target's hidden states."""

from dataclasses import dataclass

from foredraft_drafter.draft_model.proposer import Batch
from foredraft_engine import _batch
from foredraft_engine.block_tables import native_tables
from foredraft_engine.sampling import SequenceData
from foredraft_kv import BLOCK_SIZE
from foredraft_kv.pool import BlockPool
from foredraft_kv.table import BlockTable


class Context(_batch.ContextState):
    """The tree and the counts are native. This adds what needs the block pool."""

    def __init__(self, seq_data: SequenceData, pool: BlockPool) -> None:
        table = BlockTable(pool, b"")
        super().__init__(seq_data.native, native_tables(table))
        self.table = table
        self.used_at = 0.0

    def reserve(self, slots: int) -> bool:
        return slots <= len(self.table.blocks) * BLOCK_SIZE or self.table.reserve(slots)


@dataclass(frozen=True, slots=True)
class DraftBatch:
    """One verifier's requests. Those that get a draft have a context, whose tree has been begun."""

    batch: Batch
    contexts: list[Context | None]
