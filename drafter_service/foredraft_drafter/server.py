"""Serves a draft model to any number of verifiers."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from foredraft import rpc
from foredraft.errors import ForedraftError, SetupError
from foredraft.worker import Worker, sender
from foredraft_drafter.draft_model import Batch, DraftModelProposer
from foredraft_drafter.streams import VerifierStream, read_effort
from foredraft_engine.member import MemberService, usable_cores
from foredraft_proto.internal import drafter_pb2, drafter_pb2_grpc
from foredraft_proto.v1 import generation_pb2

_log = logging.getLogger(__name__)
_GREETING_SECONDS = 10
# The share of a verifier's step spent working ahead. Later steps find little, take memory bandwidth from
# the verifier, and may still be running when it asks.
_AHEAD_SHARE = 0.7

_Reply = Callable[[drafter_pb2.DraftResponse | ForedraftError], object]


class _Desk:
    """Gathers the verifiers' messages and answers them together. Only the worker thread calls it."""

    def __init__(self, proposer: DraftModelProposer) -> None:
        self._proposer = proposer
        self._waiting: dict[VerifierStream, tuple[int, Batch, _Reply]] = {}
        self.streams: set[VerifierStream] = set()

    def receive(self, stream: VerifierStream, message: drafter_pb2.DraftRequest, reply: _Reply) -> None:
        if stream in self._waiting:
            # The verifier gave up on its batch. Answer it before its sessions change.
            self._answer()
        self.streams.add(stream)
        self._release(stream, list(message.released))
        try:
            requests = [stream.apply(update) for update in message.updates]
            if message.batch_id:
                self._waiting[stream] = message.batch_id, Batch(requests, read_effort(message.effort)), reply
            elif requests:
                self._proposer.read_ahead(requests)
                if stream.ahead and (next_up := [one for one in requests if one.max_depth > 0]):
                    stream.ahead = Batch(next_up, stream.ahead.effort)
        except ForedraftError as error:
            reply(error)

    def close(self, stream: VerifierStream) -> None:
        self._waiting.pop(stream, None)
        self.streams.discard(stream)
        self._release(stream, list(stream.sessions))

    def step(self) -> bool:
        if self._waiting:
            self._answer()
            return True
        now = time.monotonic()
        ahead = [stream.ahead for stream in self.streams if stream.ahead and now < stream.ahead_until]
        return self._proposer.catch_up() or self._proposer.work_ahead(ahead)

    def _release(self, stream: VerifierStream, session_ids: list[int]) -> None:
        for session_id in session_ids:
            if session := stream.sessions.pop(session_id, None):
                self._proposer.release(session[0])

    def _answer(self) -> None:
        waiting, self._waiting = self._waiting, {}
        answers = self._proposer.propose_batches([batch for _, batch, _ in waiting.values()])
        for (stream, (batch_id, batch, reply)), drafts in zip(waiting.items(), answers, strict=True):
            reply(drafter_pb2.DraftResponse(batch_id=batch_id, trees=[draft.to_proto() for draft in drafts]))
            stream.ahead = batch if stream.overlap else None
            stream.ahead_until = time.monotonic() + _AHEAD_SHARE * batch.effort.seconds


class _DrafterService(drafter_pb2_grpc.DrafterServiceServicer):
    NAME = drafter_pb2.DESCRIPTOR.services_by_name["DrafterService"].full_name

    def __init__(self, proposer: DraftModelProposer, overlap: bool) -> None:
        self._tokenizer_hash = proposer.runner.tokenizer_hash
        self._overlap = overlap
        self._desk = _Desk(proposer)
        self.worker = Worker(self._desk.step)

    def count_sessions(self) -> int:
        return sum(len(stream.sessions) for stream in self._desk.streams.copy())

    def _greet(self, greeting: drafter_pb2.Greeting) -> VerifierStream:
        rpc.check_versions(greeting.versions)
        if greeting.tokenizer_hash != self._tokenizer_hash:
            raise SetupError(
                "the drafter's tokenizer differs from the verifier's", reason="TOKENIZER_MISMATCH"
            )
        # On shared cores, working ahead would only slow the verifier down.
        return VerifierStream(self._overlap and usable_cores().isdisjoint(greeting.cores))

    async def Draft(
        self, request_iterator: AsyncIterator[drafter_pb2.DraftRequest], context: Any
    ) -> AsyncIterator[drafter_pb2.DraftResponse]:
        try:
            async with asyncio.timeout(_GREETING_SECONDS):
                stream = self._greet((await anext(request_iterator)).greeting)
        except (TimeoutError, StopAsyncIteration):
            await rpc.abort(context, SetupError("the stream did not open with a greeting"))
        except ForedraftError as error:
            _log.warning("refused a verifier: %s", error)
            await rpc.abort(context, error)

        replies: asyncio.Queue[drafter_pb2.DraftResponse | ForedraftError | None] = asyncio.Queue()
        reply = sender(replies)

        async def listen() -> None:
            try:
                async for message in request_iterator:
                    self.worker.post(partial(self._desk.receive, stream, message, reply))
            finally:
                replies.put_nowait(None)

        listener = asyncio.create_task(listen())
        try:
            yield drafter_pb2.DraftResponse(works_ahead=stream.overlap)
            while (item := await replies.get()) is not None:
                if isinstance(item, ForedraftError):
                    await rpc.abort(context, item)
                yield item
        finally:
            listener.cancel()
            self.worker.post(partial(self._desk.close, stream))


@asynccontextmanager
async def serve_drafter(
    proposer: DraftModelProposer, model: str, endpoint: rpc.Endpoint, *, overlap: bool = True
) -> AsyncIterator[str]:
    """Serves until the context is left. Yields the address."""
    service = _DrafterService(proposer, overlap)
    server = rpc.Server(endpoint, [service.NAME, MemberService.NAME])
    drafter_pb2_grpc.add_DrafterServiceServicer_to_server(service, server.grpc)
    role = generation_pb2.ROLE_DRAFTER
    MemberService(role, model, proposer.runner, proposer.pool, service.count_sessions).add_to(server)
    async with service.worker.running(), server.running():
        yield server.address
