"""Works out which blocks a request must fetch, when a hit does not need all that came before it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from foredraft_kv.cache_groups import Group, longest_hit

# Says of each key whether its block is there.
Find = Callable[[Sequence[bytes]], Sequence[bool]]
_KEYS_ASKED_AT_ONCE = 512


@dataclass(frozen=True)
class WantedPrefix:
    """The key of each place. With `has_tail` the last is not whole, and counts only after all the others."""

    groups: Sequence[Group]
    place_keys: Sequence[bytes]
    has_tail: bool = False

    @property
    def _whole(self) -> int:
        return len(self.place_keys) - self.has_tail

    def keys(self, hit: int) -> list[bytes]:
        """Of the blocks that a hit of so many places needs, a group at a time."""
        whole = min(hit, self._whole)
        return [
            key
            for group in self.groups
            for place in (*group.needed(whole), *range(whole, hit))
            for key in group.keys(self.place_keys[place])
        ]

    def longest_hit(self, is_local: Callable[[bytes], object], find: Find | None = None) -> int:
        """In places. `find` is asked about blocks that are not local, in batches, and only as needed."""

        @cache
        def found(group: Group, first: int, count: int) -> set[bytes]:
            places = self.place_keys[first : first + count]
            keys = [key for place in places for key in group.keys(place) if not is_local(key)]
            answers = find(keys) if find and keys else ()
            return {key for key, is_there in zip(keys, answers, strict=False) if is_there}

        def has(group: Group, place: int) -> bool:
            count = max(1, _KEYS_ASKED_AT_ONCE // group.parts)
            return all(
                is_local(key) or (find and key in found(group, place - place % count, count))
                for key in group.keys(self.place_keys[place])
            )

        hit = longest_hit(self.groups, self._whole, has)
        return hit + (self.has_tail and hit == self._whole and all(has(one, hit) for one in self.groups))
