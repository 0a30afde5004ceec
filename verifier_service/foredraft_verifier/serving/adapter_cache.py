"""Reads LoRA adapters when requests first need them, and keeps them in host memory."""

import asyncio
import logging
from concurrent.futures import Future
from functools import partial
from threading import Lock
from weakref import WeakValueDictionary

from foredraft.errors import OverloadedError, SetupError, UnavailableError
from foredraft_common.bounded_cache import BoundedCache
from foredraft_common.fair_executor import FairExecutor
from foredraft_engine.lora import read_weights
from foredraft_engine.lora_limits import LoraLimits
from foredraft_engine.machine import memory_bytes
from foredraft_engine.runner import Model
from foredraft_verifier.scheduling.request import LoadedAdapter

_log = logging.getLogger(__name__)
_THREADS = 4


class AdapterCache:
    """An adapter stays while a request or a slot has it. Recent ones stay too, up to the slots' own size."""

    LOAD_SECONDS = 120.0

    def __init__(self, model: Model) -> None:
        self._model = model
        recent_bytes = model.lora.slot_bytes(model.config) if model.lora else 0
        # Queued requests could otherwise hold any number of adapters.
        self._most_bytes = max(2 * recent_bytes, memory_bytes() // 4)
        self._lock = Lock()
        self._recent: BoundedCache[LoadedAdapter] = BoundedCache(recent_bytes)
        self._held: WeakValueDictionary[str, LoadedAdapter] = WeakValueDictionary()
        self._threads = FairExecutor("adapters", _THREADS)
        self._reads: dict[tuple[str, str], Future[LoadedAdapter]] = {}

    @property
    def digests(self) -> list[str]:
        with self._lock:
            return list(self._held)

    async def get(self, source: str, digest: str) -> LoadedAdapter:
        with self._lock:
            if adapter := self._held.get(digest):
                self._recent.put(digest, adapter, adapter.size)
                return adapter
            if not (read := self._reads.get((source, digest))):
                read = self._reads[source, digest] = self._threads.submit(
                    source, partial(self._read, source, digest)
                )
        # A read outlasts the requests that give up on it, so that a long download is not lost.
        waiter = asyncio.wrap_future(read)
        waiter.add_done_callback(asyncio.Future.exception)
        done, _ = await asyncio.wait([waiter], timeout=self.LOAD_SECONDS)
        if not done:
            raise UnavailableError(
                f"the adapter {source!r} did not load in {self.LOAD_SECONDS:g} s", reason="ADAPTER_LOADING"
            )
        return waiter.result()

    def _read(self, source: str, digest: str) -> LoadedAdapter:
        try:
            adapter = self._load(source, digest)
            with self._lock:
                adapter = self._held.setdefault(digest, adapter)
                self._recent.put(digest, adapter, adapter.size)
            return adapter
        finally:
            with self._lock:
                del self._reads[source, digest]

    def _load(self, source: str, digest: str) -> LoadedAdapter:
        model = self._model
        assert model.lora
        with self._lock:
            if sum(one.size for one in self._held.values()) > self._most_bytes:
                raise OverloadedError("the adapters of the verifier's requests fill its memory")
        found, weights = read_weights(source, model.config, model.lora.max_rank)
        if found.digest != digest:
            raise SetupError(
                f"the files of the adapter {source!r} have changed since it was loaded: their digest is "
                f"{found.digest}, not {digest}. Load it again to serve the new ones",
                reason="ADAPTER_CHANGED",
            )
        # Back ends pad an adapter, but never beyond a slot of its own rank.
        size = LoraLimits(1, found.rank).slot_bytes(model.config)
        adapter = LoadedAdapter(digest, size, model.pack_adapter(weights))
        _log.info("read the adapter %s: rank %d, digest %s", source, found.rank, digest)
        return adapter
