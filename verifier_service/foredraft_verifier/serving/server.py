"""Serves a verifier to routers."""

import asyncio
import logging
import time
import uuid
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from foredraft import rpc
from foredraft.errors import ForedraftError, InvalidRequestError, OverloadedError, UnavailableError, aborted
from foredraft.fair_share import has_room
from foredraft.grammars import Grammars
from foredraft.lifecycle import Service
from foredraft.settings import PodSettings
from foredraft.switches import SPECULATION
from foredraft.telemetry import about, gauge
from foredraft.tracing import Span
from foredraft.worker import Worker, sender
from foredraft_engine.pod import Pod
from foredraft_kv import blocks_for
from foredraft_kv.keys import chain_keys, reusable_length, root_key
from foredraft_kv.transfer.buffers import TransferBuffers
from foredraft_proto.internal import member_pb2, verifier_pb2, verifier_pb2_grpc
from foredraft_proto.v1 import generation_pb2
from foredraft_verifier.scheduling.request import Request, StepOutput
from foredraft_verifier.serving.messages import read_constraint, read_request, to_response
from foredraft_verifier.verifier import Verifier

_log = logging.getLogger(__name__)
_CANCELLED_IDS_KEPT = 1024
# How long a choice that was handed over keeps this process up.
_HANDOVER_SECONDS = 180

_Event = StepOutput | verifier_pb2.Handover | ForedraftError


@dataclass(frozen=True)
class _Call:
    request: Request
    # Any thread may call it.
    send: Callable[[_Event], object]


def _cancellation() -> ForedraftError:
    return aborted("an operator cancelled the request", "CANCELLED_BY_OPERATOR")


class _VerifierService(verifier_pb2_grpc.VerifierServiceServicer):
    NAME = verifier_pb2.DESCRIPTOR.services_by_name["VerifierService"].full_name

    def __init__(
        self, verifier: Verifier, grammars: Grammars, pod: Pod, max_requests: int, prefill_only: bool
    ) -> None:
        self._verifier = verifier
        self._grammars = grammars
        self._pod = pod
        self._post = pod.worker.post
        self._max_requests = max_requests
        self._prefill_only = prefill_only
        self._batch_slots = min(max_requests, verifier.max_running, verifier.scheduler.step_tokens)
        self._calls: dict[str, _Call] = {}
        self._calls_by_tenant: Counter[str] = Counter()
        self._fetching = self._generated = self._accepted = 0
        # A cancelled choice may be on its way here from another verifier.
        self._cancelled: deque[str] = deque(maxlen=_CANCELLED_IDS_KEPT)

    @property
    def is_idle(self) -> bool:
        return not self._calls

    @property
    def queued(self) -> int:
        return self._verifier.scheduler.queued + self._fetching

    @property
    def kv_blocks_wanted(self) -> int:
        requests = (call.request for call in self._calls.copy().values())
        slots_wanted = self._verifier.scheduler.slots_wanted
        unplaced = sum(blocks_for(slots_wanted(one)) for one in requests if one.cached_tokens is None)
        return self._verifier.pool.used + unplaced

    def add_state(self, description: member_pb2.DescribeResponse) -> None:
        description.prefill_only, description.max_requests = self._prefill_only, self._max_requests
        if budget := self._verifier.runner.budget:
            description.compacts_after = budget.limit
        member = description.member
        member.running, member.queued = len(self._verifier.scheduler) + self._fetching, self.queued
        member.generated_tokens, member.accepted_tokens = self._generated, self._accepted
        load = description.load
        load.totals.CopyFrom(self._verifier.metrics.load.totals)
        load.backlog_tokens, load.batch_slots = self._verifier.scheduler.backlog, self._batch_slots
        load.kv_blocks_wanted = self.kv_blocks_wanted

    def _check_room(self, message: verifier_pb2.DecodeRequest) -> None:
        if message.request_id in self._cancelled:
            raise _cancellation()
        if message.call_id in self._calls:
            raise InvalidRequestError("the call id is in use", field="call_id")
        if self._pod.failure:
            raise UnavailableError(f"the verifier has failed: {self._pod.failure}", reason="VERIFIER_FAILED")
        if self._pod.draining and not message.moved:
            raise UnavailableError("the verifier is draining", reason="DRAINING")
        # An answer under way comes before a new one, and batch work leaves room for the rest.
        limit = self._max_requests * (2 if message.moved else 0.5 if message.batch else 1)
        if len(self._calls) >= 2 * self._max_requests or not has_room(
            self._calls_by_tenant, message.tenant, 1, limit
        ):
            raise OverloadedError(f"the verifier already holds its limit of {self._max_requests} requests")

    # It writes instead of yielding: a generator that is cancelled during a write is never closed.
    async def Decode(self, request: verifier_pb2.DecodeRequest, context: Any) -> None:  # type: ignore[override]
        # Bounded by max_tokens, so a slow reader holds up nobody.
        events: asyncio.Queue[_Event] = asyncio.Queue()
        send = sender(events)
        try:
            call = _Call(read_request(request, self._verifier.runner, send), send)
            self._check_room(request)
        except ForedraftError as error:
            _log.info("request refused", extra=about(request.request_id, reason=error.reason))
            await rpc.abort(context, error)
        if request.prefill_only:
            call.request.on_prefilled = lambda computed: send(verifier_pb2.Handover(computed=computed))

        call_id = request.call_id or uuid.uuid4().hex
        self._calls[call_id] = call
        self._calls_by_tenant[request.tenant] += 1
        span = Span("decode", request.traceparent)
        call.request.traceparent = span.traceparent
        try:
            if request.grammar:
                await self._constrain(call.request, request.grammar, context)
            await context.write(verifier_pb2.DecodeResponse())
            await self._fetch_prefix(call.request, request.kv_source)
            self._post(partial(self._verifier.add, call.request))
            if request.HasField("handover"):
                self._verifier.metrics.handovers.labels("in").inc()
                await context.write(verifier_pb2.DecodeResponse(taken_over=True))
            await self._relay(events, request.HasField("logprobs"), context)
        finally:
            span.end(
                tokens=call.request.seq_data.output_length, cached_tokens=call.request.cached_tokens or 0
            )
            del self._calls[call_id]
            self._calls_by_tenant[request.tenant] -= 1
            self._post(partial(self._verifier.remove, call.request))

    async def _constrain(self, request: Request, grammar: str, context: Any) -> None:
        runner, threads = self._verifier.runner, self._verifier.mask_threads
        try:
            request.constraint = await self._grammars.run(
                request.tenant,
                partial(read_constraint, grammar, request, runner, self._grammars, threads),
                grammar,
            )
        except ForedraftError as error:
            await rpc.abort(context, error)

    async def _fetch_prefix(self, request: Request, peer: str) -> None:
        tokens, handover = request.seq_data.tokens, request.interruption == "handover"
        length = request.computed_before if handover else 0
        if length >= (limit := self._verifier.scheduler.slot_limit):
            length = 0
        root = root_key(self._verifier.runner.fingerprint, request.seq_data.cache_scope)
        keys = chain_keys(root, tokens[: length or reusable_length(min(request.reusable + 1, limit))])
        if fetch := self._pod.exchange.fetch(keys, peer, handover=handover):
            self._fetching += 1
            try:
                await asyncio.wait(
                    [asyncio.wrap_future(fetch.done)], timeout=fetch.deadline - time.monotonic()
                )
            finally:
                self._fetching -= 1

    async def _relay(self, events: asyncio.Queue[_Event], with_logprobs: bool, context: Any) -> None:
        while isinstance(event := await events.get(), StepOutput):
            self._generated += len(event.choices)
            self._accepted += event.accepted
            await context.write(to_response(event, with_logprobs))
            if event.finish_reason:
                return
        if isinstance(event, ForedraftError):
            await rpc.abort(context, event)
        await context.write(verifier_pb2.DecodeResponse(handover=event))
        await asyncio.sleep(_HANDOVER_SECONDS)

    async def UpdateDecode(
        self, request: verifier_pb2.UpdateDecodeRequest, context: Any
    ) -> verifier_pb2.UpdateDecodeResponse:
        if call := self._calls.get(request.call_id):
            if request.HasField("drafter_address"):
                change_drafter = self._verifier.speculator.change_drafter
                self._post(partial(change_drafter, call.request, request.drafter_address))
            if request.hand_over:
                self._post(partial(self._hand_over, call))
        return verifier_pb2.UpdateDecodeResponse()

    def _hand_over(self, call: _Call) -> None:
        # One whose prefix is still being fetched is not there yet. The router asks again.
        if (computed := self._verifier.hand_over(call.request)) is not None:
            call.send(verifier_pb2.Handover(computed=computed))

    async def Cancel(self, request: verifier_pb2.CancelRequest, context: Any) -> verifier_pb2.CancelResponse:
        if not request.request_id:
            await rpc.abort(context, InvalidRequestError("the request id is empty", field="request_id"))
        self._cancelled.append(request.request_id)
        calls = [call for call in self._calls.values() if call.request.call_id == request.request_id]
        for call in calls:
            # At once, since the call itself may be stuck behind a reader that does not read.
            self._post(partial(self._verifier.remove, call.request))
            call.send(_cancellation())
        return verifier_pb2.CancelResponse(choices=len(calls))


@asynccontextmanager
async def serve_verifier(
    verifier: Verifier,
    grammars: Grammars,
    model: str,
    endpoint: rpc.Endpoint,
    settings: PodSettings,
    *,
    max_requests: int,
    prefill_only: bool = False,
    transfer_buffers: TransferBuffers | None = None,
) -> AsyncIterator[Service]:
    """Serves until the context is left."""
    registry, scheduler = verifier.metrics.registry, verifier.scheduler
    pod = Pod(
        verifier, Worker(verifier.step), endpoint, _VerifierService.NAME, settings, registry, transfer_buffers
    )
    verifier.speculator.is_on = partial(pod.switches.is_on, SPECULATION)
    service = _VerifierService(verifier, grammars, pod, max_requests, prefill_only)
    verifier_pb2_grpc.add_VerifierServiceServicer_to_server(service, pod.server.grpc)
    gauge(registry, "foredraft_running", "Choices in the batch.", lambda: len(scheduler.running))
    gauge(registry, "foredraft_queued", "Choices that wait for a place or a prefix.", lambda: service.queued)
    gauge(registry, "foredraft_backlog_tokens", "Tokens that await computation.", lambda: scheduler.backlog)
    gauge(registry, "foredraft_kv_blocks_wanted", "Held or waited for.", lambda: service.kv_blocks_wanted)
    async with pod.running(generation_pb2.ROLE_VERIFIER, model, service) as running:
        yield running
