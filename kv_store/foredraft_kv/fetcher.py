"""Brings a request's prefix into the local cache from a peer or from Redis, where that is quicker."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from foredraft_kv import BLOCK_SIZE
from foredraft_kv.costs import FetchCost, PrefillCost
from foredraft_kv.limits import STAGED_PIECES
from foredraft_kv.local_blocks import LocalBlocks
from foredraft_kv.metrics import KvMetrics
from foredraft_kv.storage import Piece

_log = logging.getLogger(__name__)
_THREADS = 4
_MIN_WAIT_SECONDS, _HANDOVER_SECONDS, _MAX_WAIT_SECONDS = 2.0, 20.0, 120.0


@dataclass(frozen=True)
class Source:
    """`read` returns the blocks of as many keys, from the first, as it can. A failure is a miss."""

    tier: str
    read: Callable[[Sequence[bytes]], Piece]
    pace: FetchCost
    piece_bytes: int
    # Whether to fetch even if recomputing looks quicker.
    always: bool = False


@dataclass(frozen=True)
class Fetch:
    """Work posted after `done` finds the blocks in the cache. After `deadline`, recompute them instead."""

    done: Future[None]
    deadline: float


class PrefixFetcher:
    """It only warms the cache: no block is held for a fetch, so none can leak or be written late."""

    def __init__(
        self,
        local: LocalBlocks,
        prefill: PrefillCost,
        post: Callable[[Callable[[], None]], None],
        metrics: KvMetrics,
    ) -> None:
        """`post` hands a call to the thread that runs the steps."""
        self._local = local
        self._prefill = prefill
        self._post = post
        self._metrics = metrics
        self._threads = ThreadPoolExecutor(_THREADS, "prefix fetch")
        self._staging = threading.BoundedSemaphore(STAGED_PIECES)
        # By last key, so that the sequences of one request share a fetch.
        self._in_flight: dict[bytes, Fetch] = {}
        self._closed = False

    def start(self, keys: Sequence[bytes], sources: Sequence[Source]) -> Fetch | None:
        """Returns None if there is nothing to wait for. One thread makes every call."""
        cached = self._local.count(keys)
        self._count("local", cached)
        if cached == len(keys) or not sources or self._closed:
            self._count("miss", len(keys) - cached)
            return None
        if fetch := self._in_flight.get(keys[-1]):
            return fetch
        shortest = _HANDOVER_SECONDS if any(source.always for source in sources) else _MIN_WAIT_SECONDS
        seconds = min(max(shortest, self._recompute_seconds(len(keys) - cached)), _MAX_WAIT_SECONDS)
        deadline = time.monotonic() + seconds
        fetch = Fetch(self._threads.submit(self._fetch, keys, cached, sources, deadline), deadline)
        self._in_flight[keys[-1]] = fetch
        fetch.done.add_done_callback(lambda _: self._in_flight.pop(keys[-1], None))
        return fetch

    def close(self) -> None:
        self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _count(self, tier: str, blocks: int) -> None:
        self._metrics.prefix_tokens.labels(tier).inc(blocks * BLOCK_SIZE)

    def _recompute_seconds(self, blocks: int) -> float:
        return blocks * BLOCK_SIZE * self._prefill.seconds_per_token

    def _fetch(self, keys: Sequence[bytes], reached: int, sources: Sequence[Source], deadline: float) -> None:
        pool = self._local.pool
        self._post(partial(pool.refresh, keys))
        # Any more would evict the start of this very prefix.
        fitting = keys[: reached + max(0, pool.available - sum(map(pool.is_idle, keys[:reached])))]
        for source in sources:
            started = time.monotonic()
            try:
                count = self._fetch_from(source, fitting[reached:], deadline)
            except Exception:  # The request must go on whatever happens here.
                _log.exception("could not fetch a prefix from the %s tier", source.tier)
                continue
            reached += count
            if count:
                self._count(source.tier, count)
                self._metrics.fetch_seconds.labels(source.tier).observe(time.monotonic() - started)
        self._count("miss", len(keys) - reached)
        self._post(partial(pool.refresh, keys))

    def _fetch_from(self, source: Source, keys: Sequence[bytes], deadline: float) -> int:
        """Returns how many of the keys, from the first, are cached or about to be."""
        reached = 0
        while not self._closed and (left := deadline - time.monotonic()) > 0:
            # Another request may be fetching or computing the same prefix.
            reached += self._local.count(keys[reached:])
            piece = keys[reached : reached + self._local.blocks_in(source.piece_bytes)]
            if not piece:
                break
            if not source.always and source.pace.seconds(len(piece)) >= self._recompute_seconds(len(piece)):
                self._metrics.declined.labels(source.tier).inc()
                break
            if not self._staging.acquire(timeout=left):
                break
            count = self._fetch_piece(source, piece)
            reached += count
            if count < len(piece):
                break
        return reached

    def _fetch_piece(self, source: Source, keys: Sequence[bytes]) -> int:
        started = time.monotonic()
        try:
            data = source.read(keys)
        except BaseException:
            self._staging.release()
            raise
        source.pace.record(len(data), time.monotonic() - started)
        self._metrics.moved(source.tier, "in", data.nbytes)
        self._post(partial(self._install, keys[: len(data)], data))
        return len(data)

    def _install(self, keys: Sequence[bytes], data: Piece) -> None:
        self._local.copy_in(keys, data)
        self._staging.release()
