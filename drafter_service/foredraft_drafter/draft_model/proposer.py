"""Drafts with a small model, growing each request's tree while the expected gain exceeds the cost."""

import itertools
import math
import time
from collections import OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from foredraft_drafter.draft_model.interrupt_guard import InterruptGuard
from foredraft_drafter.draft_model.pricing import (
    DRAFT_TOP_K,
    count_rows_to_expand,
    count_rows_to_expand_ahead,
)
from foredraft_drafter.draft_model.session import Session
from foredraft_engine import _batch
from foredraft_engine.backends.choice import GPU_MAX_OUTPUTS
from foredraft_engine.block_tables import pool_groups
from foredraft_engine.proposer import MAX_DRAFT_NODES, DraftBudget, DraftRequest, Drafts
from foredraft_engine.runner import Runner
from foredraft_engine.sampling import SamplingBatch
from foredraft_engine.step import Commit, Step
from foredraft_engine.step_costs import StepCosts
from foredraft_kv import BLOCK_SIZE
from foredraft_kv.costs import PrefillCost
from foredraft_kv.pool import BlockPool

# Bounds a step, because a verifier that asks for a draft has to wait for the step under way.
_STEP_ROWS, _GPU_STEP_ROWS = 64, 1024


@dataclass(frozen=True)
class Batch:
    """One verifier's requests."""

    requests: Sequence[DraftRequest]
    draft_budget: DraftBudget

    @cached_property
    def budget(self) -> _batch.Budget:
        return _batch.Budget(self.draft_budget)


class DraftModelProposer:
    def __init__(self, runner: Runner, costs: StepCosts | None = None) -> None:
        self.runner = runner
        self._step_rows = _GPU_STEP_ROWS if runner.on_gpu else _STEP_ROWS
        self.pool = BlockPool(runner.blocks, pool_groups(runner.config.cache))
        self.interrupt_guard = InterruptGuard(runner.executable)
        self._costs = costs or StepCosts.measure(runner)
        self.prefill_cost = PrefillCost()
        self.prefill_cost.record(self._step_rows, self._costs.seconds(self._step_rows))
        # Least recently used first.
        self._sessions: OrderedDict[int, Session] = OrderedDict()
        self._pending_prefill: dict[int, Session] = {}
        self._chunks_per_call = 1

    def set_prefill_budget(self, step_tokens: int) -> None:
        """When colocated, makes each `prefetch` prefill as many tokens as one step of the verifier."""
        self._chunks_per_call = math.ceil(step_tokens / self._step_rows)

    def prefetch(self, requests: Sequence[DraftRequest]) -> None:
        self._pending_prefill |= zip((one.id for one in requests), self._follow(requests), strict=True)
        for _ in range(self._chunks_per_call):
            self.prefill_chunk()

    def propose(self, requests: Sequence[DraftRequest], draft_budget: DraftBudget) -> Drafts:
        return self.propose_batches([Batch(requests, draft_budget)])[0]

    def release(self, request_id: int) -> None:
        self._pending_prefill.pop(request_id, None)
        if session := self._sessions.pop(request_id, None):
            session.evict()

    def await_prefix(self, request: DraftRequest) -> None:
        """Delays a new request's prefill until `resume`, while its prefix is being fetched."""
        self._follow([request])[0].fetching = True

    def resume(self, request_id: int) -> None:
        session = self._sessions.get(request_id)
        if session and session.fetching:
            session.fetching = False
            session.evict()
            session.settle_blocks()
            self._pending_prefill[request_id] = session

    def propose_batches(self, batches: Sequence[Batch]) -> list[Drafts]:
        """Drafts for several verifiers in shared steps."""
        self.interrupt_guard.clear()
        deadline = time.perf_counter() + min(batch.draft_budget.seconds for batch in batches)
        # Every verifier waits for every step.
        tokens_per_second = sum(batch.draft_budget.tokens_per_second for batch in batches)
        groups = [(self._begin(batch), batch.budget) for batch in batches]
        busy = [session for sessions, _ in groups for session in sessions]
        most_rows = GPU_MAX_OUTPUTS if self.runner.on_gpu else len(busy) * MAX_DRAFT_NODES
        for steps in itertools.count():
            step: _batch.DraftStep[Session] = _batch.DraftStep()
            for sessions, budget in groups:
                step.offer_for_draft(sessions, budget)
            rows = count_rows_to_expand(step.rank(most_rows), tokens_per_second, self._costs)
            # The first step always runs, or a slow drafter would never catch up.
            late = steps > 0 and time.perf_counter() + self._costs.seconds(rows) > deadline
            if late or not self._run(step, rows, busy):
                break
        return [Drafts(*_batch.write_drafts(sessions)) for sessions, _ in groups]

    def prefill_chunk(self) -> bool:
        """Prefills one chunk of a sequence that it is behind on. Returns False if there is none."""
        while self._pending_prefill:
            request_id, session = next(iter(self._pending_prefill.items()))
            if session.uncomputed and session.reach > 0:
                step: _batch.DraftStep[Session] = _batch.DraftStep()
                step.offer_root(session)
                if self._run(step, 1, [session]):
                    return True
            del self._pending_prefill[request_id]
        return False

    def begin_ahead(self, batch: Batch) -> None:
        """Takes a batch whose drafts its verifier is verifying now."""
        _batch.mark_verifying(self._begin(batch), batch.budget)

    def draft_ahead(self, batches: Sequence[Batch], seconds_left: float) -> bool:
        """Expands the nodes that the next drafts are likeliest to need. Returns False if none is worth it."""
        with self.interrupt_guard.interruptible():
            step: _batch.DraftStep[Session] = _batch.DraftStep()
            for batch in batches:
                step.offer_ahead([one for one in self._sessions_of(batch) if one], batch.budget)
            rows = count_rows_to_expand_ahead(step.rank(self._step_rows), seconds_left, self._costs)
            return self._run(step, rows, self._sessions.values())

    def end_ahead(self, batch: Batch) -> Drafts:
        """Each draft holds the one being verified, and what may follow each likely outcome."""
        return Drafts(*_batch.write_drafts_ahead(self._sessions_of(batch), batch.budget))

    @property
    def least_step_seconds(self) -> float:
        return self._costs.seconds(1)

    def _sessions_of(self, batch: Batch) -> list[Session | None]:
        return [self._sessions.get(request.id) for request in batch.requests]

    def _begin(self, batch: Batch) -> list[Session]:
        new = [request.id for request in batch.requests if request.id not in self._sessions]
        sessions = self._follow(batch.requests)
        _batch.begin_drafts(sessions, [request.max_depth for request in batch.requests])
        for session, request in zip(sessions, batch.requests, strict=True):
            if request.hint.tokens:
                session.set_hint(request.hint.tokens, request.hint.confidences)
        # If a long prompt were prefilled only while its verifier waits, the verifier would throttle the
        # drafter before the prefill ended.
        if batch.draft_budget.background_prefill:
            self._pending_prefill |= {request_id: self._sessions[request_id] for request_id in new}
        return sessions

    def _follow(self, requests: Sequence[DraftRequest]) -> list[Session]:
        """Returns the requests' sessions, each with its root at its sequence's last token."""
        sessions, commit = [], Commit()
        for request in requests:
            if request.id not in self._sessions:
                self._sessions[request.id] = Session(request.seq_data, self.runner, self.pool)
            self._sessions.move_to_end(request.id)
            sessions.append(self._sessions[request.id])
        changed = _batch.follow_sequences(sessions, commit)
        self.runner.commit(commit)
        for session in changed:
            session.settle_blocks()
        return sessions

    def _reserve(self, session: Session, end: int, busy: Collection[Session]) -> bool:
        # A chunk of prefill can shrink, so nobody is evicted for its window blocks.
        reserve = partial(session.table.reserve, max(end, session.slots), 0 if session.uncomputed else end)
        if reserve():
            return True
        spared = set(busy)
        idle = [other for other in self._sessions.values() if other not in spared]
        for make_room in (Session.drop_tree, Session.evict):
            for victim in idle:
                make_room(victim)
                if reserve():
                    return True
        return False

    def _run(self, step: "_batch.DraftStep[Session]", rows: int, busy: Collection[Session]) -> bool:
        """Expands the first offers, after any prefill that they need. Returns False if nothing could run."""
        short_of_room = step.take(rows, self._step_rows)
        reserved = [(session, end) for session, end in short_of_room if self._reserve(session, end, busy)]
        for session, end in reserved:
            session.table.extend(end)
        for session, end in step.cut_to_fit():
            # Half a step would leave a state that is neither the old nor the new one.
            self.interrupt_guard.clear()
            session.plan_saves(end)
        words, sampling, samples = step.lay_out(self.runner.config.vocab_size, DRAFT_TOP_K)
        segments, started = Step(words), time.perf_counter()
        if not segments:
            return False
        try:
            outputs = self.runner.execute(segments, SamplingBatch(sampling, samples))
        except InterruptedError:
            step.undo()
            return True
        self.runner.commit(step.confirmed)
        seconds = time.perf_counter() - started
        self._costs.record(segments.rows, seconds)
        if step.prefilled >= BLOCK_SIZE:
            self.prefill_cost.record(segments.rows, seconds)
        for session in step.accept(outputs.table, outputs.guesses):
            session.publish()
        return True
