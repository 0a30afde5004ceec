"""Which blocks a pool has cached, kept so that routers can follow it by its changes."""

import itertools
import threading
from collections import deque

from foredraft_kv.keys import short_key
from foredraft_proto.internal import member_pb2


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

    def news(self, since: int) -> member_pb2.PrefixNews:
        """A reader that is new, or too far behind, gets the whole set."""
        with self._lock:
            behind = self._count - since
            if not since or not 0 <= behind <= len(self._changes):
                return member_pb2.PrefixNews(until=self._count, added=self._cached)
            changed = set(itertools.islice(reversed(self._changes), behind))
            return member_pb2.PrefixNews(
                since=since, until=self._count, added=changed & self._cached, removed=changed - self._cached
            )
