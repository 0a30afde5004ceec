"""A log of the blocks that a pool has cached and evicted, from which routers update their index."""

import itertools
import threading
from collections import deque
from typing import NamedTuple

from foredraft_kv.keys import short_key


class CacheDelta(NamedTuple):
    """The fields of a `PrefixCacheDelta`."""

    since: int
    until: int
    added: set[int]
    removed: set[int]


class Journal:
    """One thread records, and any may read."""

    def __init__(self, length: int) -> None:
        self._lock = threading.Lock()
        self._cached: set[int] = set()
        self._changes: deque[int] = deque(maxlen=length)
        self._count = 0

    def record(self, key: bytes, cached: bool) -> None:
        short = short_key(key)
        with self._lock:
            (self._cached.add if cached else self._cached.discard)(short)
            self._changes.append(short)
            self._count += 1

    def news(self, since: int) -> CacheDelta:
        """A reader that is new, or too far behind, gets the whole set."""
        with self._lock:
            behind = self._count - since
            if not since or not 0 <= behind <= len(self._changes):
                return CacheDelta(0, self._count, self._cached.copy(), set())
            changed = set(itertools.islice(reversed(self._changes), behind))
            return CacheDelta(since, self._count, changed & self._cached, changed - self._cached)
