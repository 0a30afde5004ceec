"""Serves a verifier to routers."""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any

from foredraft.errors import ForedraftError, InvalidRequestError, OverloadedError, UnavailableError, aborted
from foredraft_common import rpc
from foredraft_common.fair_share import has_room
from foredraft_common.grammars import Grammars
from foredraft_common.lifecycle import Service
from foredraft_common.settings import PodSettings
from foredraft_common.switches import SPECULATION
from foredraft_common.telemetry import about, gauge
from foredraft_common.tracing import Span
from foredraft_common.worker import Worker
from foredraft_engine.pod import Pod
from foredraft_kv import BLOCK_SIZE
from foredraft_kv.keys import chain_keys, reusable_length, root_key
from foredraft_kv.transfer.buffers import TransferBuffers
from foredraft_proto.internal import member_pb2, verifier_pb2, verifier_pb2_grpc
from foredraft_proto.v1 import generation_pb2
from foredraft_verifier.scheduling.request import Request, StepOutput
from foredraft_verifier.serving.adapter_cache import AdapterCache
from foredraft_verifier.serving.messages import read_constraint, read_request
from foredraft_verifier.serving.router_stream import ActiveSequence, Output, RouterStream
from foredraft_verifier.verifier import Verifier

_log = logging.getLogger(__name__)
_CANCELLED_IDS_KEPT = 1024
# How long a sequence that was handed over keeps this process up.
_HANDOVER_SECONDS = 180


def _cancellation() -> ForedraftError:
    return aborted("an operator cancelled the request", "CANCELLED_BY_OPERATOR")


def _handover(computed: int) -> verifier_pb2.SequenceResponse:
    return verifier_pb2.SequenceResponse(handover=verifier_pb2.Handover(computed=computed))


class _VerifierService(verifier_pb2_grpc.VerifierServiceServicer):
    NAME = verifier_pb2.DESCRIPTOR.services_by_name["VerifierService"].full_name

    def __init__(
        self,
        verifier: Verifier,
        grammars: Grammars,
        pod: Pod,
        streams: set[RouterStream],
        max_requests: int,
        prefill_only: bool,
    ) -> None:
        self._verifier = verifier
        self._grammars = grammars
        self.adapters = AdapterCache(verifier.runner)
        self._pod = pod
        self._post = pod.worker.post
        self._max_requests = max_requests
        self._prefill_only = prefill_only
        self._batch_slots = min(max_requests, verifier.max_running, verifier.scheduler.step_tokens)
        self._calls: set[ActiveSequence] = set()
        self._streams = streams
        self._calls_by_tenant: Counter[str] = Counter()
        self._fetching = self._generated = self._accepted = 0
        # A cancelled sequence may be on its way here from another verifier.
        self._cancelled: deque[str] = deque(maxlen=_CANCELLED_IDS_KEPT)

    @property
    def is_idle(self) -> bool:
        return not self._calls

    @property
    def queued(self) -> int:
        return self._verifier.scheduler.queued + self._fetching

    @property
    def kv_blocks_wanted(self) -> int:
        requests = (call.request for call in self._calls.copy())
        blocks_wanted = self._verifier.scheduler.blocks_wanted
        unplaced = sum(blocks_wanted(one) for one in requests if one.cached_tokens is None)
        return self._verifier.pool.used + unplaced

    def add_state(self, description: member_pb2.DescribeResponse) -> None:
        description.prefill_only, description.max_requests = self._prefill_only, self._max_requests
        if budget := self._verifier.runner.budget:
            description.compacts_after = budget.limit
        if lora := self._verifier.runner.lora:
            description.max_loras, description.max_lora_rank = lora.max_loras, lora.max_rank
            description.adapter_digests.extend(self.adapters.digests)
        member = description.member
        member.running, member.queued = len(self._verifier.scheduler) + self._fetching, self.queued
        member.generated_tokens, member.accepted_tokens = self._generated, self._accepted
        load = description.load
        load.totals.CopyFrom(self._verifier.metrics.load.totals)
        load.backlog_tokens, load.batch_slots = self._verifier.scheduler.backlog, self._batch_slots
        load.kv_blocks_wanted = self.kv_blocks_wanted

    def _check_room(self, message: verifier_pb2.SequenceRequest) -> None:
        if message.request_id in self._cancelled:
            raise _cancellation()
        if self._pod.failure:
            raise UnavailableError(f"the verifier has failed: {self._pod.failure}", reason="VERIFIER_FAILED")
        if self._pod.draining and not message.moved:
            raise UnavailableError("the verifier is draining", reason="DRAINING")
        # An answer under way comes before a new one, and batch work leaves room for the rest.
        limit = self._max_requests * (2 if message.moved else 0.5 if message.low_priority else 1)
        if len(self._calls) >= 2 * self._max_requests or not has_room(
            self._calls_by_tenant, message.tenant, 1, limit
        ):
            raise OverloadedError(f"the verifier already holds its limit of {self._max_requests} requests")

    # It writes instead of yielding: a generator that is cancelled during a write is never closed.
    async def Decode(  # type: ignore[override]
        self, request_iterator: AsyncIterator[verifier_pb2.DecodeRequest], context: Any
    ) -> None:
        stream = RouterStream(self._on_output)
        self._streams.add(stream)
        tasks = [
            asyncio.create_task(self._read(stream, request_iterator)),
            asyncio.create_task(stream.write_to(context)),
        ]
        try:
            # If either fails, the stream must end, so that its router moves the sequences elsewhere.
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                if isinstance(error := task.exception(), ForedraftError):
                    await rpc.abort(context, error)
                if error and not context.done():
                    _log.error("a router's stream failed", exc_info=error)
        finally:
            self._streams.discard(stream)
            for task in tasks:
                if not task.cancel() and not task.cancelled():
                    # A write fails when the router has gone, which needs no report.
                    task.exception()
            for call in list(stream.calls.values()):
                self._abort(call)

    async def _read(self, stream: RouterStream, messages: AsyncIterator[verifier_pb2.DecodeRequest]) -> None:
        async for commands in messages:
            if commands.ack:
                stream.acknowledged.set()
            for message in commands.requests:
                if message.call_id in stream.calls:
                    raise InvalidRequestError("the call id is in use", field="call_id")
                self._admit(stream, message)
            for update in commands.updates:
                if call := stream.calls.get(update.call_id):
                    self._update(call, update)
            for call_id in commands.aborted:
                if call := stream.calls.get(call_id):
                    self._abort(call)

    def _admit(self, stream: RouterStream, message: verifier_pb2.SequenceRequest) -> None:
        emit = partial(stream.put, message.call_id)
        try:
            self._check_room(message)
            request = read_request(message, self._verifier.runner, emit)
        except ForedraftError as error:
            _log.info("request refused", extra=about(message.request_id, reason=error.reason))
            stream.send(message.call_id, error.with_traceback(None))
            return
        if message.prefill_only:
            request.on_prefilled = lambda computed: emit(_handover(computed))
        call = stream.calls[message.call_id] = ActiveSequence(
            message.call_id, stream, request, Span("decode", message.traceparent)
        )
        request.traceparent = call.span.traceparent
        self._calls.add(call)
        self._calls_by_tenant[request.tenant] += 1
        call.task = asyncio.create_task(self._start(call, message))

    async def _start(self, call: ActiveSequence, message: verifier_pb2.SequenceRequest) -> None:
        request, runner = call.request, self._verifier.runner
        try:
            if message.HasField("adapter"):
                with self._counted_as_fetching():
                    request.adapter = await self.adapters.get(message.adapter.source, message.adapter.digest)
            if grammar := message.grammar:
                compile_it = partial(
                    read_constraint, grammar, request, runner, self._grammars, self._verifier.mask_threads
                )
                request.constraint = await self._grammars.run(request.tenant, compile_it, grammar)
            call.stream.send(call.id, verifier_pb2.SequenceResponse())
            await self._fetch_prefix(request, message.kv_source)
        except ForedraftError as error:
            call.stream.send(call.id, error)
            return
        except Exception:  # Otherwise its router would wait until the request's deadline.
            _log.exception("a request could not be started", extra=about(message.request_id))
            call.stream.send(call.id, ForedraftError("the verifier could not start the request"))
            return
        self._post(partial(self._verifier.add, request))
        if message.HasField("handover"):
            self._verifier.metrics.handovers.labels("in").inc()
            call.stream.send(call.id, verifier_pb2.SequenceResponse(taken_over=True))

    def _on_output(self, call: ActiveSequence, output: Output) -> None:
        if isinstance(output, StepOutput):
            self._generated += len(output.tokens)
            self._accepted += output.accepted
            if output.finish_reason:
                self._forget(call)
        elif isinstance(output, ForedraftError):
            self._abort(call)
        elif output.HasField("handover"):
            call.task = asyncio.create_task(self._forget_later(call))

    async def _forget_later(self, call: ActiveSequence) -> None:
        await asyncio.sleep(_HANDOVER_SECONDS)
        self._forget(call)

    def _abort(self, call: ActiveSequence) -> None:
        self._forget(call)
        self._post(partial(self._verifier.remove, call.request))

    def _forget(self, call: ActiveSequence) -> None:
        request = call.request
        if call.task:
            call.task.cancel()
            call.task = None
        call.span.end(tokens=request.seq_data.output_length, cached_tokens=request.cached_tokens or 0)
        del call.stream.calls[call.id]
        self._calls.remove(call)
        self._calls_by_tenant[request.tenant] -= 1

    async def _fetch_prefix(self, request: Request, peer: str) -> None:
        tokens, handover = request.seq_data.tokens, request.interruption == "handover"
        length = request.computed_before if handover else 0
        if length >= (limit := self._verifier.scheduler.slot_limit):
            length = 0
        root = root_key(self._verifier.runner.fingerprint, request.seq_data.cache_scope)
        length = length or reusable_length(min(request.reusable + 1, limit))
        keys, has_tail = chain_keys(root, tokens[:length]), length % BLOCK_SIZE > 0
        fetch = self._pod.exchange.fetch(
            keys,
            peer,
            handover=handover,
            has_tail=has_tail,
            tokens=tokens[: request.reusable + 1],
            anchors=request.anchors,
        )
        if fetch:
            with self._counted_as_fetching():
                await asyncio.wait(
                    [asyncio.wrap_future(fetch.done)], timeout=fetch.deadline - time.monotonic()
                )

    @contextmanager
    def _counted_as_fetching(self) -> Iterator[None]:
        self._fetching += 1
        try:
            yield
        finally:
            self._fetching -= 1

    def _update(self, call: ActiveSequence, update: verifier_pb2.SequenceUpdate) -> None:
        if update.HasField("drafter_address"):
            self._post(
                partial(self._verifier.speculator.change_drafter, call.request, update.drafter_address)
            )
        if update.hand_over:
            self._post(partial(self._hand_over, call))

    def _hand_over(self, call: ActiveSequence) -> None:
        # One whose prefix is still being fetched is not there yet. The router asks again.
        if (computed := self._verifier.hand_over(call.request)) is not None:
            call.stream.put(call.id, _handover(computed))

    async def Cancel(self, request: verifier_pb2.CancelRequest, context: Any) -> verifier_pb2.CancelResponse:
        if not request.request_id:
            await rpc.abort(context, InvalidRequestError("the request id is empty", field="request_id"))
        self._cancelled.append(request.request_id)
        calls = [call for call in self._calls if call.request.request_id == request.request_id]
        for call in calls:
            self._abort(call)
            call.stream.send(call.id, _cancellation())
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
    streams: set[RouterStream] = set()

    def flush() -> None:
        for stream in streams.copy():
            stream.flush()

    def step() -> bool:
        # The calls that were posted since the last step can have outputs too.
        flush()
        return verifier.step()

    verifier.on_emitted = flush
    pod = Pod(verifier, Worker(step), endpoint, _VerifierService.NAME, settings, registry, transfer_buffers)
    verifier.speculator.is_on = partial(pod.switches.is_on, SPECULATION)
    service = _VerifierService(verifier, grammars, pod, streams, max_requests, prefill_only)
    verifier_pb2_grpc.add_VerifierServiceServicer_to_server(service, pod.server.grpc)
    gauge(registry, "foredraft_running", "Sequences in the batch.", lambda: len(scheduler.running))
    gauge(registry, "foredraft_queued", "Sequences that wait for a slot or a prefix.", lambda: service.queued)
    gauge(registry, "foredraft_backlog_tokens", "Tokens that await computation.", lambda: scheduler.backlog)
    gauge(registry, "foredraft_kv_blocks_wanted", "Held or waited for.", lambda: service.kv_blocks_wanted)
    gauge(
        registry,
        "foredraft_adapters_loaded",
        "LoRA adapters in memory.",
        lambda: len(service.adapters.digests),
    )
    async with pod.running(generation_pb2.ROLE_VERIFIER, model, service) as running:
        yield running
