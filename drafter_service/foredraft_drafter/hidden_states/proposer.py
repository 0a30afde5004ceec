"""Prefills each request's KV from the target's hidden states, and drafts for those that are up to date."""

import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import Protocol

import torch

from foredraft_drafter.draft_model.proposer import Batch
from foredraft_drafter.hidden_states.context import Context, DraftBatch
from foredraft_drafter.hidden_states.runner import DraftRunner
from foredraft_drafter.hidden_states.transfers import upload
from foredraft_engine.hidden_state_spec import HiddenStateSpec
from foredraft_engine.proposer import DraftBudget, DraftRequest, Drafts, HiddenStates, read_together
from foredraft_kv import BLOCK_SIZE
from foredraft_kv.pool import BlockPool

# Only a context idle for this long is evicted, or two active ones would keep evicting each other.
_IDLE_SECONDS = 2.0


class Drafter(Protocol):
    """One way to build trees. A draft may write `spare_slots` slots beyond those that a context covers."""

    runner: DraftRunner
    spare_slots: int

    def store(self, contexts: Sequence[Context], counts: list[int], hidden_states: torch.Tensor) -> None:
        """Covers so many more tokens of each context, from hidden states on the runner's device."""

    def is_worth_drafting(self, request: DraftRequest, draft_budget: DraftBudget) -> bool: ...

    def draft(self, batches: Sequence[DraftBatch]) -> list[Drafts]: ...


class HiddenStateProposer:
    """A request that finds no room loses its context, and gets no drafts until all of it fits again."""

    def __init__(self, spec: HiddenStateSpec, drafter: Drafter) -> None:
        self.spec = spec
        self.drafter = drafter
        self.pool = BlockPool(drafter.runner.blocks)
        self.device = drafter.runner.device
        # Least recently used first.
        self._contexts: OrderedDict[int, Context] = OrderedDict()

    def covered(self, request_id: int) -> int:
        """How many of a request's tokens it has prefilled from their hidden states."""
        context = self._contexts.get(request_id)
        return context.covered if context else 0

    def release(self, request_id: int) -> None:
        if context := self._contexts.pop(request_id, None):
            context.table.shrink(0)

    def prefetch(self, requests: Sequence[DraftRequest]) -> None:
        if requests:
            self._prefill(requests)

    def propose(self, requests: Sequence[DraftRequest], draft_budget: DraftBudget) -> Drafts:
        return self.propose_batches([Batch(requests, draft_budget)])[0]

    def propose_batches(self, batches: Sequence[Batch]) -> list[Drafts]:
        """Drafts for several verifiers in shared passes."""
        self._prefill([request for batch in batches for request in batch.requests])
        return self.drafter.draft([self._begin(batch) for batch in batches])

    def _prefill(self, requests: Sequence[DraftRequest]) -> None:
        now, size = time.monotonic(), self.drafter.runner.pass_rows
        for request in requests:
            if context := self._contexts.get(request.id):
                context.used_at = now
                self._contexts.move_to_end(request.id)
        spans: dict[Context, tuple[HiddenStates, int, int]] = {}
        room = size
        for request in requests:
            context = self._allocate(request, now)
            if not context or not (hidden_states := request.hidden_states):
                continue
            stop = min(hidden_states.count, len(request.seq_data.tokens) - 1)
            for start in range(context.covered, stop, size):
                if (count := min(stop - start, size)) > room:
                    self._store(spans)
                    spans, room = {}, size
                spans[context] = hidden_states, start, start + count
                room -= count
        if spans:
            self._store(spans)

    def _store(self, spans: dict[Context, tuple[HiddenStates, int, int]]) -> None:
        rows = upload(read_together([*spans.values()]), self.device)
        self.drafter.store([*spans], [stop - start for _, start, stop in spans.values()], rows)

    def _begin(self, batch: Batch) -> DraftBatch:
        draft_budget = batch.draft_budget
        contexts: list[Context | None] = [None] * len(batch.requests)
        if not draft_budget.wants_nodes:
            return DraftBatch(batch, contexts)
        for at, request in enumerate(batch.requests):
            context = self._contexts.get(request.id)
            if not (context and 0 < context.covered == len(request.seq_data.tokens) - 1):
                continue
            if request.max_depth > 0 and self.drafter.is_worth_drafting(request, draft_budget):
                context.begin(request.max_depth, request.hint.tokens, request.hint.confidences)
                contexts[at] = context
        return DraftBatch(batch, contexts)

    def _allocate(self, request: DraftRequest, now: float) -> Context | None:
        """Returns the request's context, with slots for all its tokens and a draft."""
        slots = len(request.seq_data.tokens) - 1 + self.drafter.spare_slots
        context = self._contexts.get(request.id)
        if not context:
            context = self._contexts[request.id] = Context(request.seq_data, self.pool)
        context.sequence, context.used_at = request.seq_data.native, now
        while not context.reserve(slots):
            oldest_id, oldest = next(iter(self._contexts.items()))
            if now - oldest.used_at < _IDLE_SECONDS or slots > self.pool.size * BLOCK_SIZE:
                self.release(request.id)
                return None
            self.release(oldest_id)
        return context
