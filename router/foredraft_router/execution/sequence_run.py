"""One choice on its way, over as many verifiers and drafters as it takes."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection
from contextlib import aclosing
from dataclasses import dataclass, field

from foredraft import rpc
from foredraft.errors import (
    DeadlineExceededError,
    FingerprintMismatchError,
    ForedraftError,
    OverloadedError,
    UnavailableError,
    aborted,
)
from foredraft.sampling_params_wire import pack_params
from foredraft.telemetry import about
from foredraft_proto.internal import verifier_pb2
from foredraft_proto.v1 import generation_pb2
from foredraft_router.execution.decode_call import DecodeCall
from foredraft_router.inputs.validation import ValidatedRequest
from foredraft_router.metrics import RouterMetrics
from foredraft_router.outputs.sequence_output import SequenceOutput
from foredraft_router.routing.members import Members
from foredraft_router.routing.peer import Peer
from foredraft_router.routing.placement import Placement
from foredraft_router.routing.prefix_index import Prefix

_log = logging.getLogger(__name__)
# So that a request that kills its verifier cannot go round the whole fleet.
MAX_FAILOVERS = 3
_RETRY_SECONDS = 0.1
# How long a choice stays at a draining verifier after nobody else would take it.
_STAY_SECONDS = 3.0
_WITHOUT_MODEL = (generation_pb2.SPECULATION_OFF, generation_pb2.SPECULATION_LOOKUP)


@dataclass(frozen=True)
class ClusterState:
    """What every sequence run of a router shares. A choice without a verifier waits `failover_seconds`."""

    members: Members
    placement: Placement
    metrics: RouterMetrics
    failover_seconds: float
    sequence_runs: set["SequenceRun"]


@dataclass
class RequestGroup:
    """What a prompt's choices share. They move together, so that a poisonous one spreads no further."""

    validated: ValidatedRequest
    start: generation_pb2.StreamStart
    # The process ids of the verifiers that failed under any prompt of the request.
    lost: set[str]
    # The first choice gathers them.
    prompt_logprobs: list[generation_pb2.TokenLogprobs] = field(default_factory=list)
    # Where the latest choice to move has gone.
    failover_target: Peer | None = None


class SequenceRun:
    def __init__(
        self,
        cluster: ClusterState,
        group: RequestGroup,
        index: int,
        answer: SequenceOutput,
        *,
        admitted: bool,
    ) -> None:
        """One whose request has been `admitted` already is not refused for lack of room."""
        self._cluster = cluster
        self._group = group
        self._validated = group.validated
        self._start = group.start
        self._index = index
        self._answer = answer
        self._decode_call: DecodeCall | None = None
        # The Decode call that handed the choice over. Its verifier stays up until it is closed.
        self._held: DecodeCall | None = None
        self._drafter: Peer | None = None
        self._admitted = admitted
        self._stay_until = 0.0

    async def run(
        self,
        first: Peer | None,
        prefix: Prefix,
        deadline: float,
        on_admitted: Callable[[], None],
        on_step: Callable[[verifier_pb2.DecodeResponse], None],
    ) -> None:
        """Returns when the answer is whole. `on_step` must add the step's tokens to the answer."""
        self._cluster.sequence_runs.add(self)
        failover_deadline = None
        refused: set[Peer] = set()
        try:
            verifier = first or await self._place(prefix, deadline)
            while True:
                decode_call = self._decode_call = self._start_call(verifier, prefix, deadline)
                try:
                    await self._follow(decode_call, on_admitted, on_step)
                    if self._answer.finish_reason:
                        return
                    error = self._hold(decode_call)
                except (UnavailableError, OverloadedError, FingerprintMismatchError) as failure:
                    decode_call.close()
                    error = failure
                    if decode_call.admitted:
                        self._count_loss(decode_call, error)
                self._decode_call = None
                if decode_call.admitted:
                    prefix = Prefix(
                        [*self._validated.prompt, *self._answer.token_ids], self._validated.cache_scope
                    )
                    refused, failover_deadline = set(), None
                if decode_call is not self._held:
                    refused.add(verifier)
                failover_deadline = failover_deadline or time.monotonic() + self._cluster.failover_seconds
                candidates = await self._await_candidates(refused, error, failover_deadline, deadline)
                if (
                    failover_target := self._group.failover_target
                ) is None or failover_target not in candidates:
                    failover_target = self._group.failover_target = self._cluster.placement.best(
                        candidates, prefix
                    )
                verifier = failover_target
                self._stay_until = time.monotonic() + _STAY_SECONDS if verifier.is_draining else 0.0
        finally:
            self._cluster.sequence_runs.discard(self)
            self._assign_drafter(None)
            for open_call in filter(None, (self._decode_call, self._held)):
                open_call.close()

    async def _place(self, prefix: Prefix, deadline: float) -> Peer:
        error = UnavailableError("no verifier is ready for this prompt")
        until = time.monotonic() + self._cluster.failover_seconds
        return self._cluster.placement.best(
            await self._await_candidates(set(), error, until, deadline), prefix
        )

    def rebalance(self) -> None:
        """Moves the choice if its verifier or its drafter is no longer the one to be at."""
        decode_call = self._decode_call
        if not decode_call:
            return
        if self._validated.speculation not in _WITHOUT_MODEL and (
            drafter := self._cluster.placement.better_drafter(self._drafter)
        ):
            self._assign_drafter(drafter)
            self._cluster.metrics.moves.labels("drafter").inc()
        verifier = decode_call.verifier
        elsewhere = bool(verifier.problem) and any(not one.problem for one in self._candidates({verifier}))
        # A frozen verifier may wake up, so it is left only for another.
        if verifier.description.failed or (verifier.is_stuck and elsewhere):
            decode_call.close()
        else:
            hand_over = verifier.is_draining and elsewhere and time.monotonic() > self._stay_until
            decode_call.update(self._drafter.address if self._drafter else "", hand_over)

    def _start_call(self, verifier: Peer, prefix: Prefix, deadline: float) -> DecodeCall:
        validated, placement = self._validated, self._cluster.placement
        self._answer.max_tokens = min(
            validated.max_tokens, verifier.description.context_length - len(validated.prompt)
        )
        request = verifier_pb2.DecodeRequest(
            versions=rpc.VERSIONS,
            request_id=self._start.request_id,
            fingerprint=self._start.fingerprint,
            prompt_token_ids=validated.prompt,
            output_token_ids=self._answer.token_ids,
            params=pack_params(validated.params_of(self._index)),
            max_tokens=self._answer.max_tokens,
            logprobs=validated.logprobs,
            speculation=validated.speculation,
            cache_scope=validated.cache_scope,
            grammar=validated.grammar,
            batch=validated.batch,
            tenant=validated.tenant,
            prompt_logprobs=validated.prompt_logprobs if self._index == 0 else None,
            scored=len(self._group.prompt_logprobs),
            traceparent=validated.traceparent,
            kv_source=self._held.verifier.address if self._held else placement.kv_source(verifier, prefix),
            handover=self._held.handover if self._held else None,
            moved=self._admitted,
            prefill_only=verifier.description.prefill_only,
        )
        if validated.speculation not in _WITHOUT_MODEL and not self._drafter:
            self._assign_drafter(placement.drafter(prefix))
        if self._drafter:
            request.drafter_address = self._drafter.address
            request.drafter_kv_source = placement.kv_source(self._drafter, prefix)
            self._drafter.expect(prefix)
        verifier.expect(prefix)
        return DecodeCall(verifier, request, deadline - time.monotonic())

    async def _follow(
        self,
        decode_call: DecodeCall,
        on_admitted: Callable[[], None],
        on_step: Callable[[verifier_pb2.DecodeResponse], None],
    ) -> None:
        async with aclosing(decode_call.responses()) as responses:
            async for response in responses:
                if not self._admitted:
                    self._admitted = True
                    on_admitted()
                if self._held and (response.taken_over or response.token_ids):
                    self._held.close()
                    self._held = None
                if response.token_ids or response.prompt_logprobs or response.finish_reason:
                    on_step(response)
                    if self._answer.finish_reason:
                        return

    def _hold(self, decode_call: DecodeCall) -> ForedraftError:
        """Returns the error for the case that nobody takes the choice over."""
        self._held = decode_call
        cause = (
            "prefill" if decode_call.verifier.description.prefill_only and self._answer.token_ids else "drain"
        )
        self._record_move(decode_call, cause)
        return UnavailableError(
            f"{decode_call.verifier} handed the answer over, to nobody", reason="VERIFIER_LOST"
        )

    def _count_loss(self, decode_call: DecodeCall, error: ForedraftError) -> None:
        self._group.lost.add(decode_call.instance_id)
        if (losses := len(self._group.lost)) > MAX_FAILOVERS:
            raise aborted(
                f"{losses} verifiers failed while running this request, so it is not resumed: {error}",
                "FAILOVER_LIMIT",
            )
        self._record_move(decode_call, "failover")

    def _record_move(self, decode_call: DecodeCall, cause: str) -> None:
        self._cluster.metrics.moves.labels(cause).inc()
        facts = about(self._start.request_id, cause=cause, verifier=decode_call.verifier.address)
        _log.info("request leaves its verifier", extra=facts)

    def _candidates(self, refused: Collection[Peer]) -> list[Peer]:
        """The ready verifiers that would give the same text. Failing those, draining ones for old work."""
        validated = self._validated
        # An answer with no limit of its own ends where the context does, and pools differ a little in size.
        length = len(validated.prompt) + (
            len(self._answer.token_ids) + 1 if validated.open_ended else validated.max_tokens
        )
        fitting = [
            peer
            for peer in self._cluster.members.verifiers
            if peer not in refused
            and peer.fingerprint == self._start.fingerprint
            and peer.description.context_length >= length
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
            one.fingerprint != self._start.fingerprint for one in members.ready_verifiers()
        ):
            return FingerprintMismatchError(f"{error}; those left would continue with other text")
        return error

    def _assign_drafter(self, drafter: Peer | None) -> None:
        if self._drafter:
            self._drafter.assigned -= 1
        if drafter:
            drafter.assigned += 1
        self._drafter = drafter
