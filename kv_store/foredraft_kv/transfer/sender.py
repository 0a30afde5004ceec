"""Serves this process's cached blocks and its parcels to its peers."""

import asyncio
import itertools
import time
import uuid
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch

from foredraft import rpc
from foredraft.errors import ForedraftError, InvalidRequestError, SetupError, UnavailableError
from foredraft_kv.local_blocks import LocalBlocks
from foredraft_kv.metrics import KvMetrics
from foredraft_kv.transfer.link import PIECE_BYTES, SENDER, Link, choose_transport, gpu_name
from foredraft_kv.transfer.parcels import Parcels
from foredraft_proto.internal import transfer_pb2, transfer_pb2_grpc

_MAX_LINKS = 32
# Also bounds the staging buffers.
_THREADS = 4


@dataclass
class _Outlet:
    link: Link
    block_bytes: int
    probe: bool
    parcels: bool
    busy: bool = False
    transfer_ids: "itertools.count[int]" = field(default_factory=lambda: itertools.count(1))


class TransferService(transfer_pb2_grpc.TransferServiceServicer):
    NAME = transfer_pb2.DESCRIPTOR.services_by_name["TransferService"].full_name

    def __init__(
        self,
        local: LocalBlocks,
        host: str,
        metrics: KvMetrics,
        enabled: Callable[[], bool],
        parcels: Parcels | None = None,
    ) -> None:
        self._parcels = parcels or Parcels()
        self.last_pulled_at = 0.0
        self._local = local
        self._host = host
        self._metrics = metrics
        self._enabled = enabled
        # The longest unused first.
        self._outlets: OrderedDict[str, _Outlet] = OrderedDict()
        self._threads = ThreadPoolExecutor(_THREADS, "kv send")
        self._places = asyncio.Semaphore(_THREADS)

    def add_to(self, server: rpc.Server) -> None:
        transfer_pb2_grpc.add_TransferServiceServicer_to_server(self, server.grpc)

    def close(self) -> None:
        for link_id in list(self._outlets):
            self._drop(link_id)
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def OpenLink(
        self, request: transfer_pb2.OpenLinkRequest, context: Any
    ) -> transfer_pb2.OpenLinkResponse:
        storage = self._local.storage
        try:
            self._check_enabled()
            rpc.check_versions(request.versions)
            if request.probe or request.parcels:
                if not 0 < request.block_bytes <= PIECE_BYTES:
                    what = "a probe's blocks" if request.probe else "a parcel's rows"
                    raise InvalidRequestError(f"{what} may have 1 to {PIECE_BYTES} bytes")
            elif request.block_bytes != storage.block_bytes:
                raise SetupError(
                    f"blocks have {storage.block_bytes} bytes here and {request.block_bytes} there",
                    reason="LAYOUT_MISMATCH",
                )
        except ForedraftError as error:
            await rpc.abort(context, error)
        if len(self._outlets) >= _MAX_LINKS:
            self._drop(next(iter(self._outlets)))
        link_id, transport = uuid.uuid4().hex, choose_transport(gpu_name(storage.device), request.gpu)
        link = Link(transport, SENDER, self._host, storage.device)
        self._outlets[link_id] = _Outlet(link, request.block_bytes, request.probe, request.parcels)
        return transfer_pb2.OpenLinkResponse(link_id=link_id, transport=transport)

    async def Meet(self, request: transfer_pb2.MeetRequest, context: Any) -> transfer_pb2.MeetResponse:
        try:
            link = self._outlet(request.link_id).link
            link.learn(request.entries)
            return transfer_pb2.MeetResponse(up=link.is_up(), entries=link.entries())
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
        keys = keys[: max(1, PIECE_BYTES // outlet.block_bytes)]
        if outlet.probe:
            data = torch.zeros(len(keys), outlet.block_bytes, dtype=torch.uint8, device=outlet.link.device)
        elif outlet.parcels:
            data = self._parcels.take(keys[0] if keys else b"", outlet.block_bytes)
        else:
            data = await loop.run_in_executor(self._threads, self._local.copy_out, keys)
        transfer_id = next(outlet.transfer_ids)
        await context.write(transfer_pb2.PullResponse(transfer_id=transfer_id, blocks=len(data)))
        if len(data):
            await loop.run_in_executor(self._threads, outlet.link.send, data, transfer_id)
            self._metrics.moved("features" if outlet.parcels else "peer", "out", data.nbytes)

    def _check_enabled(self) -> None:
        if not self._enabled():
            raise UnavailableError("transfer is switched off", reason="SWITCHED_OFF")

    def _outlet(self, link_id: str) -> _Outlet:
        outlet = self._outlets.get(link_id)
        if outlet is None or outlet.busy:
            raise InvalidRequestError("there is no such link, or it is in use", reason="UNKNOWN_LINK")
        self._outlets.move_to_end(link_id)
        return outlet

    def _drop(self, link_id: str) -> None:
        if outlet := self._outlets.pop(link_id, None):
            outlet.link.close()
