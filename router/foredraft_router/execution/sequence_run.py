"""Runs one sequence to its end, on as many verifiers and drafters as that takes."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from foredraft.errors import (
    DeadlineExceededError,
    FingerprintMismatchError,
    ForedraftError,
    OverloadedError,
    SetupError,
    UnavailableError,
    aborted,
)
from foredraft_common import rpc
from foredraft_common.sampling_params_wire import pack_params
from foredraft_common.telemetry import about
from foredraft_kv.saving_points import Anchors
from foredraft_proto.internal import verifier_pb2
from foredraft_proto.v1 import generation_pb2
from foredraft_router.execution.decode_call import DecodeCall
from foredraft_router.inputs.validation import ValidatedRequest
from foredraft_router.lora.served import can_apply
from foredraft_router.metrics import RouterMetrics
from foredraft_router.outputs.sequence_output import SequenceOutput
from foredraft_router.routing.members import Members
from foredraft_router.routing.peer import Peer
from foredraft_router.routing.placement import RoutingPolicy
from foredraft_router.routing.prefix_index import Prefix

_log = logging.getLogger(__name__)
# So that a request that crashes its verifier cannot crash all of them.
MAX_FAILOVERS = 3
_RETRY_SECONDS = 0.1
# How long a sequence stays at a draining verifier after no other would take it.
_STAY_SECONDS = 3.0
_WITHOUT_MODEL = (generation_pb2.SPECULATION_OFF, generation_pb2.SPECULATION_LOOKUP)


@dataclass(frozen=True)
class ClusterState:
    """What all sequences of a router share. One that has lost its verifier waits `failover_seconds`."""

    members: Members
    placement: RoutingPolicy
    metrics: RouterMetrics
    failover_seconds: float
    sequence_runs: set["SequenceRun"]
    anchors: Anchors


@dataclass
class RequestGroup:
    """What a prompt's sequences share. They fail over together, so that they crash one verifier at a time."""

    request: ValidatedRequest
    start: generation_pb2.StreamStart
    # The instance ids of the verifiers that failed under any prompt of the request.
    lost: set[str]
    # The first sequence gathers them.
    prompt_logprobs: list[generation_pb2.TokenLogprobs] = field(default_factory=list)
    # Where the latest sequence to move has gone.
    failover_target: Peer | None = None


class SequenceRun:
    def __init__(
        self,
        cluster: ClusterState,
        group: RequestGroup,
        index: int,
        output: SequenceOutput,
        *,
        on_admitted: Callable[[], None] | None,
        on_step: Callable[[verifier_pb2.SequenceResponse], None],
    ) -> None:
        """`on_step` must add a step's tokens to the output.

        Without `on_admitted`, its request has been admitted already, so it is not refused for lack of room.
        """
        self._cluster = cluster
        self._group = group
        self._request = group.request
        self._start = group.start
        self._index = index
        self._output = output
        self._on_admitted = on_admitted
        self._on_step = on_step
        self._call: DecodeCall | None = None
        # The call that handed the sequence over. Its verifier keeps the KV blocks until it is closed.
        self._previous_call: DecodeCall | None = None
        self._drafter: Peer | None = None
        self._stay_until = 0.0

    @property
    def _admitted(self) -> bool:
        return self._on_admitted is None

    async def run(self, first: Peer | None, prefix: Prefix, deadline: float) -> None:
        """Returns when the sequence is finished."""
        cluster, group = self._cluster, self._group
        cluster.sequence_runs.add(self)
        failover_deadline = None
        refused: set[Peer] = set()
        try:
            verifier = first or await self._place(prefix, deadline)
            while True:
                call = self._call = self._start_call(verifier, prefix, deadline)
                try:
                    await call.ended()
                    if self._output.finish_reason:
                        return
                    error = self._note_handover(call)
                except (UnavailableError, OverloadedError, FingerprintMismatchError) as failure:
                    call.close()
                    error = failure
                    if call.admitted:
                        self._count_failover(call, error)
                except SetupError as failure:
                    if not self._request.adapter:
                        raise
                    # It cannot read this version of the adapter, which another verifier may still hold.
                    call.close()
                    error = failure
                self._call = None
                if call.admitted:
                    prefix = Prefix(
                        [*self._request.prompt, *self._output.token_ids], self._request.prefix_scope
                    )
                    refused, failover_deadline = set(), None
                if call is not self._previous_call:
                    refused.add(verifier)
                failover_deadline = failover_deadline or time.monotonic() + cluster.failover_seconds
                candidates = await self._await_candidates(refused, error, failover_deadline, deadline)
                if group.failover_target is None or group.failover_target not in candidates:
                    group.failover_target = cluster.placement.best(candidates, prefix, self._request.adapter)
                verifier = group.failover_target
                self._stay_until = time.monotonic() + _STAY_SECONDS if verifier.is_draining else 0.0
        finally:
            cluster.sequence_runs.discard(self)
            self._assign_drafter(None)
            for open_call in filter(None, (self._call, self._previous_call)):
                open_call.close()
            # Each call refers back to this run.
            self._call = self._previous_call = None

    def rebalance(self) -> None:
        """Moves the sequence if its verifier is failing or draining, or if another drafter has less to do."""
        if not (call := self._call):
            return
        if self._request.speculation not in _WITHOUT_MODEL and (
            drafter := self._cluster.placement.better_drafter(self._drafter)
        ):
            self._assign_drafter(drafter)
            self._cluster.metrics.moves.labels("drafter").inc()
        verifier = call.verifier
        elsewhere = bool(verifier.problem) and any(not one.problem for one in self._candidates({verifier}))
        # A frozen verifier may wake up, so it is left only for another.
        if verifier.description.failed or (verifier.is_stuck and elsewhere):
            call.close()
        else:
            hand_over = verifier.is_draining and elsewhere and time.monotonic() > self._stay_until
            call.update(self._drafter.address if self._drafter else "", hand_over)

    async def _place(self, prefix: Prefix, deadline: float) -> Peer:
        error = UnavailableError("no verifier is ready for this prompt")
        until = time.monotonic() + self._cluster.failover_seconds
        candidates = await self._await_candidates(set(), error, until, deadline)
        return self._cluster.placement.best(candidates, prefix, self._request.adapter)

    def _start_call(self, verifier: Peer, prefix: Prefix, deadline: float) -> DecodeCall:
        request, placement, previous = self._request, self._cluster.placement, self._previous_call
        room = verifier.description.context_length - len(request.prompt)
        self._output.max_tokens = min(request.max_tokens, room)
        message = verifier_pb2.SequenceRequest(
            versions=rpc.VERSIONS,
            request_id=self._start.request_id,
            fingerprint=request.verifier_fingerprint,
            prompt_token_ids=request.prompt,
            output_token_ids=self._output.token_ids,
            params=pack_params(request.params_of(self._index)),
            max_tokens=self._output.max_tokens,
            logprobs=request.logprobs,
            speculation=request.speculation,
            cache_scope=request.cache_scope,
            grammar=request.grammar,
            low_priority=request.low_priority,
            tenant=request.tenant,
            prompt_logprobs=request.prompt_logprobs,
            # Only the first sequence scores the prompt.
            scored=len(request.prompt) - 1 if self._index else len(self._group.prompt_logprobs),
            traceparent=request.traceparent,
            kv_source=previous.verifier.address if previous else placement.kv_source(verifier, prefix),
            handover=previous.handover if previous else None,
            moved=self._admitted,
            prefill_only=verifier.description.prefill_only,
        )
        if verifier.has_state:
            message.turn_token_ids.extend(self._cluster.anchors.turns)
            message.opener_token_ids.extend(self._cluster.anchors.openers)
        if adapter := request.adapter:
            message.adapter.source, message.adapter.digest = adapter.source, adapter.digest
            verifier.adapter_digests.add(adapter.digest)
        if request.speculation not in _WITHOUT_MODEL and not self._drafter:
            self._assign_drafter(placement.drafter(prefix))
        if self._drafter:
            message.drafter_address = self._drafter.address
            message.drafter_kv_source = placement.kv_source(self._drafter, prefix)
            self._drafter.expect(prefix)
        verifier.expect(prefix)
        return DecodeCall(verifier, message, deadline - time.monotonic(), self._take)

    def _take(self, response: verifier_pb2.SequenceResponse) -> bool:
        if on_admitted := self._on_admitted:
            self._on_admitted = None
            on_admitted()
        if self._previous_call and (response.taken_over or response.token_ids):
            self._previous_call.close()
            self._previous_call = None
        if response.token_ids or response.prompt_logprobs or response.finish_reason:
            self._on_step(response)
        return bool(self._output.finish_reason)

    def _note_handover(self, call: DecodeCall) -> ForedraftError:
        """Returns the error for the case that no verifier takes the sequence over."""
        if self._previous_call:
            self._previous_call.close()
        self._previous_call = call
        prefilled = call.verifier.description.prefill_only and self._output.token_ids
        self._record_move(call, "prefill" if prefilled else "drain")
        return UnavailableError(f"{call.verifier} handed the answer over, to nobody", reason="VERIFIER_LOST")

    def _count_failover(self, call: DecodeCall, error: ForedraftError) -> None:
        self._group.lost.add(call.instance_id)
        if (losses := len(self._group.lost)) > MAX_FAILOVERS:
            raise aborted(
                f"{losses} verifiers failed while running this request, so it is not resumed: {error}",
                "FAILOVER_LIMIT",
            )
        self._record_move(call, "failover")

    def _record_move(self, call: DecodeCall, cause: str) -> None:
        self._cluster.metrics.moves.labels(cause).inc()
        facts = about(self._start.request_id, cause=cause, verifier=call.verifier.address)
        _log.info("request leaves its verifier", extra=facts)

    def _candidates(self, refused: Collection[Peer]) -> list[Peer]:
        """The ready verifiers that would give the same text. An admitted sequence may use draining ones."""
        request = self._request
        # Without max_tokens an answer ends where the context does, and KV caches differ a little in size.
        output_length = len(self._output.token_ids) + 1 if request.open_ended else request.max_tokens
        fitting = [
            peer
            for peer in self._cluster.members.verifiers
            if peer not in refused
            and peer.fingerprint == request.verifier_fingerprint
            and can_apply(peer, request.adapter)
            and peer.description.context_length >= len(request.prompt) + output_length
            and not peer.description.prefill_only
        ]
        ready = [peer for peer in fitting if not peer.problem]
        return ready or [peer for peer in fitting if self._admitted and peer.is_draining]

    async def _await_candidates(
        self, refused: set[Peer], error: ForedraftError, failover_deadline: float, deadline: float
    ) -> list[Peer]:
        """A new request is refused at once. Only one that a verifier has admitted waits."""
        while not (candidates := self._candidates(refused)):
            if not self._admitted:
                raise error
            if time.monotonic() > deadline:
                raise DeadlineExceededError(f"the time ran out while no verifier could go on: {error}")
            if time.monotonic() > failover_deadline:
                raise self._explain_no_failover(error)
            await asyncio.sleep(_RETRY_SECONDS)
            refused.clear()
        return candidates

    def _explain_no_failover(self, error: ForedraftError) -> ForedraftError:
        members = self._cluster.members
        if members.ready and all(
            one.fingerprint != self._request.verifier_fingerprint for one in members.ready_verifiers()
        ):
            return FingerprintMismatchError(f"{error}; those left would continue with other text")
        return error

    def _assign_drafter(self, drafter: Peer | None) -> None:
        if self._drafter:
            self._drafter.assigned -= 1
        if drafter:
            drafter.assigned += 1
        self._drafter = drafter
