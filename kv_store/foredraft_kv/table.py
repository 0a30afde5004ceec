"""The blocks of one sequence."""

from array import array
from collections.abc import Callable, Sequence
from functools import partial

from foredraft_kv import BLOCK_SIZE, blocks_for
from foredraft_kv.cache_groups import Group, StateGroup, WindowGroup, longest_hit
from foredraft_kv.group_tables import GroupTable, WindowTable
from foredraft_kv.keys import KeyChain
from foredraft_kv.pool import BlockPool
from foredraft_kv.saving_points import NO_ANCHORS, Anchors
from foredraft_kv.state_table import StateTable


class BlockTable:
    """Maps a sequence's slots to blocks, in each of the pool's groups. Its committed tokens may only grow.

    Attributes:
        blocks: Those of the full group. Empty if there is none.
        window: The window group's table, if there is one.
        state: The state group's table, if there is one. The owner calls it around a prompt's steps.
    """

    def __init__(
        self, pool: BlockPool, root_key: bytes, prompt_length: int = 0, anchors: Anchors = NO_ANCHORS
    ) -> None:
        self.groups = pool.groups
        self.blocks = array("i")
        self.window: WindowTable | None = None
        self.state: StateTable | None = None
        self.keys = KeyChain(root_key)
        self._pool = pool
        # Those that have blocks for each place.
        self._tables: list[GroupTable] = []
        for group in pool.groups:
            if isinstance(group, StateGroup):
                (full,) = self._tables
                self.state = StateTable(pool, group, self.keys, full, prompt_length, anchors)
            elif isinstance(group, WindowGroup):
                self.window = WindowTable(pool, group, self.keys.places, prompt_length)
                self._tables.append(self.window)
            else:
                self._tables.append(GroupTable(pool, group, self.keys.places))
                self.blocks = self._tables[-1].blocks

    @property
    def is_empty(self) -> bool:
        return not self._tables[0].blocks

    @property
    def shared(self) -> int:
        """How many of its full blocks another table holds too."""
        return sum(map(self._pool.is_shared, self.blocks))

    def match_prefix(self, tokens: Sequence[int], stopped_at: int = 0) -> int:
        """Fills an empty table with cached blocks, and returns how many tokens they let it skip.

        The last token is always left out, because its logits are needed. A sequence that has been interrupted
        may have left a state where it `stopped_at`.
        """

        def has(group: Group, place: int) -> bool:
            key = self.keys.at(tokens, (place + 1) * BLOCK_SIZE)
            if state and group is state.group:
                return state.is_cached(key)
            return all(map(self._pool.find, group.keys(key)))

        (first, *others), state = self.groups, self.state
        branch = first.longest_hit((len(tokens) - 1) // BLOCK_SIZE, partial(has, first))
        hit = BLOCK_SIZE * (longest_hit(self.groups, branch, has) if others else branch)
        if state:
            hit = state.longest_tail(tokens, hit, branch * BLOCK_SIZE, stopped_at)
        for table in self._tables:
            table.adopt(hit // BLOCK_SIZE, branch)
        if state:
            state.adopt(tokens, hit, branch * BLOCK_SIZE, resumed=hit == stopped_at)
        return hit

    def match_partial_block(
        self, tokens: Sequence[int], computed: int, copy: Callable[[int, int], None]
    ) -> bool:
        """After `match_prefix`, copies the blocks that `cache_partial_block` left for the same `computed`.

        Copies, because all sequences of one request may continue from those blocks. With a state group,
        `match_prefix` finds them itself.
        """
        pool = self._pool
        if not computed % BLOCK_SIZE or self._tables[0].places != computed // BLOCK_SIZE:
            return False
        tail_key = self.keys.at(tokens, computed)
        keys = [(table, key) for table in self._tables for key in table.group.keys(tail_key)]
        if not all(pool.find(key) for _, key in keys):
            return False
        # All are held first, so that no copy evicts one that is yet to be copied.
        sources = [(table, pool.share(key)) for table, key in keys]
        for table, block in sources:
            table.blocks.append(pool.exchange(block, copy))
        return True

    def lacking(self, slots: int, step_end: int) -> int:
        """The blocks that `reserve` would take."""
        counts = [table.lacking(slots, step_end) for table in self._tables]
        return sum(counts, self.state.lacking if self.state else 0)

    def reserve(self, slots: int, step_end: int | None = None) -> bool:
        """Grows to `slots` slots, or changes nothing and returns False.

        If the next step stops at `step_end`, a window takes only the blocks for that, or one window's worth.
        """
        step_end = slots if step_end is None else step_end
        pool, counts = self._pool, [table.lacking(slots, step_end) for table in self._tables]
        if sum(counts, self.state.lacking if self.state else 0) > pool.available:
            return False
        for table, count in zip(self._tables, counts, strict=True):
            for _ in range(count):
                table.blocks.append(pool.allocate())
        if self.state:
            self.state.reserve()
        return True

    def extend(self, slots: int) -> int:
        """Grows as near to `slots` slots as the pool allows, and returns how many of them it has."""
        while not self.reserve(slots):
            slots = (blocks_for(slots) - 1) * BLOCK_SIZE
        return slots

    def longest_step_end(self, slots: int) -> int:
        """How far one step should take a sequence of `slots`, however many blocks are available."""
        return min([table.longest_step_end(slots) for table in self._tables])

    def make_private(self, slots: int, copy: Callable[[int, int], None]) -> bool:
        """Makes the full group's first `slots` slots writable, or changes nothing and returns False.

        Published blocks are exchanged for copies one at a time, so the table never holds more than before,
        and they stay in the prefix cache while there is room. Nothing may be published afterwards.
        """
        count = blocks_for(slots)
        if sum(map(self._pool.is_shared, self.blocks[:count])) > self._pool.available:
            return False
        for index in reversed(range(count)):
            if not self._pool.is_private(block := self.blocks[index]):
                self.blocks[index] = self._pool.exchange(block, copy)
        return True

    def refresh_prefix(self) -> None:
        """Reorders its released full blocks in the prefix cache, so that the first is evicted last."""
        self._pool.refresh(self.keys.places)

    def publish(self, tokens: Sequence[int], computed: int) -> None:
        """Caches the whole blocks among the first `computed` tokens, which must be committed.

        A window gives back the blocks that no later row reads. So no step may start before `computed`.
        """
        if (places := computed // BLOCK_SIZE) > self._tables[0].published:
            self.keys.at(tokens, places * BLOCK_SIZE)
            for table in self._tables:
                table.publish(places)

    def cache_partial_block(self, tokens: Sequence[int], computed: int) -> None:
        """After `publish`, caches the last, partial block and any state. The sequence must stop here."""
        if self.state:
            self.state.cache_last(tokens, computed, always=True)
        elif computed % BLOCK_SIZE:
            for table in self._tables:
                table.cache(computed // BLOCK_SIZE, self.keys.at(tokens, computed))

    def offload(self, *, ended: bool = False) -> None:
        """Queues the blocks published or adopted since the last call for copying to Redis."""
        if self._pool.on_offload:
            for table in self._tables:
                if keys := table.take_keys_to_offload(ended=ended):
                    self._pool.on_offload(keys)
            if self.state and (keys := self.state.take_keys_to_offload()):
                self._pool.on_offload(keys)

    def shrink(self, slots: int) -> None:
        if self.state and not slots:
            self.state.release()
        # Windows first, since they are of no use without the full blocks.
        for table in reversed(self._tables):
            table.shrink(blocks_for(slots))
