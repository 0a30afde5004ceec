"""One request's state in a draft model: its KV blocks and its draft tree. All of it is a cache."""

from functools import partial

from foredraft_engine import _batch
from foredraft_engine.block_tables import native_tables
from foredraft_engine.runner import Model
from foredraft_engine.sampling import SequenceData
from foredraft_kv.keys import root_key
from foredraft_kv.pool import BlockPool
from foredraft_kv.storage import copy_block
from foredraft_kv.table import BlockTable


class Session(_batch.SessionState):
    """The tree and the counts are native. This adds what needs the block pool."""

    def __init__(self, seq_data: SequenceData, runner: Model, pool: BlockPool) -> None:
        table = BlockTable(pool, root_key(runner.fingerprint, seq_data.cache_scope), seq_data.prompt_length)
        super().__init__(seq_data.native, native_tables(table), runner.context_length)
        self.seq_data, self.table = seq_data, table
        self._copy_block = partial(copy_block, runner.storage)

    def evict(self) -> None:
        if state := self.table.state:
            state.cache_last(self.seq_data.tokens, self.computed)
        self.table.offload(ended=True)
        self.table.shrink(0)
        self.computed, self.length = 0, len(self.seq_data.tokens)
        self.clear()

    def drop_tree(self) -> None:
        self.table.shrink(self.length)
        self.clear()

    def settle_blocks(self) -> None:
        """After its root has moved: shares full blocks, frees spare ones, and takes a cached prefix."""
        self.table.publish(self.seq_data.tokens, self.computed)
        self.table.shrink(self.slots + 1)
        if self.table.is_empty:
            self.computed = self.table.match_prefix(self.seq_data.tokens)
            if state := self.table.state:
                state.begin(self.seq_data.tokens, self._copy_block)

    def plan_saves(self, end: int) -> None:
        if state := self.table.state:
            state.plan_saves(self.seq_data.tokens, self.computed, end)

    def publish(self) -> None:
        self.table.publish(self.seq_data.tokens, self.computed)
        if state := self.table.state:
            state.settle(self.seq_data.tokens, self.computed, self._copy_block)
        # Output blocks go to Redis only when the sequence ends, so that copying never slows decoding.
        if self.computed <= self.seq_data.prompt_length:
            self.table.offload()
