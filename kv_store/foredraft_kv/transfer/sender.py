"""Serves this process's cached blocks and its transfer buffers to its peers."""

import asyncio
import itertools
import time
import uuid
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch

from foredraft.errors import ForedraftError, InvalidRequestError, SetupError, UnavailableError
from foredraft_common import rpc
from foredraft_kv.limits import PIECE_BYTES, SENDING_PIECES
from foredraft_kv.local_blocks import LocalBlocks
from foredraft_kv.metrics import KvMetrics
from foredraft_kv.storage import Piece
from foredraft_kv.streams import wait_for_steps
from foredraft_kv.transfer.buffers import TransferBuffers
from foredraft_kv.transfer.connector import Connector
from foredraft_kv.transfer.link import GLOO, NCCL, SENDER, Link
from foredraft_proto.internal import transfer_pb2, transfer_pb2_grpc

# A peer may hold one link of each transport.
_MAX_LINKS = 64


@dataclass
class _OpenLink:
    link: Link
    block_bytes: int
    probe: bool
    transfer_buffers: bool
    busy: bool = False
    transfer_ids: "itertools.count[int]" = field(default_factory=lambda: itertools.count(1))


def nccl_problem(senders: Sequence[str], receivers: Sequence[str]) -> str:
    """Why NCCL cannot join each of the GPUs to its counterpart, or empty."""
    if not all(senders) or len(senders) != len(receivers):
        return "the peer has no GPU for each of ours"
    shared = any(one == other for one, other in zip(senders, receivers, strict=True))
    return "the peer is on the same GPU" if shared else ""


class TransferService(transfer_pb2_grpc.TransferServiceServicer):
    NAME = transfer_pb2.DESCRIPTOR.services_by_name["TransferService"].full_name

    def __init__(
        self,
        local: LocalBlocks,
        connector: Connector,
        metrics: KvMetrics,
        enabled: Callable[[], bool],
        transfer_buffers: TransferBuffers | None = None,
    ) -> None:
        self._transfer_buffers = transfer_buffers or TransferBuffers()
        self.last_pulled_at = 0.0
        self._local = local
        self._connector = connector
        self._metrics = metrics
        self._enabled = enabled
        # Least recently used first.
        self._open_links: OrderedDict[str, _OpenLink] = OrderedDict()
        self._threads = ThreadPoolExecutor(SENDING_PIECES, "kv send")
        self._send_slots = asyncio.Semaphore(SENDING_PIECES)

    def add_to(self, server: rpc.Server) -> None:
        transfer_pb2_grpc.add_TransferServiceServicer_to_server(self, server.grpc)

    def close(self) -> None:
        for link_id in list(self._open_links):
            self._drop(link_id)
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def OpenLink(
        self, request: transfer_pb2.OpenLinkRequest, context: Any
    ) -> transfer_pb2.OpenLinkResponse:
        try:
            self._check_enabled()
            rpc.check_versions(request.versions)
            link = self._open(request)
        except ForedraftError as error:
            await rpc.abort(context, error)
        if len(self._open_links) >= _MAX_LINKS:
            self._drop(next(iter(self._open_links)))
        link_id = uuid.uuid4().hex
        self._open_links[link_id] = _OpenLink(
            link, request.block_bytes, request.probe, request.transfer_buffers
        )
        return transfer_pb2.OpenLinkResponse(link_id=link_id)

    def _open(self, request: transfer_pb2.OpenLinkRequest) -> Link:
        carries_blocks = not (request.probe or request.transfer_buffers)
        on_ranks = carries_blocks and self._connector.ranks is not None
        gpus = self._connector.gpus(on_ranks=on_ranks)
        ours = (self._local.storage.block_bytes, len(gpus) if on_ranks else 0)
        if carries_blocks and ours != (request.block_bytes, request.ranks):
            raise SetupError(
                f"blocks have {ours[0]} bytes on {ours[1]} ranks here, and {request.block_bytes} bytes on "
                f"{request.ranks} ranks there",
                reason="LAYOUT_MISMATCH",
            )
        if not carries_blocks and not 0 < request.block_bytes <= PIECE_BYTES:
            what = "a probe's blocks" if request.probe else "a transfer buffer's rows"
            raise InvalidRequestError(f"{what} may have 1 to {PIECE_BYTES} bytes")
        if request.gpus and (problem := nccl_problem(gpus, request.gpus)):
            raise UnavailableError(problem, reason="NO_NCCL")
        try:
            return self._connector.open(NCCL if request.gpus else GLOO, SENDER, on_ranks=on_ranks)
        except RuntimeError as error:
            raise UnavailableError(str(error), reason="NO_NCCL") from None

    async def Meet(self, request: transfer_pb2.MeetRequest, context: Any) -> transfer_pb2.MeetResponse:
        try:
            # On a thread, because a link on ranks has to ask them.
            entries, is_up = await asyncio.to_thread(
                self._find_link(request.link_id).link.meet, request.entries
            )
            return transfer_pb2.MeetResponse(up=is_up, entries=entries)
        except RuntimeError as error:
            self._drop(request.link_id)
            await rpc.abort(context, UnavailableError(str(error), reason="LINK_FAILED"))
        except ForedraftError as error:
            await rpc.abort(context, error)

    async def Find(self, request: transfer_pb2.FindRequest, context: Any) -> transfer_pb2.FindResponse:
        try:
            self._check_enabled()
        except ForedraftError as error:
            await rpc.abort(context, error)
        self.last_pulled_at = time.monotonic()
        return transfer_pb2.FindResponse(cached=[bool(self._local.pool.find(key)) for key in request.keys])

    # It writes instead of yielding: a generator that is cancelled during a write is never closed.
    async def Pull(self, request: transfer_pb2.PullRequest, context: Any) -> None:  # type: ignore[override]
        try:
            self._check_enabled()
            open_link = self._find_link(request.link_id)
        except ForedraftError as error:
            await rpc.abort(context, error)
        open_link.busy = True
        try:
            async with self._send_slots:
                await self._send(open_link, list(request.keys), context)
            open_link.busy = False
        except Exception as error:  # Whatever it was, the receiver must hear of it.
            await rpc.abort(context, UnavailableError(f"sending failed: {error}", reason="LINK_FAILED"))
        finally:
            self.last_pulled_at = time.monotonic()
            self._metrics.transfers.labels("out", "failed" if open_link.busy else "done").inc()
            if open_link.busy:
                # Its two ends may no longer agree on what is in flight.
                self._drop(request.link_id)

    async def _send(self, open_link: _OpenLink, keys: list[bytes], context: Any) -> None:
        loop = asyncio.get_running_loop()
        self.last_pulled_at = time.monotonic()
        data = await loop.run_in_executor(self._threads, self._stage, open_link, keys)
        transfer_id = next(open_link.transfer_ids)
        await context.write(transfer_pb2.PullResponse(transfer_id=transfer_id, blocks=len(data)))
        if len(data):
            await loop.run_in_executor(self._threads, open_link.link.send, data, transfer_id)
            self._metrics.moved("features" if open_link.transfer_buffers else "peer", "out", data.nbytes)

    def _stage(self, open_link: _OpenLink, keys: list[bytes]) -> Piece:
        keys = keys[: max(1, PIECE_BYTES // open_link.block_bytes)]
        if not (open_link.probe or open_link.transfer_buffers):
            return self._local.stage(keys)
        if open_link.probe:
            data = torch.zeros(
                len(keys), open_link.block_bytes, dtype=torch.uint8, device=self._connector.device
            )
        else:
            data = self._transfer_buffers.take(keys[0] if keys else b"", open_link.block_bytes)
        wait_for_steps(data.device)
        return data

    def _check_enabled(self) -> None:
        if not self._enabled():
            raise UnavailableError("transfer is switched off", reason="SWITCHED_OFF")

    def _find_link(self, link_id: str) -> _OpenLink:
        open_link = self._open_links.get(link_id)
        if open_link is None or open_link.busy or open_link.link.closed:
            raise InvalidRequestError("there is no such link, or it is in use", reason="UNKNOWN_LINK")
        self._open_links.move_to_end(link_id)
        open_link.link.used_at = time.monotonic()
        return open_link

    def _drop(self, link_id: str) -> None:
        if open_link := self._open_links.pop(link_id, None):
            open_link.link.close()
