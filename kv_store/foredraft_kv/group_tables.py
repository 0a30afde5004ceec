"""The blocks of one sequence in one cache group. `BlockTable` keeps the groups in step."""

from array import array
from collections.abc import Iterable, Sequence

from foredraft_kv import BLOCK_SIZE, blocks_for
from foredraft_kv.cache_groups import Group, WindowGroup
from foredraft_kv.pool import BlockPool

# Stands for the blocks of a place that a window has passed.
NO_BLOCK = -1
# Another question on the same document parts from a prompt within about so many places of its end.
_QUESTION_PLACES = 16


class GroupTable:
    """It holds every block until the sequence shrinks, as the full group needs.

    Attributes:
        blocks: `[place, part]`. Native code reads it in place, so it is never replaced.
        published: The places that are in the prefix cache.
    """

    def __init__(self, pool: BlockPool, group: Group, place_keys: Sequence[bytes]) -> None:
        """The owner extends `place_keys` before it names a place."""
        self.group = group
        self.blocks = array("i")
        self.published = self._offloaded = 0
        self._pool = pool
        self._place_keys = place_keys

    @property
    def places(self) -> int:
        return len(self.blocks) // self.group.parts

    def blocks_at(self, place: int) -> Sequence[int]:
        return self.blocks[place * self.group.parts : (place + 1) * self.group.parts]

    def lacking(self, slots: int, step_end: int) -> int:
        """The blocks that it must add for a sequence of `slots`, whose next step ends at `step_end`."""
        return max(0, blocks_for(slots) - len(self.blocks))

    def longest_step_end(self, slots: int) -> int:
        return slots

    def adopt(self, hit: int, branch: int) -> None:
        """Takes a cached prefix of `hit` places. An earlier sequence had the first `branch` in common."""
        needed = self.group.needed(hit)
        self.blocks.extend([NO_BLOCK] * (needed.start * self.group.parts))
        self.blocks.extend(map(self._pool.share, self._keys(needed)))
        self.published = hit

    def publish(self, places: int) -> None:
        for place in range(self.published, places):
            self.cache(place, self._place_keys[place])
        self.published = places

    def cache(self, place: int, place_key: bytes) -> None:
        for block, key in zip(self.blocks_at(place), self.group.keys(place_key), strict=True):
            self._pool.publish(block, key)

    def take_keys_to_offload(self, *, ended: bool) -> list[bytes]:
        places = range(self._offloaded, self.published)
        self._offloaded = max(self._offloaded, self.published)
        return self._keys(self._worth_offloading(places, ended=ended))

    def shrink(self, places: int) -> None:
        # Last block first, so that a prefix is evicted after what follows it.
        for _ in range(len(self.blocks) - places * self.group.parts):
            self._pool.release(self.blocks.pop())
        self.published = min(self.published, places)

    def _worth_offloading(self, places: range, *, ended: bool) -> Iterable[int]:
        return places

    def _keys(self, places: Iterable[int]) -> list[bytes]:
        return [key for place in places for key in self.group.keys(self._place_keys[place])]


class WindowTable(GroupTable):
    """It gives a place back as soon as the published tokens' window has passed it.

    Such blocks stay cached, as the first to be evicted. But the windows at which a later prompt is likely to
    part from this one are kept like any other block, and only those are copied to Redis.
    """

    group: WindowGroup

    def __init__(
        self, pool: BlockPool, group: WindowGroup, place_keys: Sequence[bytes], prompt_length: int
    ) -> None:
        super().__init__(pool, group, place_keys)
        end = prompt_length // BLOCK_SIZE
        self._prompt_end = range(end - _QUESTION_PLACES - group.span, end)
        self._useful = [self._prompt_end]

    @property
    def _first(self) -> int:
        return self.group.needed(self.published).start

    def lacking(self, slots: int, step_end: int) -> int:
        # A whole window from the start, so that a request that was admitted can read all of its prompt.
        places = min(blocks_for(slots), max(blocks_for(step_end), self._first + self.group.span + 1))
        return max(0, places * self.group.parts - len(self.blocks))

    def longest_step_end(self, slots: int) -> int:
        """Where window layers take several times the full layers' memory, so would a long chunk."""
        span, parts = self.group.span, self.group.parts
        if parts == 1:
            return slots
        chunk = max(span, blocks_for(slots) // (2 * parts))
        return min(slots, (self._first + span + chunk) * BLOCK_SIZE)

    def adopt(self, hit: int, branch: int) -> None:
        super().adopt(hit, branch)
        self._useful = [self._prompt_end, self.group.needed(hit), self.group.needed(branch)]

    def publish(self, places: int) -> None:
        first = self._first
        super().publish(places)
        for place in range(first, self._first):
            self._give_back(place, useful=self._is_useful(place))

    def shrink(self, places: int) -> None:
        """Either to nothing, or to no less than what is published."""
        super().shrink(max(places, self.published))
        if not places:
            for place in reversed(self.group.needed(self.published)):
                self._give_back(place, useful=True)
            del self.blocks[:]
            self.published = 0

    def _is_useful(self, place: int) -> bool:
        return any(place in window for window in self._useful)

    def _give_back(self, place: int, *, useful: bool) -> None:
        keys = self._keys([place]) if useful else []
        for part, block in enumerate(self.blocks_at(place)):
            if useful:
                # The cache may have held another sequence's copy, and have evicted it since.
                self._pool.publish(block, keys[part])
            self._pool.release(block, expendable=not useful)
            self.blocks[place * self.group.parts + part] = NO_BLOCK
        self._pool.refresh(keys)

    def _worth_offloading(self, places: range, *, ended: bool) -> Iterable[int]:
        last_window = self.group.needed(self.published) if ended else ()
        return sorted({*filter(self._is_useful, places), *last_window})
