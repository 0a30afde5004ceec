"""Drafts with a small model, growing each request's tree while the expected gain exceeds the cost."""

import itertools
import math
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from foredraft_drafter.draft_model.guess_tree import Node
from foredraft_drafter.draft_model.interrupt_guard import InterruptGuard
from foredraft_drafter.draft_model.pricing import (
    DRAFT_TOP_K,
    MIN_PATH_PROB,
    count_rows_to_expand,
    count_rows_to_expand_ahead,
    likely_verified,
    min_useful_prob,
    seconds_to_verify,
)
from foredraft_drafter.draft_model.session import Session
from foredraft_engine.backends.choice import GPU_MAX_OUTPUTS
from foredraft_engine.proposer import MAX_DRAFT_NODES, Draft, DraftBudget, DraftRequest
from foredraft_engine.runner import Runner
from foredraft_engine.sampling import SamplingMetadata
from foredraft_engine.step import Segment
from foredraft_engine.step_costs import StepCosts
from foredraft_kv import BLOCK_SIZE
from foredraft_kv.costs import PrefillCost
from foredraft_kv.pool import BlockPool

# Bounds a step, because a verifier that asks for a draft has to wait for the step under way.
_STEP_ROWS, _GPU_STEP_ROWS = 64, 1024
# Discounts a node's gain: an unsure model spreads the probability over children too weak to verify.
_GAIN_DISCOUNT = 2 / 3


@dataclass(frozen=True)
class Batch:
    """One verifier's requests."""

    requests: Sequence[DraftRequest]
    draft_budget: DraftBudget


@dataclass(frozen=True, slots=True)
class _Expansion:
    session: Session
    node: Node
    # The tokens that expanding the node is expected to add to the verifier's step.
    gain: float


class DraftModelProposer:
    # In a verifier's process it has no thread of its own.
    drafts_ahead = False

    def __init__(self, runner: Runner, costs: StepCosts | None = None) -> None:
        self.runner = runner
        self._step_rows = _GPU_STEP_ROWS if runner.on_gpu else _STEP_ROWS
        self.pool = BlockPool(runner.blocks)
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
        for request in requests:
            self._pending_prefill[request.id] = self._session(request)
        for _ in range(self._chunks_per_call):
            self.prefill_chunk()

    def propose(self, requests: Sequence[DraftRequest], draft_budget: DraftBudget) -> list[Draft]:
        return self.propose_batches([Batch(requests, draft_budget)])[0]

    def release(self, request_id: int) -> None:
        self._pending_prefill.pop(request_id, None)
        if session := self._sessions.pop(request_id, None):
            session.evict()

    def await_prefix(self, request: DraftRequest) -> None:
        """Delays a new request's prefill until `resume`, while its prefix is being fetched."""
        self._session(request).fetching = True

    def resume(self, request_id: int) -> None:
        session = self._sessions.get(request_id)
        if session and session.fetching:
            session.fetching = False
            session.evict()
            session.follow_sequence()
            self._pending_prefill[request_id] = session

    def propose_batches(self, batches: Sequence[Batch]) -> list[list[Draft]]:
        """Drafts for several verifiers in shared steps."""
        self.interrupt_guard.clear()
        deadline = time.perf_counter() + min(batch.draft_budget.seconds for batch in batches)
        # Every verifier waits for every step.
        tokens_per_second = sum(batch.draft_budget.tokens_per_second for batch in batches)
        busy = set()
        for batch in batches:
            for request in batch.requests:
                is_new = request.id not in self._sessions
                busy.add(session := self._session(request))
                session.tree.set_hint(request.hint)
                # If a long prompt were prefilled only while its verifier waits, the verifier would throttle
                # the drafter before the prefill ended.
                if is_new and batch.draft_budget.background_prefill:
                    self._pending_prefill[request.id] = session

        for steps in itertools.count():
            walks = [self._walk(batch) for batch in batches]
            candidates = [one for pair in zip(batches, walks, strict=True) for one in self._candidates(*pair)]
            chosen = self._select(candidates, tokens_per_second)
            # The first step always runs, or a slow drafter would never catch up.
            late = steps > 0 and time.perf_counter() + self._costs.seconds(len(chosen)) > deadline
            if late or not self._step(chosen, busy):
                break

        drafts = []
        for batch, batch_walks in zip(batches, walks, strict=True):
            sessions = [self._sessions[request.id] for request in batch.requests]
            for session, nodes in zip(
                sessions, likely_verified(batch_walks, batch.draft_budget), strict=True
            ):
                session.verifying = nodes
            drafts.append([one.tree.to_draft(walk) for one, walk in zip(sessions, batch_walks, strict=True)])
        return drafts

    def prefill_chunk(self) -> bool:
        """Prefills one chunk of a sequence that it is behind on. Returns False if there is none."""
        while self._pending_prefill:
            request_id, session = next(iter(self._pending_prefill.items()))
            if (
                session.uncomputed
                and self._can_run(session)
                and self._step([_Expansion(session, session.tree.root, 0)], set())
            ):
                return True
            del self._pending_prefill[request_id]
        return False

    def seconds_to_verify(self, batch: Batch) -> float:
        """How long the verifier will take to verify the drafts just made for this batch."""
        return seconds_to_verify(self._walk(batch), batch.draft_budget)

    def draft_ahead(self, batches: Sequence[Batch], seconds_left: float) -> bool:
        """Expands the nodes that the next drafts are likeliest to need. Returns False if none is worth it."""
        with self.interrupt_guard.interruptible():
            return self._step(self._select_ahead(batches, seconds_left), set(self._sessions.values()))

    def _select_ahead(self, batches: Sequence[Batch], seconds_left: float) -> list[_Expansion]:
        candidates = []
        for batch in batches:
            for request in batch.requests:
                session = self._sessions.get(request.id)
                if session and self._can_run(session) and len(session.tree.stored) < MAX_DRAFT_NODES:
                    # Room for the draft being verified, its bonus token, and the draft after that.
                    depth = 2 * request.max_depth + 1
                    candidates += [
                        _Expansion(session, node, prob)
                        for node, prob in session.lookahead(batch.draft_budget).expansion_probs()
                        if self._can_expand(session, node, depth)
                    ]
        # The sort is stable and no child gains more than its parent, so parents stay ahead.
        candidates.sort(key=lambda candidate: -candidate.gain)
        probs = [candidate.gain for candidate in candidates[: self._step_rows]]
        return candidates[: count_rows_to_expand_ahead(probs, seconds_left, self._costs)]

    def _session(self, request: DraftRequest) -> Session:
        if request.id not in self._sessions:
            self._sessions[request.id] = Session(request.seq_data, self.runner, self.pool)
        self._sessions.move_to_end(request.id)
        session = self._sessions[request.id]
        session.follow_sequence()
        return session

    def _can_run(self, session: Session) -> bool:
        return not session.fetching and session.length <= self.runner.context_length

    def _can_expand(self, session: Session, node: Node, max_depth: int) -> bool:
        return (
            node.cache_index is None
            and not session.fetching
            and node.depth < max_depth
            and session.length + node.depth <= self.runner.context_length
            and (node.parent is None or node.token not in session.seq_data.params.end_token_ids)
        )

    def _walk(self, batch: Batch) -> list[list[Node]]:
        walks = (
            self._sessions[one.id].tree.walk(batch.draft_budget, one.max_depth, MIN_PATH_PROB)
            for one in batch.requests
        )
        return [list(itertools.islice(walk, MAX_DRAFT_NODES)) for walk in walks]

    def _candidates(self, batch: Batch, walks: list[list[Node]]) -> list[_Expansion]:
        threshold = min_useful_prob(walks, batch.draft_budget)
        candidates = []
        for request, walk in zip(batch.requests, walks, strict=True):
            session = self._sessions[request.id]
            reachable: set[Node | None] = {None, *session.tree.stored}
            for node in walk:
                gain = node.prob * batch.draft_budget.hit_rate - threshold
                if gain <= 0:
                    break
                if node.parent in reachable and self._can_expand(session, node, request.max_depth):
                    reachable.add(node)
                    candidates.append(
                        _Expansion(session, node, gain * _GAIN_DISCOUNT * (1 - node.hint_coverage))
                    )
        return candidates

    def _select(self, candidates: list[_Expansion], tokens_per_second: float) -> list[_Expansion]:
        # The sort is stable, so parents stay ahead of their children.
        candidates.sort(key=lambda candidate: -candidate.node.prob)
        gains = [one.gain for one in candidates[: GPU_MAX_OUTPUTS if self.runner.on_gpu else None]]
        return candidates[: count_rows_to_expand(gains, tokens_per_second, self._costs)]

    def _reserve(self, session: Session, slots: int, busy: set[Session]) -> bool:
        if session.table.reserve(slots):
            return True
        idle = [other for other in self._sessions.values() if other not in busy and other is not session]
        for make_room in (Session.drop_tree, Session.evict):
            for victim in idle:
                make_room(victim)
                if session.table.reserve(slots):
                    return True
        return False

    def _step(self, chosen: Sequence[_Expansion], busy: set[Session]) -> bool:
        """Expands the chosen nodes, after any prefill that they need. Returns False if nothing could run."""
        nodes_by_session: dict[Session, list[Node]] = {}
        for candidate in chosen:
            nodes_by_session.setdefault(candidate.session, []).append(candidate.node)
        segments: dict[Session, Segment] = {}
        expanded = []
        prefill_budget = self._step_rows
        for session in sorted(nodes_by_session, key=lambda session: session.uncomputed):
            nodes = nodes_by_session[session]
            count = min(session.uncomputed, prefill_budget)
            if count < session.uncomputed:
                nodes = []
            if (count or nodes) and self._reserve(session, session.slots_needed(len(nodes)), busy):
                prefill_budget -= count
                segments[session] = session.schedule(count, nodes)
                expanded += [(session, node) for node in nodes]
        if not segments:
            return False

        sampler_inputs = [
            SamplingMetadata(row, session.seq_data, node.path(), guesses=DRAFT_TOP_K)
            for row, (session, node) in enumerate(expanded)
        ]
        started = time.perf_counter()
        try:
            outputs = self.runner.execute(list(segments.values()), sampler_inputs)
        except InterruptedError:
            for session, segment in segments.items():
                session.unschedule(segment)
            return True
        rows, seconds = sum(len(one.tokens) for one in segments.values()), time.perf_counter() - started
        self._costs.record(rows, seconds)
        if self._step_rows - prefill_budget >= BLOCK_SIZE:
            self.prefill_cost.record(rows, seconds)
        for (_, node), output in zip(expanded, outputs, strict=True):
            node.set_children(output.guesses)
        for session in nodes_by_session:
            session.publish()
        return True
