"""Drafts with EAGLE-3, growing every request's tree by a level at a time for as long as that pays."""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from foredraft_drafter.draft_model.guess_tree import GuessTree, Node
from foredraft_drafter.draft_model.pricing import GUESSES, MIN_CHANCE, chance_needed, count_worth_a_step
from foredraft_drafter.hidden_states.attention import Span
from foredraft_drafter.hidden_states.context import Context, DraftBatch
from foredraft_drafter.hidden_states.eagle import Eagle
from foredraft_drafter.hidden_states.guessing import Guesser
from foredraft_engine.proposer import MAX_DRAFT_NODES, Draft, DraftBudget, DraftRequest
from foredraft_engine.step_costs import StepCosts

# As in the authors' trees. The model is trained on no more levels.
_LEVELS = 8
_WIDTH = 10
_MOST_STORED = 1 + (_LEVELS - 1) * _WIDTH
# Bounds the logits that exist at once, after the first level.
_PASS_ROWS = 512


class _Growth:
    """One request's tree. Its root takes the slot of the last token covered, and its other nodes the next."""

    def __init__(self, request: DraftRequest, context: Context) -> None:
        self.request = request
        self.context = context
        self.tree = GuessTree(request.seq_data.tokens[-1])
        self.tree.set_hint(request.hint)
        self.walked = [self.tree.root]
        # What each expanded node hands to its children.
        self.states: dict[Node | None, torch.Tensor] = {None: context.last_hidden_state}
        self._lineage = np.eye(_MOST_STORED, dtype=np.bool_)
        self._positions = np.arange(context.covered - 1 + _MOST_STORED)

    def walk(self, draft_budget: DraftBudget) -> None:
        nodes = self.tree.walk(draft_budget, self.request.max_depth, MIN_CHANCE)
        self.walked = list(itertools.islice(nodes, MAX_DRAFT_NODES))

    def frontier(self) -> Iterator[Node]:
        """The likeliest nodes that can be expanded next."""
        ends, max_depth = self.request.seq_data.params.end_token_ids, self.request.max_depth
        ready = (
            node
            for node in self.walked
            if node.place is None and node.parent in self.states
            if node.depth < max_depth and node.token not in ends
        )
        return itertools.islice(ready, _WIDTH)

    def store(self, nodes: Sequence[Node]) -> Span:
        start, first = self.context.covered - 1, len(self.tree.stored)
        for place, node in enumerate(nodes, first):
            self.tree.store(node)
            self._positions[start + place] = start + node.depth
            if node.parent:
                self._lineage[place] |= self._lineage[node.parent.place]
        stop = len(self.tree.stored)
        keys = slice(start + stop)
        lineage = self._lineage[first:stop, :stop] if first else None
        return Span(len(nodes), self.context.slots[keys], self._positions[keys], lineage)


@dataclass(frozen=True, slots=True)
class _LevelExpansion:
    growth: _Growth
    node: Node
    # The tokens that expanding the node is expected to add to the verifier's step.
    gain: float


class LevelDrafter:
    spare_slots = _MOST_STORED

    def __init__(self, model: Eagle, guesser: Guesser) -> None:
        self.model = model
        # The first level always runs, so there is a measurement before one is needed.
        self.costs = StepCosts({})
        self._guesser = guesser

    def draft(self, draft_batches: Sequence[DraftBatch]) -> dict[int, Draft]:
        """Returns drafts by request id."""
        deadline = time.perf_counter() + min(
            draft_batch.draft_budget.seconds for draft_batch in draft_batches
        )
        # Every verifier waits for every level.
        tokens_per_second = sum(draft_batch.draft_budget.tokens_per_second for draft_batch in draft_batches)
        by_draft_batch = [
            list(map(_Growth, draft_batch.requests, draft_batch.contexts)) for draft_batch in draft_batches
        ]
        chosen = [
            _LevelExpansion(growth, growth.tree.root, 1.0) for growths in by_draft_batch for growth in growths
        ]
        for _ in range(_LEVELS):
            self._expand(chosen)
            grown = {candidate.growth for candidate in chosen}
            candidates = []
            for draft_batch, growths in zip(draft_batches, by_draft_batch, strict=True):
                for growth in grown.intersection(growths):
                    growth.walk(draft_batch.draft_budget)
                candidates += self._candidates(growths, draft_batch.draft_budget)
            candidates.sort(key=lambda candidate: -candidate.gain)
            gains = (candidate.gain for candidate in candidates[:_PASS_ROWS])
            chosen = candidates[: count_worth_a_step(gains, tokens_per_second, self.costs)]
            if not chosen or time.perf_counter() + self.costs.seconds(len(chosen)) > deadline:
                break
        return {
            one.request.id: one.tree.to_draft(one.walked) for growths in by_draft_batch for one in growths
        }

    @staticmethod
    def _candidates(growths: Sequence[_Growth], draft_budget: DraftBudget) -> list[_LevelExpansion]:
        bar = chance_needed((growth.walked for growth in growths), draft_budget)
        return [
            _LevelExpansion(growth, node, gain * (1 - node.already_known))
            for growth in growths
            for node in growth.frontier()
            if (gain := node.chance * draft_budget.hit_rate - bar) > 0
        ]

    def _expand(self, chosen: Sequence[_LevelExpansion]) -> None:
        started = time.perf_counter()
        by_growth: dict[_Growth, list[Node]] = {}
        for candidate in chosen:
            by_growth.setdefault(candidate.growth, []).append(candidate.node)
        rows = [(growth, node) for growth, nodes in by_growth.items() for node in nodes]
        states, scores = self.model.predict(
            [growth.store(nodes) for growth, nodes in by_growth.items()],
            torch.stack([growth.states[node.parent] for growth, node in rows]),
            [node.token for _, node in rows],
            [growth.context for growth, _ in rows],
        )
        sequences = [growth.request.seq_data for growth, _ in rows]
        guesses = self._guesser.guess(scores, sequences, [node.path() for _, node in rows], GUESSES)
        for (growth, node), state, own in zip(rows, states, guesses, strict=True):
            growth.states[node] = state
            node.set_guesses(own)
        self.costs.record(len(rows), time.perf_counter() - started)
