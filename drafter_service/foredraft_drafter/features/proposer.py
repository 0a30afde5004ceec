"""Keeps each request's context level with the target's features, and drafts where it is."""

import time
from collections import OrderedDict
from collections.abc import Sequence

import torch

from foredraft_drafter.draft_model import Batch
from foredraft_drafter.features.block_drafter import BlockDrafter
from foredraft_drafter.features.context import Chunk, Context, Job
from foredraft_drafter.features.level_drafter import LevelDrafter
from foredraft_engine.feature_spec import FeatureSpec
from foredraft_engine.proposer import Draft, DraftRequest, Effort, Features, read_together
from foredraft_kv import BLOCK_SIZE
from foredraft_kv.pool import BlockPool

# Bounds the features that are taken in at once.
_CHUNK_ROWS = 512
# Only a context unused for so long yields its room. Two in use would take turns at being read again.
_IDLE_SECONDS = 2.0


class FeatureProposer:
    """A request that finds no room loses its context, and gets no drafts until all of it fits again."""

    works_ahead = False

    def __init__(
        self, spec: FeatureSpec, drafter: BlockDrafter | LevelDrafter, blocks: int, device: torch.device
    ) -> None:
        self.spec = spec
        self.drafter = drafter
        self.pool = BlockPool(blocks)
        self.device = device
        # The longest unused first.
        self._contexts: OrderedDict[int, Context] = OrderedDict()

    def covered(self, request_id: int) -> int:
        """How many of a request's features it has taken in."""
        context = self._contexts.get(request_id)
        return context.covered if context else 0

    def release(self, request_id: int) -> None:
        if context := self._contexts.pop(request_id, None):
            context.release()

    def read_ahead(self, requests: Sequence[DraftRequest]) -> None:
        with torch.inference_mode():
            self._take_in(requests)

    def propose(self, requests: Sequence[DraftRequest], effort: Effort) -> list[Draft]:
        return self.propose_batches([Batch(requests, effort)])[0]

    def propose_batches(self, batches: Sequence[Batch]) -> list[list[Draft]]:
        """Drafts for several verifiers in shared passes."""
        drafts: dict[int, Draft] = {}
        with torch.inference_mode():
            self._take_in([request for batch in batches for request in batch.requests])
            if jobs := [job for job in map(self._job, batches) if job.requests]:
                drafts = self.drafter.draft(jobs)
        return [[drafts.get(request.id) or Draft() for request in batch.requests] for batch in batches]

    def _job(self, batch: Batch) -> Job:
        effort = batch.effort
        pays = any(price < effort.hit_rate for price in effort.row_prices[:1])
        requests = [
            request
            for request in batch.requests
            if pays and request.max_depth > 0
            if 0 < self.covered(request.id) == len(request.transcript.tokens) - 1
        ]
        return Job(requests, [self._contexts[request.id] for request in requests], effort)

    def _take_in(self, requests: Sequence[DraftRequest]) -> None:
        now = time.monotonic()
        for request in requests:
            if context := self._contexts.get(request.id):
                context.used_at = now
                self._contexts.move_to_end(request.id)
        chunks: list[Chunk] = []
        spans: list[tuple[Features, int, int]] = []
        room = _CHUNK_ROWS
        for request in {request.id: request for request in requests}.values():
            context = self._make_room(request, now)
            if not context or not request.features:
                continue
            stop = min(request.features.count, len(request.transcript.tokens) - 1)
            while (count := min(stop - context.covered, _CHUNK_ROWS)) > 0:
                if count > room:
                    self._flush(chunks, spans)
                    chunks, spans, room = [], [], _CHUNK_ROWS
                chunks.append(Chunk(context, context.covered, count))
                spans.append((request.features, context.covered, context.covered + count))
                context.covered += count
                room -= count
        if chunks:
            self._flush(chunks, spans)

    def _flush(self, chunks: Sequence[Chunk], spans: Sequence[tuple[Features, int, int]]) -> None:
        self.drafter.model.take_in(chunks, read_together(spans, self.device).float())

    def _make_room(self, request: DraftRequest, now: float) -> Context | None:
        """Returns the request's context, with slots for all its tokens and a draft."""
        slots = len(request.transcript.tokens) - 1 + self.drafter.spare_slots
        context = self._contexts.get(request.id)
        if not context:
            context = self._contexts[request.id] = Context(request.transcript, self.pool)
        context.transcript, context.used_at = request.transcript, now
        while not context.reserve(slots):
            oldest_id, oldest = next(iter(self._contexts.items()))
            if now - oldest.used_at < _IDLE_SECONDS or slots > self.pool.size * BLOCK_SIZE:
                self.release(request.id)
                return None
            self.release(oldest_id)
        return context
