"""The peers that this process has pulled from lately, and how that went."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from foredraft.errors import ForedraftError
from foredraft_kv.costs import FetchCost
from foredraft_kv.fetcher import Source
from foredraft_kv.limits import PIECE_BYTES
from foredraft_kv.metrics import KvMetrics
from foredraft_kv.storage import BlockStorage, Piece
from foredraft_kv.transfer.connector import Connector
from foredraft_kv.transfer.receiver import Receiver

_log = logging.getLogger(__name__)
_MAX_PEERS = 32
# The backoff after a failure, so that a hung peer costs one timeout and not one for each request.
_BACKOFF_SECONDS = 3.0


@dataclass
class _Peer:
    address: str
    receiver: Receiver
    pace: FetchCost = field(default_factory=FetchCost)
    retry_at: float = 0.0


class Peers:
    def __init__(self, storage: BlockStorage, connector: Connector, metrics: KvMetrics) -> None:
        self._storage = storage
        self._connector = connector
        self._metrics = metrics
        # Least recently used first.
        self._peers: OrderedDict[str, _Peer] = OrderedDict()

    def source(self, address: str, *, always: bool) -> Source:
        """One thread makes every call."""
        if address not in self._peers:
            if len(self._peers) >= _MAX_PEERS:
                _, oldest = self._peers.popitem(last=False)
                threading.Thread(target=oldest.receiver.close, daemon=True).start()
            receiver = Receiver(address, self._storage.block_bytes, self._connector)
            self._peers[address] = _Peer(address, receiver)
        self._peers.move_to_end(address)
        peer = self._peers[address]
        return Source(
            "peer", partial(self._read, peer), partial(self._find, peer), peer.pace, PIECE_BYTES, always
        )

    def close(self) -> None:
        for peer in self._peers.values():
            peer.receiver.close()

    def _read(self, peer: _Peer, keys: Sequence[bytes]) -> Piece:
        if time.monotonic() >= peer.retry_at:
            try:
                data = peer.receiver.pull(keys)
            except ForedraftError as error:
                self._back_off(peer, error)
            else:
                self._metrics.transfers.labels("in", "done").inc()
                return data
        return torch.empty(0, self._storage.block_bytes, dtype=torch.uint8)

    def _find(self, peer: _Peer, keys: Sequence[bytes]) -> Sequence[bool]:
        if time.monotonic() >= peer.retry_at:
            try:
                return peer.receiver.find(keys)
            except ForedraftError as error:
                self._back_off(peer, error)
        return [False] * len(keys)

    def _back_off(self, peer: _Peer, error: ForedraftError) -> None:
        peer.retry_at = time.monotonic() + _BACKOFF_SECONDS
        self._metrics.transfers.labels("in", "failed").inc()
        _log.warning("could not pull blocks from %s: %s", peer.address, error)
