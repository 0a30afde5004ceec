"""Drafts with DFlash or DFlash2: one pass for all requests, and then a tree for each."""

import itertools
import math
import operator
import time
from collections.abc import Sequence
from functools import partial

from foredraft_drafter.features.block_tree import GuessesAfter, choose_trees
from foredraft_drafter.features.context import Context, Job
from foredraft_drafter.features.dflash import DFlash
from foredraft_drafter.features.guessing import Guesser, Guesses
from foredraft_drafter.features.selector import Selector
from foredraft_drafter.pricing import GUESSES
from foredraft_engine.proposer import Draft, DraftRequest, Effort

# Bounds the logits that exist at once.
_PASS_ROWS = 512


def _by_position(rows: Sequence[Guesses], depth: int, parent: int) -> Guesses:
    return rows[depth]


class BlockDrafter:
    def __init__(self, model: DFlash, guesser: Guesser, selector: Selector | None) -> None:
        self.model = model
        self.spare_slots = model.block_size
        self._guesser = guesser
        self._selector = selector
        # The least that a block has taken. An estimate that could rise might never be corrected.
        self._block_seconds = math.inf

    def draft(self, jobs: Sequence[Job]) -> dict[int, Draft]:
        """Returns drafts by request id."""
        paying = [
            [
                pair
                for pair in zip(job.requests, job.contexts, strict=True)
                if self._may_pay(pair[0], job.effort)
            ]
            for job in jobs
        ]
        pairs, size = list(itertools.chain(*paying)), _PASS_ROWS // self.model.block_size
        guesses = iter(
            [one for at in range(0, len(pairs), size) for one in self._guess(pairs[at : at + size])]
        )
        answers: dict[int, Draft] = {}
        for job, own in zip(jobs, paying, strict=True):
            requests = [request for request, _ in own]
            drafts = choose_trees(requests, [next(guesses) for _ in own], self.model.reach, job.effort)
            answers |= {request.id: draft for request, draft in zip(requests, drafts, strict=True)}
        return answers

    def _may_pay(self, request: DraftRequest, effort: Effort) -> bool:
        """Whether the tokens that the hint is likely to miss could make up for a block's time."""
        depth = min(self.model.reach, request.max_depth)
        missed = depth - sum(itertools.accumulate(request.hint.confidences[:depth], operator.mul))
        cost = effort.tokens_per_second * self._block_seconds if request.hint else 0
        return self._block_seconds == math.inf or missed * effort.hit_rate >= cost

    def _guess(self, pairs: Sequence[tuple[DraftRequest, Context]]) -> list[GuessesAfter]:
        started = time.perf_counter()
        requests = [request for request, _ in pairs]
        depth = min(self.model.reach, max(request.max_depth for request in requests))
        states, scores = self.model.predict([context for _, context in pairs], depth)
        guesses: list[GuessesAfter]
        if self._selector:
            guesses = self._selector.guess(states, scores, requests)
        else:
            transcripts = [request.transcript for request in requests]
            rows = self._guesser.guess(scores, transcripts, [[] for _ in requests], GUESSES)
            guesses = [partial(_by_position, rows[at : at + depth]) for at in range(0, len(rows), depth)]
        self._block_seconds = min(self._block_seconds, (time.perf_counter() - started) / len(pairs))
        return guesses
