"""Which blocks one pod is thought to have cached. Only ever a hint."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from foredraft_kv import BLOCK_SIZE
from foredraft_kv.cache_groups import FULL, Group, StateGroup, longest_hit
from foredraft_kv.keys import block_key, chain_keys, reusable_length, root_key, short_key
from foredraft_proto.internal import member_pb2

# Long enough for the pod to report the blocks itself.
_EXPECTATION_SECONDS = 5.0


class Prefix:
    """A sequence's blocks, under each fingerprint that is asked for."""

    block_size = BLOCK_SIZE

    def __init__(self, tokens: Sequence[int], cache_scope: bytes) -> None:
        self.length = len(tokens)
        self._tokens = tokens[: reusable_length(len(tokens))]
        self._rest = tokens[len(self._tokens) : -1]
        self._cache_scope = cache_scope
        self._tail_keys: dict[tuple[str, int], list[int]] = {}
        self._chains: dict[str, list[bytes]] = {}
        self._keys: dict[tuple[str, Group], list[int]] = {}

    def keys(self, fingerprint: str, group: Group) -> list[int]:
        """One for each block of tokens. One of a group's parts stands for all, since they go together."""
        if fingerprint not in self._chains:
            self._chains[fingerprint] = chain_keys(root_key(fingerprint, self._cache_scope), self._tokens)
        if (keys := self._keys.get((fingerprint, group))) is None:
            keys = [short_key(group.routing_key(key)) for key in self._chains[fingerprint]]
            self._keys[fingerprint, group] = keys
        return keys

    def tail_keys(self, fingerprint: str, group: StateGroup, places: int) -> list[int]:
        """Those of the states that could lie within the next block. `places` > 0, and `keys` has run."""
        if (keys := self._tail_keys.get((fingerprint, places))) is None:
            parent = self._chains[fingerprint][places - 1]
            block = self._tokens[places * BLOCK_SIZE : (places + 1) * BLOCK_SIZE - 1] or self._rest
            tails = (block_key(parent, block[: at + 1]) for at in range(len(block)))
            keys = self._tail_keys[fingerprint, places] = [short_key(group.routing_key(one)) for one in tails]
        return keys


class PrefixIndex:
    """It follows one process. A new process at the same address gets a new index."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.cursor = 0
        self._clock = clock
        self._reported: set[int] = set()
        self._expected_until: dict[int, float] = {}

    def take(self, news: member_pb2.PrefixCacheDelta) -> None:
        """Answers may come out of order, so news that does not continue from the cursor is dropped."""
        if news.until >= self.cursor and news.since in (0, self.cursor):
            if not news.since:
                self._reported.clear()
            self._reported.difference_update(news.removed)
            self._reported.update(news.added)
            self.cursor = news.until
        now = self._clock()
        self._expected_until = {key: until for key, until in self._expected_until.items() if until > now}

    def expect(self, keys: Sequence[int]) -> None:
        self._expected_until |= dict.fromkeys(keys, self._clock() + _EXPECTATION_SECONDS)

    def longest_hit(self, prefix: Prefix, fingerprint: str, groups: Sequence[Group]) -> int:
        """How many of the prefix's blocks of tokens the pod need not compute."""
        if groups == (FULL,):
            return self.count(prefix.keys(fingerprint, FULL))
        keys = {group: prefix.keys(fingerprint, group) for group in groups}

        def has(group: Group, place: int) -> bool:
            return (key := keys[group][place]) in self._reported or key in self._expected_until

        # An answer leaves its last state within the first block that is not cached.
        if isinstance(state := groups[-1], StateGroup) and (branch := self.count(keys[FULL])):
            if not self._reported.isdisjoint(prefix.tail_keys(fingerprint, state, branch)):
                return branch
            return state.longest_hit(branch, partial(has, state))
        return longest_hit(groups, len(keys[groups[0]]), has)

    def count(self, keys: Sequence[int]) -> int:
        """How many of the keys, from the first, the pod has."""
        reported, expected = self._reported, self._expected_until
        for count, key in enumerate(keys):
            if key not in reported and key not in expected:
                return count
        return len(keys)
