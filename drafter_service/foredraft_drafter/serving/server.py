"""Serves a draft model to any number of verifiers."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry

from foredraft.errors import ForedraftError, SetupError
from foredraft_common import rpc
from foredraft_common.lifecycle import Service
from foredraft_common.settings import PodSettings
from foredraft_common.worker import Worker, sender
from foredraft_drafter.draft_model.proposer import DraftModelProposer
from foredraft_drafter.serving.hidden_state_drafter import HiddenStateDrafter
from foredraft_drafter.serving.hidden_state_scheduler import HiddenStateDraftScheduler
from foredraft_drafter.serving.model_scheduler import ModelDraftScheduler
from foredraft_drafter.serving.scheduler import DraftScheduler
from foredraft_drafter.serving.streams import Reply, VerifierStream
from foredraft_engine.member import usable_cores
from foredraft_engine.pod import Pod
from foredraft_kv.groups import gpu_name
from foredraft_proto.internal import drafter_pb2, drafter_pb2_grpc, member_pb2
from foredraft_proto.v1 import generation_pb2

_log = logging.getLogger(__name__)
_HANDSHAKE_SECONDS = 10

Drafter = DraftModelProposer | HiddenStateDrafter


def can_draft_ahead(gpu: str, verifier: drafter_pb2.Handshake) -> bool:
    """On a shared GPU or shared cores, working ahead would only slow the verifier down."""
    cores = usable_cores()
    if gpu and verifier.gpus:
        # Each process then keeps just one core busy, queueing work for its GPU.
        return gpu not in verifier.gpus and len(cores.union(verifier.cores)) > len(verifier.gpus) + 1
    return cores.isdisjoint(verifier.cores)


class _DrafterService(drafter_pb2_grpc.DrafterServiceServicer):
    NAME = drafter_pb2.DESCRIPTOR.services_by_name["DrafterService"].full_name

    def __init__(
        self, drafter: Drafter, endpoint: rpc.Endpoint, settings: PodSettings, overlap: bool
    ) -> None:
        self._tokenizer_hash = drafter.runner.tokenizer_hash
        self._overlap = overlap
        self._gpu = gpu_name(drafter.runner.storage.device)
        self.worker = Worker(lambda: self._scheduler.step())
        registry = CollectorRegistry()
        self.pod = Pod(drafter, self.worker, endpoint, self.NAME, settings, registry)
        self._scheduler: DraftScheduler = (
            HiddenStateDraftScheduler(
                drafter.proposer,
                drafter.state_format,
                self.pod.exchange.connector,
                self.worker.post,
                registry,
            )
            if isinstance(drafter, HiddenStateDrafter)
            else ModelDraftScheduler(drafter, self.pod.exchange.fetch, self.worker.post, registry)
        )

    @property
    def is_idle(self) -> bool:
        return not self._scheduler.count_sessions()

    def add_state(self, description: member_pb2.DescribeResponse) -> None:
        description.member.running = self._scheduler.count_sessions()
        description.load.totals.CopyFrom(self._scheduler.totals)

    def _shake_hands(self, handshake: drafter_pb2.Handshake, reply: Reply) -> VerifierStream:
        rpc.check_versions(handshake.versions)
        if handshake.tokenizer_hash != self._tokenizer_hash:
            raise SetupError(
                "the drafter's tokenizer differs from the verifier's", reason="TOKENIZER_MISMATCH"
            )
        return VerifierStream(self._overlap and can_draft_ahead(self._gpu, handshake), reply)

    async def Draft(
        self, request_iterator: AsyncIterator[drafter_pb2.DraftRequest], context: Any
    ) -> AsyncIterator[drafter_pb2.DraftResponse]:
        replies: asyncio.Queue[drafter_pb2.DraftResponse | ForedraftError | None] = asyncio.Queue()
        try:
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                handshake = (await anext(request_iterator)).handshake
            stream = self._shake_hands(handshake, sender(replies))
            handshake_response = self._scheduler.answer_handshake(stream, handshake)
        except (TimeoutError, StopAsyncIteration):
            await rpc.abort(context, SetupError("the stream did not open with a handshake"))
        except ForedraftError as error:
            _log.warning("refused a verifier: %s", error)
            await rpc.abort(context, error)

        async def listen() -> None:
            try:
                async for message in request_iterator:
                    self.worker.post(partial(self._scheduler.receive, stream, message))
                    if message.batch_id and not message.ahead:
                        self._scheduler.interrupt()
            finally:
                replies.put_nowait(None)

        listener = asyncio.create_task(listen())
        try:
            yield handshake_response
            while (item := await replies.get()) is not None:
                if isinstance(item, ForedraftError):
                    await rpc.abort(context, item)
                yield item
        finally:
            listener.cancel()
            self.worker.post(partial(self._scheduler.close, stream))


@asynccontextmanager
async def serve_drafter(
    drafter: Drafter,
    model: str,
    endpoint: rpc.Endpoint,
    settings: PodSettings,
    *,
    overlap: bool = True,
) -> AsyncIterator[Service]:
    """Serves until the context is left."""
    service = _DrafterService(drafter, endpoint, settings, overlap)
    drafter_pb2_grpc.add_DrafterServiceServicer_to_server(service, service.pod.server.grpc)
    async with service.pod.running(generation_pb2.ROLE_DRAFTER, model, service) as running:
        yield running
