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
from foredraft.rules_wire import pack_rules
from foredraft.telemetry import about
from foredraft_proto.internal import verifier_pb2
from foredraft_proto.v1 import generation_pb2
from foredraft_router.answer import Answer
from foredraft_router.job import Job
from foredraft_router.leg import Leg
from foredraft_router.members import Members
from foredraft_router.metrics import RouterMetrics
from foredraft_router.peer import Peer
from foredraft_router.placement import Placement
from foredraft_router.prefix_index import Prefix

_log = logging.getLogger(__name__)
# So that a request that kills its verifier cannot go round the whole fleet.
MAX_FAILOVERS = 3
_RETRY_SECONDS = 0.1
# How long a choice stays at a draining verifier after nobody else would take it.
_STAY_SECONDS = 3.0
_WITHOUT_MODEL = (generation_pb2.SPECULATION_OFF, generation_pb2.SPECULATION_LOOKUP)


@dataclass(frozen=True)
class Fleet:
    """What every journey of a router shares. A choice without a verifier waits `failover_seconds`."""

    members: Members
    placement: Placement
    metrics: RouterMetrics
    failover_seconds: float
    journeys: set["Journey"]


@dataclass
class Party:
    """What a prompt's choices share. They move together, so that a poisonous one spreads no further."""

    job: Job
    start: generation_pb2.StreamStart
    # The process ids of the verifiers that failed under any prompt of the request.
    lost: set[str]
    # The first choice gathers them.
    prompt_logprobs: list[generation_pb2.TokenLogprobs] = field(default_factory=list)
    # Where the latest choice to move has gone.
    refuge: Peer | None = None


class Journey:
    def __init__(self, fleet: Fleet, party: Party, index: int, answer: Answer, *, admitted: bool) -> None:
        """One whose request has been `admitted` already is not refused for lack of room."""
        self._fleet = fleet
        self._party = party
        self._job = party.job
        self._start = party.start
        self._index = index
        self._answer = answer
        self._leg: Leg | None = None
        # The leg that handed the choice over. Its verifier stays up until it is closed.
        self._held: Leg | None = None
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
        self._fleet.journeys.add(self)
        stranded_until = None
        refused: set[Peer] = set()
        try:
            verifier = first or await self._place(prefix, deadline)
            while True:
                leg = self._leg = self._set_out(verifier, prefix, deadline)
                try:
                    await self._follow(leg, on_admitted, on_step)
                    if self._answer.finish_reason:
                        return
                    error = self._hold(leg)
                except (UnavailableError, OverloadedError, FingerprintMismatchError) as failure:
                    leg.close()
                    error = failure
                    if leg.admitted:
                        self._count_loss(leg, error)
                self._leg = None
                if leg.admitted:
                    prefix = Prefix([*self._job.prompt, *self._answer.token_ids], self._job.cache_scope)
                    refused, stranded_until = set(), None
                if leg is not self._held:
                    refused.add(verifier)
                stranded_until = stranded_until or time.monotonic() + self._fleet.failover_seconds
                candidates = await self._await_candidates(refused, error, stranded_until, deadline)
                if (refuge := self._party.refuge) is None or refuge not in candidates:
                    refuge = self._party.refuge = self._fleet.placement.best(candidates, prefix)
                verifier = refuge
                self._stay_until = time.monotonic() + _STAY_SECONDS if verifier.is_draining else 0.0
        finally:
            self._fleet.journeys.discard(self)
            self._assign_drafter(None)
            for open_leg in filter(None, (self._leg, self._held)):
                open_leg.close()

    async def _place(self, prefix: Prefix, deadline: float) -> Peer:
        error = UnavailableError("no verifier is ready for this prompt")
        until = time.monotonic() + self._fleet.failover_seconds
        return self._fleet.placement.best(await self._await_candidates(set(), error, until, deadline), prefix)

    def review(self) -> None:
        """Moves the choice if its verifier or its drafter is no longer the one to be at."""
        leg = self._leg
        if not leg:
            return
        if self._job.speculation not in _WITHOUT_MODEL and (
            drafter := self._fleet.placement.better_drafter(self._drafter)
        ):
            self._assign_drafter(drafter)
            self._fleet.metrics.moves.labels("drafter").inc()
        verifier = leg.verifier
        elsewhere = bool(verifier.problem) and any(not one.problem for one in self._candidates({verifier}))
        # A frozen verifier may wake up, so it is left only for another.
        if verifier.description.failed or (verifier.is_stuck and elsewhere):
            leg.close()
        else:
            hand_over = verifier.is_draining and elsewhere and time.monotonic() > self._stay_until
            leg.steer(self._drafter.address if self._drafter else "", hand_over)

    def _set_out(self, verifier: Peer, prefix: Prefix, deadline: float) -> Leg:
        job, placement = self._job, self._fleet.placement
        self._answer.max_tokens = min(job.max_tokens, verifier.description.context_length - len(job.prompt))
        request = verifier_pb2.DecodeRequest(
            versions=rpc.VERSIONS,
            request_id=self._start.request_id,
            fingerprint=self._start.fingerprint,
            prompt_token_ids=job.prompt,
            output_token_ids=self._answer.token_ids,
            rules=pack_rules(job.rules_of(self._index)),
            max_tokens=self._answer.max_tokens,
            logprobs=job.logprobs,
            speculation=job.speculation,
            cache_scope=job.cache_scope,
            grammar=job.grammar,
            batch=job.batch,
            tenant=job.tenant,
            prompt_logprobs=job.prompt_logprobs if self._index == 0 else None,
            scored=len(self._party.prompt_logprobs),
            traceparent=job.traceparent,
            kv_source=self._held.verifier.address if self._held else placement.kv_source(verifier, prefix),
            handover=self._held.handover if self._held else None,
            moved=self._admitted,
            prefill_only=verifier.description.prefill_only,
        )
        if job.speculation not in _WITHOUT_MODEL and not self._drafter:
            self._assign_drafter(placement.drafter(prefix))
        if self._drafter:
            request.drafter_address = self._drafter.address
            request.drafter_kv_source = placement.kv_source(self._drafter, prefix)
            self._drafter.expect(prefix)
        verifier.expect(prefix)
        return Leg(verifier, request, deadline - time.monotonic())

    async def _follow(
        self,
        leg: Leg,
        on_admitted: Callable[[], None],
        on_step: Callable[[verifier_pb2.DecodeResponse], None],
    ) -> None:
        async with aclosing(leg.responses()) as responses:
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

    def _hold(self, leg: Leg) -> ForedraftError:
        """Returns the error for the case that nobody takes the choice over."""
        self._held = leg
        cause = "prefill" if leg.verifier.description.prefill_only and self._answer.token_ids else "drain"
        self._record_move(leg, cause)
        return UnavailableError(f"{leg.verifier} handed the answer over, to nobody", reason="VERIFIER_LOST")

    def _count_loss(self, leg: Leg, error: ForedraftError) -> None:
        self._party.lost.add(leg.instance_id)
        if (losses := len(self._party.lost)) > MAX_FAILOVERS:
            raise aborted(
                f"{losses} verifiers failed while running this request, so it is not resumed: {error}",
                "FAILOVER_LIMIT",
            )
        self._record_move(leg, "failover")

    def _record_move(self, leg: Leg, cause: str) -> None:
        self._fleet.metrics.moves.labels(cause).inc()
        facts = about(self._start.request_id, cause=cause, verifier=leg.verifier.address)
        _log.info("request leaves its verifier", extra=facts)

    def _candidates(self, refused: Collection[Peer]) -> list[Peer]:
        """The ready verifiers that would give the same text. Failing those, draining ones for old work."""
        job = self._job
        # An answer with no limit of its own ends where the context does, and pools differ a little in size.
        length = len(job.prompt) + (len(self._answer.token_ids) + 1 if job.open_ended else job.max_tokens)
        fitting = [
            peer
            for peer in self._fleet.members.verifiers
            if peer not in refused
            and peer.fingerprint == self._start.fingerprint
            and peer.description.context_length >= length
            and not peer.description.prefill_only
        ]
        ready = [peer for peer in fitting if not peer.problem]
        return ready or [peer for peer in fitting if self._admitted and peer.is_draining]

    async def _await_candidates(
        self, refused: set[Peer], error: ForedraftError, stranded_until: float, deadline: float
    ) -> list[Peer]:
        """A new request is refused at once. Only one that a verifier has admitted waits."""
        while not (candidates := self._candidates(refused)):
            if not self._admitted:
                raise error
            if time.monotonic() > deadline:
                raise DeadlineExceededError(f"the time ran out while no verifier could go on: {error}")
            if time.monotonic() > stranded_until:
                raise self._explain_stranding(error)
            await asyncio.sleep(_RETRY_SECONDS)
            refused.clear()
        return candidates

    def _explain_stranding(self, error: ForedraftError) -> ForedraftError:
        members = self._fleet.members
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
