"""Shares one pod's KV blocks with the cluster, through Redis and transfers between peers."""

from collections.abc import Callable, Sequence
from functools import partial

from prometheus_client import CollectorRegistry

from foredraft_common.redis_link import RedisLink
from foredraft_common.switches import REDIS, TRANSFER, Switches
from foredraft_common.telemetry import gauge
from foredraft_kv.costs import FetchCost, PrefillCost
from foredraft_kv.fetcher import Fetch, PrefixFetcher, Source
from foredraft_kv.local_blocks import LocalBlocks
from foredraft_kv.metrics import KvMetrics
from foredraft_kv.redis_tier import RedisTier
from foredraft_kv.redis_writer import RedisWriter
from foredraft_kv.saving_points import NO_ANCHORS, Anchors
from foredraft_kv.transfer.buffers import TransferBuffers
from foredraft_kv.transfer.connector import Connector, RankStorage
from foredraft_kv.transfer.peers import Peers
from foredraft_kv.transfer.sender import TransferService

_REDIS_PIECE_BYTES = 8 << 20
_CLOSE_SECONDS = 2


class Exchange:
    def __init__(
        self,
        local: LocalBlocks,
        prefill: PrefillCost,
        *,
        post: Callable[[Callable[[], None]], None],
        host: str,
        redis: RedisLink | None,
        switches: Switches,
        registry: CollectorRegistry,
        transfer_buffers: TransferBuffers | None = None,
    ) -> None:
        """`post` hands a call to the thread that runs the steps. Links listen on `host`."""
        metrics = KvMetrics(registry)
        storage = local.storage
        self.connector = Connector(
            host, storage.device, storage if isinstance(storage, RankStorage) else None
        )
        self.service = TransferService(
            local, self.connector, metrics, partial(switches.is_on, TRANSFER), transfer_buffers
        )
        self._switches = switches
        self._fetcher = PrefixFetcher(local, prefill, post, metrics)
        self._peers = Peers(storage, self.connector, metrics)
        self._redis = redis
        self._redis_sources: list[Source] = []
        self._writer: RedisWriter | None = None
        if redis:
            tier = RedisTier(redis, local.storage.block_bytes)
            self._redis_sources = [Source("redis", tier.read, tier.find, FetchCost(), _REDIS_PIECE_BYTES)]
            self._writer = RedisWriter(tier, local, metrics, lambda: self.uses_redis)
            local.pool.on_offload = self._writer.offer
        gauge(registry, "foredraft_redis_backlog_blocks", "Blocks yet to be copied.", lambda: self.backlog)

    @property
    def uses_redis(self) -> bool:
        return self._redis is not None and self._switches.is_on(REDIS) and self._redis.is_up

    @property
    def backlog(self) -> int:
        return self._writer.backlog if self._writer else 0

    def fetch(
        self,
        keys: Sequence[bytes],
        peer: str,
        *,
        handover: bool = False,
        has_tail: bool = False,
        tokens: Sequence[int] = (),
        anchors: Anchors = NO_ANCHORS,
    ) -> Fetch | None:
        """Starts to fetch a prefix, which `peer` may have. Returns None if there is nothing to wait for.

        `keys` come from `chain_keys`. `has_tail` says that the last one is of a block that is not whole.
        `tokens` and `anchors` let it find the recurrent states that answers left within a block.
        """
        sources = []
        if peer and self._switches.is_on(TRANSFER):
            sources.append(self._peers.source(peer, always=handover))
        if self.uses_redis:
            sources += self._redis_sources
        return self._fetcher.start(keys, sources, has_tail=has_tail, tokens=tokens, anchors=anchors)

    def close(self) -> None:
        self._fetcher.close()
        self._peers.close()
        self.service.close()
        if self._writer:
            self._writer.close(_CLOSE_SECONDS)
