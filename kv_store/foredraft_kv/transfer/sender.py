"""Serves this process's cached blocks and its parcels to its peers."""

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

from foredraft import rpc
from foredraft.errors import ForedraftError, InvalidRequestError, SetupError, UnavailableError
from foredraft_kv.limits import PIECE_BYTES, SENDING_PIECES
from foredraft_kv.local_blocks import LocalBlocks
from foredraft_kv.metrics import KvMetrics
from foredraft_kv.storage import Piece
from foredraft_kv.streams import wait_for_steps
from foredraft_kv.transfer.connector import Connector
from foredraft_kv.transfer.link import GLOO, NCCL, SENDER, Link
from foredraft_kv.transfer.parcels import Parcels
from foredraft_proto.internal import transfer_pb2, transfer_pb2_grpc

# A peer may hold one link of each transport.
_MAX_LINKS = 64


@dataclass
class _Outlet:
    link: Link
    block_bytes: int
    probe: bool
    parcels: bool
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
        parcels: Parcels | None = None,
    ) -> None:
        self._parcels = parcels or Parcels()
        self.last_pulled_at = 0.0
        self._local = local
        self._connector = connector
        self._metrics = metrics
        self._enabled = enabled
        # The longest unused first.
        self._outlets: OrderedDict[str, _Outlet] = OrderedDict()
        self._threads = ThreadPoolExecutor(SENDING_PIECES, "kv send")
        self._places = asyncio.Semaphore(SENDING_PIECES)

    def add_to(self, server: rpc.Server) -> None:
        transfer_pb2_grpc.add_TransferServiceServicer_to_server(self, server.grpc)

    def close(self) -> None:
        for link_id in list(self._outlets):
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
        if len(self._outlets) >= _MAX_LINKS:
            self._drop(next(iter(self._outlets)))
        link_id = uuid.uuid4().hex
        self._outlets[link_id] = _Outlet(link, request.block_bytes, request.probe, request.parcels)
        return transfer_pb2.OpenLinkResponse(link_id=link_id)

    def _open(self, request: transfer_pb2.OpenLinkRequest) -> Link:
        carries_blocks = not (request.probe or request.parcels)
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
            what = "a probe's blocks" if request.probe else "a parcel's rows"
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
            entries, is_up = await asyncio.to_thread(self._outlet(request.link_id).link.meet, request.entries)
            return transfer_pb2.MeetResponse(up=is_up, entries=entries)
        except RuntimeError as error:
            self._drop(request.link_id)
            await rpc.abort(context, UnavailableError(str(error), reason="LINK_FAILED"))
        except ForedraftError as error:
            await rpc.abort(context, error)

    # It writes instead of yielding: a generator that is cancelled during a write is never closed.
    async def Pull(self, request: transfer_pb2.PullRequest, context: Any) -> None:  # type: ignore[override]
        try:
            self._check_enabled()
            outlet = self._outlet(request.link_id)
        except ForedraftError as error:
            await rpc.abort(context, error)
        outlet.busy = True
        try:
            async with self._places:
                await self._send(outlet, list(request.keys), context)
            outlet.busy = False
        except Exception as error:  # Whatever it was, the receiver must hear of it.
            await rpc.abort(context, UnavailableError(f"sending failed: {error}", reason="LINK_FAILED"))
        finally:
            self.last_pulled_at = time.monotonic()
            self._metrics.transfers.labels("out", "failed" if outlet.busy else "done").inc()
            if outlet.busy:
                # Its two ends may no longer agree on what is in flight.
                self._drop(request.link_id)

    async def _send(self, outlet: _Outlet, keys: list[bytes], context: Any) -> None:
        loop = asyncio.get_running_loop()
        self.last_pulled_at = time.monotonic()
        data = await loop.run_in_executor(self._threads, self._stage, outlet, keys)
        transfer_id = next(outlet.transfer_ids)
        await context.write(transfer_pb2.PullResponse(transfer_id=transfer_id, blocks=len(data)))
        if len(data):
            await loop.run_in_executor(self._threads, outlet.link.send, data, transfer_id)
            self._metrics.moved("features" if outlet.parcels else "peer", "out", data.nbytes)

    def _stage(self, outlet: _Outlet, keys: list[bytes]) -> Piece:
        keys = keys[: max(1, PIECE_BYTES // outlet.block_bytes)]
        if not (outlet.probe or outlet.parcels):
            return self._local.stage(keys)
        if outlet.probe:
            data = torch.zeros(
                len(keys), outlet.block_bytes, dtype=torch.uint8, device=self._connector.device
            )
        else:
            data = self._parcels.take(keys[0] if keys else b"", outlet.block_bytes)
        wait_for_steps(data.device)
        return data

    def _check_enabled(self) -> None:
        if not self._enabled():
            raise UnavailableError("transfer is switched off", reason="SWITCHED_OFF")

    def _outlet(self, link_id: str) -> _Outlet:
        outlet = self._outlets.get(link_id)
        if outlet is None or outlet.busy or outlet.link.closed:
            raise InvalidRequestError("there is no such link, or it is in use", reason="UNKNOWN_LINK")
        self._outlets.move_to_end(link_id)
        outlet.link.used_at = time.monotonic()
        return outlet

    def _drop(self, link_id: str) -> None:
        if outlet := self._outlets.pop(link_id, None):
            outlet.link.close()
