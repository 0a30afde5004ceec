"""Works out which blocks a request must fetch, when a hit does not need all that came before it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

from foredraft_kv import BLOCK_SIZE
from foredraft_kv.cache_groups import Group, StateGroup, longest_hit
from foredraft_kv.keys import block_key
from foredraft_kv.saving_points import NO_ANCHORS, Anchors, tail_lengths

# Says of each key whether its block is there.
Find = Callable[[Sequence[bytes]], Sequence[bool]]
_KEYS_ASKED_AT_ONCE = 512


@dataclass(frozen=True)
class WantedPrefix:
    """The key of each place. With `has_tail` the last is not whole, and counts only after all the others.

    Given the sequence's `tokens`, a hit may also end at a recurrent state with some other tail.
    """

    groups: Sequence[Group]
    place_keys: Sequence[bytes]
    has_tail: bool = False
    tokens: Sequence[int] = ()
    anchors: Anchors = NO_ANCHORS

    @property
    def places(self) -> int:
        return len(self.place_keys)

    @property
    def _whole(self) -> int:
        return self.places - self.has_tail

    def keys(self) -> list[bytes]:
        """Of the blocks that a hit of all its places needs, a group at a time."""

        def needed(group: Group) -> Sequence[int]:
            if isinstance(group, StateGroup):
                return group.needed(self.places)
            return (*group.needed(self._whole), *range(self._whole, self.places))

        return [key for one in self.groups for at in needed(one) for key in one.keys(self.place_keys[at])]

    def longest_hit(self, is_local: Callable[[bytes], object], find: Find | None = None) -> Self:
        """`find` is asked about blocks that are not local, in batches, and only as needed."""

        def ask(keys: list[bytes]) -> set[bytes]:
            keys = [key for key in keys if not is_local(key)]
            answers = find(keys) if find and keys else ()
            return {key for key, is_there in zip(keys, answers, strict=False) if is_there}

        @cache
        def found(group: Group, first: int, count: int) -> set[bytes]:
            return ask([key for one in self.place_keys[first : first + count] for key in group.probes(one)])

        def has(group: Group, place: int) -> bool:
            probes = group.probes(self.place_keys[place])
            count = max(1, _KEYS_ASKED_AT_ONCE // len(probes))
            return all(
                is_local(key) or (find and key in found(group, place - place % count, count))
                for key in probes
            )

        # A tail brings its own state.
        stateless = [group for group in self.groups if not isinstance(group, StateGroup)]
        branch = longest_hit(stateless, self._whole, has)
        hit = longest_hit(self.groups, branch, has) if len(stateless) < len(self.groups) else branch
        tails = {
            tail: [key for group in self.groups for key in group.probes(tail[1])]
            for tail in self._tails(hit, branch)
        }
        there = ask([key for keys in tails.values() for key in keys])
        for (whole, tail), keys in tails.items():
            if all(is_local(key) or key in there for key in keys):
                return type(self)(self.groups, [*self.place_keys[:whole], tail], has_tail=True)
        return type(self)(self.groups, self.place_keys[:hit])

    def _tails(self, hit: int, branch: int) -> list[tuple[int, bytes]]:
        """Longest first: the whole places before each, and its key."""
        if self.has_tail:
            return [(branch, self.place_keys[-1])] if branch == self._whole else []
        if not isinstance(self.groups[-1], StateGroup):
            return []
        return [
            (whole, block_key(self.place_keys[whole - 1], self.tokens[whole * BLOCK_SIZE : length]))
            for length in tail_lengths(self.tokens, self.anchors, hit * BLOCK_SIZE, branch * BLOCK_SIZE)
            if (whole := length // BLOCK_SIZE)
        ]
