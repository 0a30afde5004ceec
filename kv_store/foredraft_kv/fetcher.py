"""Brings a request's prefix into the local cache from a peer or from Redis, where that is quicker."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from foredraft_kv import BLOCK_SIZE
from foredraft_kv.cache_groups import FULL
from foredraft_kv.costs import FetchCost, PrefillCost
from foredraft_kv.limits import STAGED_PIECES
from foredraft_kv.local_blocks import LocalBlocks
from foredraft_kv.metrics import KvMetrics
from foredraft_kv.saving_points import NO_ANCHORS, Anchors
from foredraft_kv.storage import Piece
from foredraft_kv.wanted_prefix import Find, WantedPrefix

_log = logging.getLogger(__name__)
_THREADS = 4
_MIN_WAIT_SECONDS, _HANDOVER_SECONDS, _MAX_WAIT_SECONDS = 2.0, 20.0, 120.0


@dataclass(frozen=True)
class Source:
    """`read` returns the blocks of as many keys, from the first, as it can. A failure is a miss."""

    tier: str
    read: Callable[[Sequence[bytes]], Piece]
    find: Find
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
        # Then any part of a prefix is of use, and no source need be asked what it has.
        self._needs_every_block = local.pool.groups == (FULL,)
        self._prefill = prefill
        self._post = post
        self._metrics = metrics
        self._threads = ThreadPoolExecutor(_THREADS, "prefix fetch")
        self._staging = threading.BoundedSemaphore(STAGED_PIECES)
        # By last key, so that the sequences of one request share a fetch.
        self._in_flight: dict[bytes, Fetch] = {}
        self._closed = False

    def start(
        self,
        keys: Sequence[bytes],
        sources: Sequence[Source],
        *,
        has_tail: bool = False,
        tokens: Sequence[int] = (),
        anchors: Anchors = NO_ANCHORS,
    ) -> Fetch | None:
        """Returns None if there is nothing to wait for. One thread makes every call."""
        pool = self._local.pool
        prefix = WantedPrefix(pool.groups, keys, has_tail, tokens, anchors)
        cached = self._local.count(keys) if self._needs_every_block else prefix.longest_hit(pool.find).places
        self._count("local", cached)
        if cached >= len(keys) or not sources or self._closed:
            self._count("miss", len(keys) - cached)
            return None
        if fetch := self._in_flight.get(keys[-1]):
            return fetch
        shortest = _HANDOVER_SECONDS if any(source.always for source in sources) else _MIN_WAIT_SECONDS
        seconds = min(max(shortest, self._recompute_seconds(len(keys) - cached)), _MAX_WAIT_SECONDS)
        deadline = time.monotonic() + seconds
        fetch = Fetch(self._threads.submit(self._fetch, prefix, cached, sources, deadline), deadline)
        self._in_flight[keys[-1]] = fetch
        fetch.done.add_done_callback(lambda _: self._in_flight.pop(keys[-1], None))
        return fetch

    def close(self) -> None:
        self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _count(self, tier: str, places: int) -> None:
        self._metrics.prefix_tokens.labels(tier).inc(max(0, places) * BLOCK_SIZE)

    def _recompute_seconds(self, places: float) -> float:
        return places * BLOCK_SIZE * self._prefill.seconds_per_token

    def _fetch(self, prefix: WantedPrefix, reached: int, sources: Sequence[Source], deadline: float) -> None:
        fetch = self._fetch_start if self._needs_every_block else self._fetch_hit
        for source in sources:
            started = time.monotonic()
            try:
                count = fetch(source, prefix, reached, deadline)
            except Exception:  # The request must go on whatever happens here.
                _log.exception("could not fetch a prefix from the %s tier", source.tier)
                continue
            reached += count
            if count:
                self._count(source.tier, count)
                self._metrics.fetch_seconds.labels(source.tier).observe(time.monotonic() - started)
            if reached >= prefix.places:
                break
        self._count("miss", prefix.places - reached)

    def _fetch_start(self, source: Source, prefix: WantedPrefix, reached: int, deadline: float) -> int:
        """Returns the places gained."""
        pool, keys = self._local.pool, prefix.place_keys
        self._post(partial(pool.refresh, keys))
        # Any more would evict the start of this very prefix.
        fitting = pool.available + sum(map(pool.is_held, keys[:reached]))
        count = self._fetch_from(source, keys[reached:fitting], deadline)
        self._post(partial(pool.refresh, keys[: reached + count]))
        return count

    def _fetch_hit(self, source: Source, prefix: WantedPrefix, reached: int, deadline: float) -> int:
        """Fetches what the longest hit lacks, all or nothing. Returns the places gained."""
        pool = self._local.pool
        hit = prefix.longest_hit(pool.find, source.find)
        if (gained := hit.places - reached) <= 0:
            return 0
        keys = hit.keys()
        lacking = [key for key in keys if not pool.find(key)]
        if len(keys) - sum(map(pool.is_held, keys)) > pool.available:
            return 0
        self._post(partial(pool.refresh, keys))
        if self._fetch_from(source, lacking, deadline, gained / max(1, len(lacking))) < len(lacking):
            return 0
        self._post(partial(pool.refresh, keys))
        return gained

    def _fetch_from(self, source: Source, keys: Sequence[bytes], deadline: float, worth: float = 1) -> int:
        """Returns how many of the keys, from the first, are cached or about to be.

        `worth` is the places of prefill that one of their blocks saves.
        """
        reached = 0
        while not self._closed and (left := deadline - time.monotonic()) > 0:
            # Another request may be fetching or computing the same prefix.
            reached += self._local.count(keys[reached:])
            piece = keys[reached : reached + self._local.blocks_in(source.piece_bytes)]
            if not piece:
                break
            saved = self._recompute_seconds(worth * len(piece))
            if not source.always and source.pace.seconds(len(piece)) >= saved:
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
