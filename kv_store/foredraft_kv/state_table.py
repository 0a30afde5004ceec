"""The recurrent states of one sequence: its own, the one that it starts from, and those that it saves."""

from array import array
from collections.abc import Callable, Sequence

from foredraft_kv import BLOCK_SIZE
from foredraft_kv.cache_groups import StateGroup
from foredraft_kv.group_tables import GroupTable
from foredraft_kv.keys import KeyChain
from foredraft_kv.pool import BlockPool
from foredraft_kv.saving_points import (
    MAX_SAVES_IN_ANSWER,
    MIN_TOKENS_SPARED,
    Anchors,
    lengths_to_save,
    tail_lengths,
)

Copy = Callable[[int, int], None]
# Redis gets at most about so many blocks of states for each block of keys and values.
_OFFLOAD_RATIO = 4


class StateTable:
    """Between steps it holds one state. Any other is held for one step, and is then only cached.

    A save takes blocks only if `spare` remain, and is skipped otherwise.

    Attributes:
        blocks: `Segment.states` for the next step, once there is a target. Native code reads it in place.
    """

    def __init__(
        self,
        pool: BlockPool,
        group: StateGroup,
        keys: KeyChain,
        full: GroupTable,
        prompt_length: int,
        anchors: Anchors,
    ) -> None:
        self.group = group
        self.blocks = array("i")
        self._pool = pool
        self._keys = keys
        self._full = full
        self._prompt_length = prompt_length
        self._anchors = anchors
        self._answer_saves = 0
        self._clear()

    def _clear(self) -> None:
        # A cached state, and the sequence's own. The first is that of `_length` tokens.
        self._source: list[int] = []
        self._own: list[int] = []
        self._length = self._hit = self._branch = 0
        self._resumed = False
        # By length: the lengths to save at, the states that the next step writes, and the cached ones' keys.
        self._wanted: list[int] = []
        self._saves: dict[int, list[int]] = {}
        self._kept: dict[int, bytes] = {}
        self._to_offload: list[int] = []
        del self.blocks[:]

    @property
    def lacking(self) -> int:
        return 0 if self._own else self.group.parts

    @property
    def current(self) -> list[int]:
        """The blocks of the state after the computed tokens."""
        return self._source or self._own

    def is_cached(self, key: bytes) -> bool:
        find = self._pool.find
        return all(map(find, self.group.probes(key))) and all(map(find, self.group.keys(key)))

    def longest_tail(self, tokens: Sequence[int], hit: int, branch: int, stopped_at: int) -> int:
        """Improves on a `hit` between whole blocks with a state that has a tail, if one is cached."""
        lengths = tail_lengths(tokens, self._anchors, hit, branch)
        if hit < stopped_at < min(branch, len(tokens)):
            lengths = sorted({*lengths, stopped_at}, reverse=True)
        keys = ((length, self._keys.at(tokens, length)) for length in lengths)
        return next((length for length, key in keys if self._pool.find(key) and self.is_cached(key)), hit)

    def adopt(self, tokens: Sequence[int], hit: int, branch: int, *, resumed: bool) -> None:
        """After the full group has taken its whole blocks. A state that is `resumed` served only for that."""
        self._clear()
        self._length, self._hit, self._branch, self._resumed = hit, hit, branch, resumed
        if not hit:
            return
        key = self._keys.at(tokens, hit)
        self._source = [*map(self._pool.share, self.group.keys(key))]
        if hit % BLOCK_SIZE:
            self._full.blocks.append(self._pool.share(key))
        if not resumed:
            self._kept[hit] = key
            # One without a tail is likely to serve other chats too.
            if not hit % BLOCK_SIZE and hit >= self._offload_stride:
                self._to_offload.append(hit)

    def take_over_source(self) -> None:
        """For a pool without room for two states: evicts the one that was hit, and goes on in its blocks."""
        if not self._own and not any(map(self._pool.is_shared, self._source)):
            for block in self._source:
                self._pool.withdraw(block)
            self._source, self._own = [], self._source
            self._lay_out()

    def reserve(self) -> None:
        if not self._own:
            self._own = self._allocate()
            self._lay_out()

    def begin(self, tokens: Sequence[int], copy: Copy) -> None:
        """Call it once after a hit or a miss, before the first step."""
        if self._hit % BLOCK_SIZE:
            place = self._hit // BLOCK_SIZE
            self._full.blocks[place] = self._pool.exchange(self._full.blocks[place], copy)
        self._wanted = lengths_to_save(tokens, self._prompt_length, self._anchors, self._hit, self._branch)

    def will_save_for(self, tokens: Sequence[int], keys: KeyChain, own_tokens: Sequence[int]) -> bool:
        """Whether it is on its way to a state from which other `tokens`, with their `keys`, could start."""
        for length in reversed(self._wanted):
            if length < len(tokens) and (key := keys.at(tokens, length)) == self._keys.at(own_tokens, length):
                return not self.is_cached(key)
        return False

    def plan_saves(self, tokens: Sequence[int], start: int, end: int, spare: int = 0) -> None:
        """Lets the next step, a chain from `start` to `end`, write the states that it passes."""
        for length in self._wanted:
            if start < length < end and self._can_save(self._keys.at(tokens, length), spare):
                self._saves[length] = self._allocate()
                self.blocks.extend([length - start, *self._saves[length]])

    def settle(self, tokens: Sequence[int], computed: int, copy: Copy, spare: int = 0) -> None:
        """After a step and its commit, caches what that has saved, and the state itself at a saving point."""
        if computed <= self._length:
            return
        self._length = computed
        self._release(self._source, expendable=self._resumed)
        self._source, self._resumed = [], False
        for length, blocks in self._saves.items():
            self._publish(blocks, length, self._keys.at(tokens, length))
            self._release(blocks)
        self._saves = {}
        if computed in self._wanted:
            self._save_own(tokens, computed, copy, spare)
        elif self._is_at_opener(tokens, computed):
            self._answer_saves += self._save_own(tokens, computed, copy, spare)
        self._wanted = [length for length in self._wanted if length > computed]
        self._lay_out()

    def cache_last(self, tokens: Sequence[int], computed: int, *, always: bool = False) -> None:
        """Caches the state of a sequence that stops here, if that spares enough or is `always` wanted."""
        if self.current and computed and (always or self._spares_enough(computed)):
            key = self._keys.at(tokens, computed)
            if computed % BLOCK_SIZE:
                self._full.cache(computed // BLOCK_SIZE, key)
            self._publish(self.current, computed, key)

    def take_keys_to_offload(self) -> list[bytes]:
        lengths, self._to_offload = self._to_offload, []
        return [key for length in lengths for key in self._block_keys(length)]

    def release(self) -> None:
        """Gives back every block, the full group's too. A state is evicted just before what it follows."""
        published, order, first = self._full.published, [], 0
        # The cache may have held another sequence's copy of a block that was recomputed, and have evicted it.
        for place in range(self._hit // BLOCK_SIZE, min(published, self._branch // BLOCK_SIZE)):
            self._full.cache(place, self._keys.places[place])
        for blocks in (self._source, self._own, *self._saves.values()):
            self._release(blocks)
        self._full.shrink(0)
        for length in sorted(self._kept):
            order += [*self._keys.places[first : (first := length // BLOCK_SIZE)], *self._block_keys(length)]
        self._pool.refresh(order)
        self._clear()

    @property
    def _offload_stride(self) -> int:
        return BLOCK_SIZE * max(1, self.group.parts // _OFFLOAD_RATIO)

    def _block_keys(self, length: int) -> list[bytes]:
        key = self._kept[length]
        return [key] * bool(length % BLOCK_SIZE) + self.group.keys(key)

    def _spares_enough(self, length: int) -> bool:
        return length - max(self._kept, default=0) >= MIN_TOKENS_SPARED

    def _is_at_opener(self, tokens: Sequence[int], computed: int) -> bool:
        return (
            computed == len(tokens) - 1 >= self._prompt_length
            and tokens[computed] in self._anchors.openers
            and self._answer_saves < MAX_SAVES_IN_ANSWER
            and self._spares_enough(computed)
        )

    def _can_save(self, key: bytes, spare: int) -> bool:
        # One more block, for a tail.
        return self._pool.available > self.group.parts + spare and not self.is_cached(key)

    def _save_own(self, tokens: Sequence[int], computed: int, copy: Copy, spare: int) -> bool:
        """The state stays where it is, as the next step's source."""
        if not self._can_save(key := self._keys.at(tokens, computed), spare):
            return False
        if computed % BLOCK_SIZE:
            tail = self._pool.allocate()
            copy(self._full.blocks[computed // BLOCK_SIZE], tail)
            self._pool.publish(tail, key)
            self._pool.release(tail)
        self._publish(self._own, computed, key)
        self._source, self._own = self._own, self._allocate()
        return True

    def _publish(self, blocks: Sequence[int], length: int, key: bytes) -> None:
        keys = self.group.keys(key)
        for block, part_key in zip(blocks, keys, strict=True):
            self._pool.publish(block, part_key)
        # Parts that were left of an evicted copy stand in for these, and must last as long.
        self._pool.refresh(keys)
        if length // self._offload_stride > max(self._kept, default=0) // self._offload_stride:
            self._to_offload.append(length)
        self._kept[length] = key

    def _allocate(self) -> list[int]:
        return [self._pool.allocate() for _ in range(self.group.parts)]

    def _release(self, blocks: Sequence[int], *, expendable: bool = False) -> None:
        # The last part stands for the state, so it is the first to be evicted.
        for block in reversed(blocks):
            self._pool.release(block, expendable=expendable)

    def _lay_out(self) -> None:
        self.blocks[:] = array("i", self.current + self._own)
