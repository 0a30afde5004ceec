"""Pulls blocks or parcels from one peer, over a link made on demand."""

import threading
import time
from collections.abc import Sequence

import grpc
import torch

from foredraft import rpc
from foredraft.credentials import pod_metadata
from foredraft.errors import ForedraftError, UnavailableError
from foredraft.status import from_rpc_error
from foredraft_kv.transfer.link import DEADLINE_SECONDS, GLOO, NCCL, RECEIVER, Link, gpu_name
from foredraft_proto.internal import transfer_pb2, transfer_pb2_grpc

_MEET_PAUSE_SECONDS = 0.002


class Receiver:
    """Any thread may use it, and they take turns. Every failure is a ForedraftError that ends the link."""

    def __init__(
        self,
        address: str,
        block_bytes: int,
        host: str,
        device: torch.device,
        *,
        probe: bool = False,
        parcels: bool = False,
    ) -> None:
        """`host` is where this process's end of a link listens."""
        self._block_bytes = block_bytes
        self._host = host
        self._device = device
        self._probe = probe
        self._parcels = parcels
        self._channel = grpc.insecure_channel(address, options=rpc.CHANNEL_OPTIONS)
        self._stub = transfer_pb2_grpc.TransferServiceStub(self._channel)
        self._turn = threading.Lock()
        self._link: Link | None = None
        self._link_id = ""

    @property
    def transport(self) -> str | None:
        return self._link.transport if self._link else None

    def pull(self, keys: Sequence[bytes]) -> torch.Tensor:
        """Returns a staging buffer with the blocks of as many keys, from the first, as the peer has."""
        return self._pull(keys, len(keys))

    def pull_parcel(self, key: bytes, rows: int) -> torch.Tensor:
        """Returns up to that many rows, and none if the peer has no such parcel."""
        return self._pull([key], rows)

    def _pull(self, keys: Sequence[bytes], most: int) -> torch.Tensor:
        if not self._turn.acquire(timeout=DEADLINE_SECONDS):
            raise UnavailableError("the link is busy")
        try:
            try:
                return self._attempt(keys, most)
            except ForedraftError as error:
                # The peer has restarted, or has closed a link that was long idle.
                if error.reason != "UNKNOWN_LINK":
                    raise
                return self._attempt(keys, most)
        finally:
            self._turn.release()

    def close(self) -> None:
        self._channel.close()
        self._drop_link()

    def _attempt(self, keys: Sequence[bytes], most: int) -> torch.Tensor:
        try:
            return self._receive(self._link or self._open_link(), keys, most)
        except grpc.RpcError as failure:
            self._drop_link()
            raise from_rpc_error(failure) from None
        except (RuntimeError, ValueError, StopIteration) as error:
            self._drop_link()
            raise UnavailableError(f"the transfer failed: {error}", reason="LINK_FAILED") from None

    def _open_link(self) -> Link:
        deadline = time.monotonic() + DEADLINE_SECONDS
        request = transfer_pb2.OpenLinkRequest(
            versions=rpc.VERSIONS,
            block_bytes=self._block_bytes,
            gpu=gpu_name(self._device),
            probe=self._probe,
            parcels=self._parcels,
        )
        agreed = self._stub.OpenLink(request, timeout=DEADLINE_SECONDS, metadata=pod_metadata())
        if agreed.transport not in (GLOO, NCCL if request.gpu else GLOO):
            raise ValueError(f"this process cannot use {agreed.transport[:20]!r}")
        link = Link(agreed.transport, RECEIVER, self._host, self._device)
        self._link, self._link_id = link, agreed.link_id
        while True:
            meeting = transfer_pb2.MeetRequest(link_id=agreed.link_id, entries=link.entries())
            theirs = self._stub.Meet(meeting, timeout=deadline - time.monotonic(), metadata=pod_metadata())
            link.learn(theirs.entries)
            if link.is_up() and theirs.up:
                return link
            time.sleep(_MEET_PAUSE_SECONDS)

    def _receive(self, link: Link, keys: Sequence[bytes], most: int) -> torch.Tensor:
        call = self._stub.Pull(
            transfer_pb2.PullRequest(link_id=self._link_id, keys=keys),
            timeout=DEADLINE_SECONDS,
            metadata=pod_metadata(),
        )
        try:
            agreed = next(call)
            if not 0 <= agreed.blocks <= most:
                raise ValueError(f"{agreed.blocks} blocks were offered, and {most} asked for")
            staging = torch.empty(agreed.blocks, self._block_bytes, dtype=torch.uint8, device=link.device)
            try:
                work = link.receive(staging, agreed.transfer_id) if agreed.blocks else None
            except RuntimeError:
                # A sender that has already closed the link gives its reason on the control channel.
                next(call, None)
                raise
            # The control channel is heard first, because a sender that fails says so there at once.
            next(call, None)
            if work:
                link.finish(work)
            return staging
        finally:
            call.cancel()

    def _drop_link(self) -> None:
        link, self._link = self._link, None
        if link:
            link.close()
