"""Prefills each request's KV from the target's hidden states, and drafts for those that are up to date."""

import time
from collections import OrderedDict
from collections.abc import Sequence

import torch

from foredraft_drafter.draft_model.proposer import Batch
from foredraft_drafter.hidden_states.block_drafter import BlockDrafter
from foredraft_drafter.hidden_states.context import Chunk, Context, DraftBatch
from foredraft_drafter.hidden_states.level_drafter import LevelDrafter
from foredraft_engine.hidden_state_spec import HiddenStateSpec
from foredraft_engine.proposer import Draft, DraftBudget, DraftRequest, Drafts, HiddenStates, read_together
from foredraft_kv import BLOCK_SIZE
from foredraft_kv.pool import BlockPool

# The most hidden states in one prefill pass.
_CHUNK_ROWS = 512
# Only a context idle for this long is evicted, or two active ones would keep evicting each other.
_IDLE_SECONDS = 2.0


class HiddenStateProposer:
    """A request that finds no room loses its context, and gets no drafts until all of it fits again."""

    def __init__(
        self, spec: HiddenStateSpec, drafter: BlockDrafter | LevelDrafter, blocks: int, device: torch.device
    ) -> None:
        self.spec = spec
        self.drafter = drafter
        self.pool = BlockPool(blocks)
        self.device = device
        # Least recently used first.
        self._contexts: OrderedDict[int, Context] = OrderedDict()

    def covered(self, request_id: int) -> int:
        """How many of a request's tokens it has prefilled from their hidden states."""
        context = self._contexts.get(request_id)
        return context.covered if context else 0

    def release(self, request_id: int) -> None:
        if context := self._contexts.pop(request_id, None):
            context.release()

    def prefetch(self, requests: Sequence[DraftRequest]) -> None:
        with torch.inference_mode():
            self._prefill(requests)

    def propose(self, requests: Sequence[DraftRequest], draft_budget: DraftBudget) -> Drafts:
        return self.propose_batches([Batch(requests, draft_budget)])[0]

    def propose_batches(self, batches: Sequence[Batch]) -> list[Drafts]:
        """Drafts for several verifiers in shared passes."""
        drafts: dict[int, Draft] = {}
        with torch.inference_mode():
            self._prefill([request for batch in batches for request in batch.requests])
            if draft_batches := [
                draft_batch for draft_batch in map(self._draft_batch, batches) if draft_batch.requests
            ]:
                drafts = self.drafter.draft(draft_batches)
        return [Drafts.of(drafts.get(one.id) or Draft() for one in batch.requests) for batch in batches]

    def _draft_batch(self, batch: Batch) -> DraftBatch:
        draft_budget = batch.draft_budget
        worthwhile = any(threshold < draft_budget.hit_rate for threshold in draft_budget.min_accept_probs[:1])
        requests = [
            request
            for request in batch.requests
            if worthwhile and request.max_depth > 0
            if 0 < self.covered(request.id) == len(request.seq_data.tokens) - 1
        ]
        return DraftBatch(requests, [self._contexts[request.id] for request in requests], draft_budget)

    def _prefill(self, requests: Sequence[DraftRequest]) -> None:
        now = time.monotonic()
        for request in requests:
            if context := self._contexts.get(request.id):
                context.used_at = now
                self._contexts.move_to_end(request.id)
        chunks: list[Chunk] = []
        spans: list[tuple[HiddenStates, int, int]] = []
        room = _CHUNK_ROWS
        for request in {request.id: request for request in requests}.values():
            context = self._allocate(request, now)
            if not context or not request.hidden_states:
                continue
            stop = min(request.hidden_states.count, len(request.seq_data.tokens) - 1)
            while (count := min(stop - context.covered, _CHUNK_ROWS)) > 0:
                if count > room:
                    self._flush(chunks, spans)
                    chunks, spans, room = [], [], _CHUNK_ROWS
                chunks.append(Chunk(context, context.covered, count))
                spans.append((request.hidden_states, context.covered, context.covered + count))
                context.covered += count
                room -= count
        if chunks:
            self._flush(chunks, spans)

    def _flush(self, chunks: Sequence[Chunk], spans: Sequence[tuple[HiddenStates, int, int]]) -> None:
        self.drafter.model.prefill(chunks, read_together(spans, self.device).float())

    def _allocate(self, request: DraftRequest, now: float) -> Context | None:
        """Returns the request's context, with slots for all its tokens and a draft."""
        slots = len(request.seq_data.tokens) - 1 + self.drafter.spare_slots
        context = self._contexts.get(request.id)
        if not context:
            context = self._contexts[request.id] = Context(request.seq_data, self.pool)
        context.seq_data, context.used_at = request.seq_data, now
        while not context.reserve(slots):
            oldest_id, oldest = next(iter(self._contexts.items()))
            if now - oldest.used_at < _IDLE_SECONDS or slots > self.pool.size * BLOCK_SIZE:
                self.release(request.id)
                return None
            self.release(oldest_id)
        return context
