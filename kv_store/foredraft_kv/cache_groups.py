"""What each kind of layer needs of the cache to continue a sequence. It needs no torch.

A *place* is a run of `BLOCK_SIZE` tokens in a sequence. A group stores a place in `parts` blocks of the pool.
Of recurrent layers, that is the state after the place's last token, and few places have one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from foredraft_kv import blocks_for
from foredraft_kv.keys import part_key

_PART_BYTES = 4


@dataclass(frozen=True)
class FullGroup:
    """Layers that read every token."""

    parts = 1

    def keys(self, place_key: bytes) -> list[bytes]:
        return [place_key]

    def probes(self, place_key: bytes) -> list[bytes]:
        """The keys that are looked up to learn whether a place is cached."""
        return [place_key]

    def routing_key(self, place_key: bytes) -> bytes:
        """The one key by which a router judges that."""
        return place_key

    def needed(self, places: int) -> range:
        """Of a sequence's first places, those that the rows after them read."""
        return range(places)

    def longest_hit(self, most: int, has: Callable[[int], bool]) -> int:
        """The most places, up to `most`, for which `has` holds for all that are needed."""
        return next((place for place in range(most) if not has(place)), most)

    def blocks_needed(self, slots: int) -> int:
        """The fewest with which a sequence can grow to so many slots."""
        return blocks_for(slots)


@dataclass(frozen=True)
class WindowGroup:
    """Layers whose rows read their own place, and at most `span` places before it."""

    span: int
    parts: int

    def keys(self, place_key: bytes) -> list[bytes]:
        return [part_key(place_key, b"window", part) for part in range(self.parts)]

    def probes(self, place_key: bytes) -> list[bytes]:
        return self.keys(place_key)

    def routing_key(self, place_key: bytes) -> bytes:
        return part_key(place_key, b"window", 0)

    def needed(self, places: int) -> range:
        return range(max(0, places - self.span), places)

    def longest_hit(self, most: int, has: Callable[[int], bool]) -> int:
        # Oldest place first, since a gap rules out every hit from there to `most`.
        while (gap := next((place for place in self.needed(most) if not has(place)), None)) is not None:
            most = gap
        return most

    def blocks_needed(self, slots: int) -> int:
        return self.parts * min(blocks_for(slots), self.span + 1)


@dataclass(frozen=True)
class StateGroup:
    """Recurrent layers, whose rows read only the state before them."""

    parts: int

    def keys(self, place_key: bytes) -> list[bytes]:
        """They begin alike, so that a router hears of a state once, and of its loss when any part goes."""
        stem = part_key(place_key, b"state", 0)[:-_PART_BYTES]
        return [stem + part.to_bytes(_PART_BYTES) for part in range(self.parts)]

    def probes(self, place_key: bytes) -> list[bytes]:
        """The last part is written last and evicted first."""
        return [part_key(place_key, b"state", 0)[:-_PART_BYTES] + (self.parts - 1).to_bytes(_PART_BYTES)]

    def routing_key(self, place_key: bytes) -> bytes:
        return self.probes(place_key)[0]

    def needed(self, places: int) -> range:
        return range(max(0, places - 1), places)

    def longest_hit(self, most: int, has: Callable[[int], bool]) -> int:
        return next((place + 1 for place in reversed(range(most)) if has(place)), 0)

    def blocks_needed(self, slots: int) -> int:
        return self.parts


Group = FullGroup | WindowGroup | StateGroup
FULL = FullGroup()


def longest_hit(groups: Sequence[Group], most: int, has: Callable[[Group, int], bool]) -> int:
    """The most places, up to `most`, that every group can serve."""
    agreed = turn = 0
    while agreed < len(groups):
        group = groups[turn % len(groups)]
        hit = group.longest_hit(most, partial(has, group))
        most, agreed, turn = hit, agreed + 1 if hit == most else 1, turn + 1
    return most


def blocks_needed(groups: Sequence[Group], slots: int) -> int:
    return sum(group.blocks_needed(slots) for group in groups)
