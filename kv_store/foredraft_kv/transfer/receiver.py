"""Pulls blocks or transfer buffers from one peer, over links made on demand."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import grpc
import torch

from foredraft.errors import ForedraftError, UnavailableError
from foredraft.status import from_rpc_error
from foredraft_common import rpc
from foredraft_common.authentication import pod_metadata
from foredraft_common.pod_channels import open_pod_channel, pod_pem
from foredraft_kv.storage import Piece
from foredraft_kv.streams import record_on_step_stream
from foredraft_kv.transfer.connector import Connector
from foredraft_kv.transfer.link import CONNECT_SECONDS, DEADLINE_SECONDS, GLOO, NCCL, RECEIVER, Link
from foredraft_proto.internal import transfer_pb2, transfer_pb2_grpc

_log = logging.getLogger(__name__)
_RENDEZVOUS_POLL_SECONDS = {GLOO: 0.002, NCCL: 0.02}
_NCCL_RETRY_SECONDS = 300


@dataclass(frozen=True)
class _Connection:
    link: Link
    link_id: str


@contextmanager
def _closing_on_failure(link: Link) -> Iterator[None]:
    """After a failure the two ends may no longer agree on what is in flight."""
    try:
        yield
    except BaseException:
        link.close()
        raise


@contextmanager
def _as_foredraft_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as failure:
        raise from_rpc_error(failure) from None
    except (RuntimeError, ValueError, StopIteration) as error:
        raise UnavailableError(f"the transfer failed: {error}", reason="LINK_FAILED") from None


class Receiver:
    """Any thread may use it, one pull at a time. Every failure is a ForedraftError that ends the link.

    NCCL takes seconds to connect, if it can at all. So it does that in the background, and until it has,
    pieces come over Gloo.
    """

    def __init__(
        self,
        address: str,
        block_bytes: int,
        connector: Connector,
        *,
        probe: bool = False,
        transfer_buffers: bool = False,
    ) -> None:
        self._address = address
        self._block_bytes = block_bytes
        self._connector = connector
        self._probe = probe
        self._transfer_buffers = transfer_buffers
        self._on_ranks = connector.ranks is not None and not (probe or transfer_buffers)
        self._gpus = connector.gpus(on_ranks=self._on_ranks)
        self._open_channel()
        self._lock = threading.Lock()
        self._connections: dict[str, _Connection] = {}
        self._connecting: threading.Thread | None = None
        self._nccl_retry_at = 0.0
        self._closed = False
        self.nccl_problem = ""

    @property
    def transport(self) -> str | None:
        """What the next pull would use, if there is a link."""
        return next(filter(self._open_connection, (NCCL, GLOO)), None)

    def pull(self, keys: Sequence[bytes]) -> Piece:
        """Returns a staging buffer with the blocks of as many keys, from the first, as the peer has."""
        return self._pull(keys, len(keys))

    def find(self, keys: Sequence[bytes]) -> Sequence[bool]:
        """Says of each key whether the peer has its block. It needs no link."""
        request = transfer_pb2.FindRequest(keys=keys)
        with self._turn(), _as_foredraft_errors():
            return self._stub.Find(request, timeout=DEADLINE_SECONDS, metadata=pod_metadata()).cached

    def pull_transfer_buffer(self, key: bytes, rows: int) -> torch.Tensor:
        """Returns up to that many rows, and none if the peer has no such transfer buffer."""
        piece = self._pull([key], rows)
        assert isinstance(piece, torch.Tensor)
        record_on_step_stream(piece)
        return piece

    def wait_for_nccl(self) -> None:
        """Waits until the attempt that an earlier pull began, if it did, has ended."""
        if self._connecting:
            self._connecting.join(CONNECT_SECONDS[NCCL] + 2 * DEADLINE_SECONDS)

    def close(self) -> None:
        self._closed = True
        self._channel.close()
        for connection in self._connections.copy().values():
            connection.link.close()

    def _open_channel(self) -> None:
        self._pem = pod_pem()
        self._channel = open_pod_channel(self._address)
        self._stub = transfer_pb2_grpc.TransferServiceStub(self._channel)

    def _renew_channel(self) -> None:
        """Takes up a new certificate. The links go on, since they do not depend on the channel."""
        in_use = self._connecting and self._connecting.is_alive()
        if pod_pem() is not self._pem and not in_use and not self._closed:
            self._channel.close()
            self._open_channel()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if not self._lock.acquire(timeout=DEADLINE_SECONDS):
            raise UnavailableError("the link is busy")
        try:
            self._renew_channel()
            yield
        finally:
            self._lock.release()

    def _pull(self, keys: Sequence[bytes], max_blocks: int) -> Piece:
        with self._turn():
            for _ in (NCCL, GLOO):
                try:
                    return self._attempt(keys, max_blocks)
                except ForedraftError as error:
                    # The peer has restarted, or has closed a link that was long idle.
                    if error.reason != "UNKNOWN_LINK":
                        raise
            return self._attempt(keys, max_blocks)

    def _attempt(self, keys: Sequence[bytes], max_blocks: int) -> Piece:
        with _as_foredraft_errors():
            connection = self._open_connection(NCCL) or self._open_connection(GLOO) or self._connect(GLOO)
        try:
            with _as_foredraft_errors(), _closing_on_failure(connection.link):
                piece = self._receive(connection, keys, max_blocks)
        except ForedraftError as error:
            if connection.link.transport == NCCL and error.reason != "UNKNOWN_LINK":
                self._give_up_nccl(error)
            raise
        if connection.link.transport == GLOO:
            self._start_nccl()
        return piece

    def _open_connection(self, transport: str) -> _Connection | None:
        connection = self._connections.get(transport)
        return connection if connection and not connection.link.closed else None

    def _start_nccl(self) -> None:
        in_progress = (self._connecting and self._connecting.is_alive()) or self._open_connection(NCCL)
        if all(self._gpus) and not in_progress and time.monotonic() >= self._nccl_retry_at:
            self._connecting = threading.Thread(target=self._connect_nccl, name="kv link nccl", daemon=True)
            self._connecting.start()

    def _connect_nccl(self) -> None:
        try:
            with _as_foredraft_errors():
                self._connect(NCCL)
        except ForedraftError as error:
            self._give_up_nccl(error)
        else:
            self.nccl_problem = ""
            _log.info("pulling from %s over NCCL", self._address)

    def _give_up_nccl(self, error: ForedraftError) -> None:
        self._nccl_retry_at = time.monotonic() + _NCCL_RETRY_SECONDS
        if not self.nccl_problem and not self._closed:
            level = logging.INFO if error.reason == "NO_NCCL" else logging.WARNING
            _log.log(level, "pulling from %s over Gloo, not NCCL: %s", self._address, error)
        self.nccl_problem = str(error)

    def _connect(self, transport: str) -> _Connection:
        deadline = time.monotonic() + CONNECT_SECONDS[transport]
        request = transfer_pb2.OpenLinkRequest(
            versions=rpc.VERSIONS,
            block_bytes=self._block_bytes,
            gpus=self._gpus if transport == NCCL else (),
            probe=self._probe,
            transfer_buffers=self._transfer_buffers,
            ranks=len(self._gpus) if self._on_ranks else 0,
        )
        # This end first, so that the peer spends nothing on a link for which there is no room here.
        link = self._connector.open(transport, RECEIVER, on_ranks=self._on_ranks)
        with _closing_on_failure(link):
            agreed = self._stub.OpenLink(request, timeout=DEADLINE_SECONDS, metadata=pod_metadata())
            theirs = transfer_pb2.MeetResponse()
            while True:
                entries, is_up = link.meet(theirs.entries)
                if is_up and theirs.up:
                    break
                rendezvous = transfer_pb2.MeetRequest(link_id=agreed.link_id, entries=entries)
                left = deadline - time.monotonic()
                theirs = self._stub.Meet(rendezvous, timeout=left, metadata=pod_metadata())
                time.sleep(_RENDEZVOUS_POLL_SECONDS[transport])
            connection = self._connections[transport] = _Connection(link, agreed.link_id)
            if self._closed:
                raise RuntimeError("the receiver is closed")
        return connection

    def _receive(self, connection: _Connection, keys: Sequence[bytes], max_blocks: int) -> Piece:
        connection.link.used_at = time.monotonic()
        call = self._stub.Pull(
            transfer_pb2.PullRequest(link_id=connection.link_id, keys=keys),
            timeout=DEADLINE_SECONDS,
            metadata=pod_metadata(),
        )
        try:
            agreed = next(call)
            if not 0 <= agreed.blocks <= max_blocks:
                raise ValueError(f"{agreed.blocks} blocks were offered, and {max_blocks} asked for")
            wait = None
            try:
                if agreed.blocks:
                    wait = connection.link.receive(agreed.blocks, self._block_bytes, agreed.transfer_id)
            except RuntimeError:
                # A sender that has already closed the link gives its reason on the control channel.
                next(call, None)
                raise
            # The control channel is read first, because a sender that fails reports it there at once.
            next(call, None)
            return wait() if wait else torch.empty(0, self._block_bytes, dtype=torch.uint8)
        finally:
            call.cancel()
