"""Copies offered blocks to Redis, on a thread of its own."""

import itertools
import logging
import threading
from collections.abc import Callable, Sequence

from foredraft_kv.limits import PIECE_BYTES
from foredraft_kv.local_blocks import LocalBlocks
from foredraft_kv.metrics import KvMetrics
from foredraft_kv.redis_tier import RedisTier

_log = logging.getLogger(__name__)
_KEYS_AT_ONCE = 256


class RedisWriter:
    """It queues keys, not blocks: a block that is evicted before its turn is skipped."""

    def __init__(
        self, tier: RedisTier, local: LocalBlocks, metrics: KvMetrics, enabled: Callable[[], bool]
    ) -> None:
        self._tier = tier
        self._local = local
        self._metrics = metrics
        self._enabled = enabled
        self._changed = threading.Condition()
        self._queue: dict[bytes, None] = {}
        self._writing = 0
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="redis writer", daemon=True)
        self._thread.start()

    @property
    def backlog(self) -> int:
        with self._changed:
            return len(self._queue) + self._writing

    def offer(self, keys: Sequence[bytes]) -> None:
        if not self._enabled():
            return
        with self._changed:
            self._queue |= dict.fromkeys(keys[: max(0, self._local.pool.size - len(self._queue))])
            self._changed.notify()

    def close(self, seconds: float) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join(seconds)

    def _run(self) -> None:
        while keys := self._take():
            try:
                self._write(keys)
            except Exception as error:  # The cache is optional, and a broken model is reported elsewhere.
                _log.warning("could not copy blocks to Redis: %r", error)

    def _take(self) -> list[bytes]:
        with self._changed:
            self._writing = 0
            self._changed.wait_for(lambda: self._queue or self._closed)
            keys = [] if self._closed else list(itertools.islice(self._queue, _KEYS_AT_ONCE))
            for key in keys:
                del self._queue[key]
            self._writing = len(keys)
            return keys

    def _write(self, keys: list[bytes]) -> None:
        missing = self._tier.refresh_ttl(keys)
        while missing and self._enabled() and not self._closed:
            data = self._local.copy_out(missing[: self._local.blocks_in(PIECE_BYTES)])
            if len(data) and not self._tier.write(missing[: len(data)], data):
                return
            self._metrics.moved("redis", "out", data.nbytes)
            missing = missing[len(data) or 1 :]
