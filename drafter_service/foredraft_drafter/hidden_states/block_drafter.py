"""Drafts with DFlash or DFlash2: one pass for all requests, and then a tree for each."""

import itertools
import math
import operator
import time
from collections.abc import Sequence
from functools import partial

from foredraft_drafter.draft_model.pricing import DRAFT_TOP_K
from foredraft_drafter.hidden_states.block_tree import CandidatesAfter, choose_trees
from foredraft_drafter.hidden_states.context import Context, DraftBatch
from foredraft_drafter.hidden_states.dflash import DFlash
from foredraft_drafter.hidden_states.guessing import Candidates, DraftSampler
from foredraft_drafter.hidden_states.selector import Selector
from foredraft_engine.proposer import Draft, DraftBudget, DraftRequest

# Bounds the logits that exist at once.
_PASS_ROWS = 512


def _by_position(rows: Sequence[Candidates], depth: int, parent: int) -> Candidates:
    return rows[depth]


class BlockDrafter:
    def __init__(self, model: DFlash, draft_sampler: DraftSampler, selector: Selector | None) -> None:
        self.model = model
        self.spare_slots = model.block_size
        self._draft_sampler = draft_sampler
        self._selector = selector
        # The fastest time seen for a block. A high estimate would stop drafting, and never be corrected.
        self._block_seconds = math.inf

    def draft(self, draft_batches: Sequence[DraftBatch]) -> dict[int, Draft]:
        """Returns drafts by request id."""
        selected = [
            [
                pair
                for pair in zip(draft_batch.requests, draft_batch.contexts, strict=True)
                if self._is_worth_drafting(pair[0], draft_batch.draft_budget)
            ]
            for draft_batch in draft_batches
        ]
        pairs, size = list(itertools.chain(*selected)), _PASS_ROWS // self.model.block_size
        guesses = iter(
            [one for at in range(0, len(pairs), size) for one in self._guess(pairs[at : at + size])]
        )
        by_request: dict[int, Draft] = {}
        for draft_batch, batch_pairs in zip(draft_batches, selected, strict=True):
            requests = [request for request, _ in batch_pairs]
            drafts = choose_trees(
                requests, [next(guesses) for _ in batch_pairs], self.model.reach, draft_batch.draft_budget
            )
            by_request |= {request.id: draft for request, draft in zip(requests, drafts, strict=True)}
        return by_request

    def _is_worth_drafting(self, request: DraftRequest, draft_budget: DraftBudget) -> bool:
        """Whether the tokens that the hint is likely to miss could make up for a block's time."""
        depth = min(self.model.reach, request.max_depth)
        missed = depth - sum(itertools.accumulate(request.hint.confidences[:depth], operator.mul))
        cost = draft_budget.tokens_per_second * self._block_seconds if request.hint else 0
        return self._block_seconds == math.inf or missed * draft_budget.hit_rate >= cost

    def _guess(self, pairs: Sequence[tuple[DraftRequest, Context]]) -> list[CandidatesAfter]:
        started = time.perf_counter()
        requests = [request for request, _ in pairs]
        depth = min(self.model.reach, max(request.max_depth for request in requests))
        states, scores = self.model.predict([context for _, context in pairs], depth)
        guesses: list[CandidatesAfter]
        if self._selector:
            guesses = self._selector.guess(states, scores, requests)
        else:
            sequences = [request.seq_data for request in requests]
            rows = self._draft_sampler.guess(scores, sequences, [[] for _ in requests], DRAFT_TOP_K)
            guesses = [partial(_by_position, rows[at : at + depth]) for at in range(0, len(rows), depth)]
        self._block_seconds = min(self._block_seconds, (time.perf_counter() - started) / len(pairs))
        return guesses
