"""Drafts with EAGLE-3, growing every request's tree by a level while the gain exceeds the cost."""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from foredraft_drafter.draft_model.guess_tree import CandidateTree, Node
from foredraft_drafter.draft_model.pricing import (
    DRAFT_TOP_K,
    MIN_PATH_PROB,
    count_rows_to_expand,
    min_useful_prob,
)
from foredraft_drafter.hidden_states.attention import Span
from foredraft_drafter.hidden_states.context import Context, DraftBatch
from foredraft_drafter.hidden_states.eagle import Eagle
from foredraft_drafter.hidden_states.guessing import DraftSampler
from foredraft_engine.proposer import MAX_DRAFT_NODES, Draft, DraftBudget, DraftRequest
from foredraft_engine.step_costs import StepCosts

# As in the authors' trees. The model is trained on no more levels.
_LEVELS = 8
_WIDTH = 10
_MAX_STORED = 1 + (_LEVELS - 1) * _WIDTH
# Bounds the logits that exist at once, after the first level.
_PASS_ROWS = 512


class _TreeState:
    """One request's tree. Its root takes the slot of the last token covered, and its other nodes the next."""

    def __init__(self, request: DraftRequest, context: Context) -> None:
        self.request = request
        self.context = context
        self.tree = CandidateTree(request.seq_data.tokens[-1])
        self.tree.set_hint(request.hint)
        self.walked = [self.tree.root]
        # The hidden state that each expanded node passes to its children.
        self.states: dict[Node | None, torch.Tensor] = {None: context.last_hidden_state}
        self._tree_mask = np.eye(_MAX_STORED, dtype=np.bool_)
        self._positions = np.arange(context.covered - 1 + _MAX_STORED)

    def walk(self, draft_budget: DraftBudget) -> None:
        nodes = self.tree.walk(draft_budget, self.request.max_depth, MIN_PATH_PROB)
        self.walked = list(itertools.islice(nodes, MAX_DRAFT_NODES))

    def frontier(self) -> Iterator[Node]:
        """The likeliest nodes that can be expanded next."""
        ends, max_depth = self.request.seq_data.params.end_token_ids, self.request.max_depth
        ready = (
            node
            for node in self.walked
            if node.cache_index is None and node.parent in self.states
            if node.depth < max_depth and node.token not in ends
        )
        return itertools.islice(ready, _WIDTH)

    def store(self, nodes: Sequence[Node]) -> Span:
        start, first = self.context.covered - 1, len(self.tree.stored)
        for index, node in enumerate(nodes, first):
            self.tree.store(node)
            self._positions[start + index] = start + node.depth
            if node.parent:
                self._tree_mask[index] |= self._tree_mask[node.parent.cache_index]
        stop = len(self.tree.stored)
        keys = slice(start + stop)
        tree_mask = self._tree_mask[first:stop, :stop] if first else None
        return Span(len(nodes), self.context.slots[keys], self._positions[keys], tree_mask)


@dataclass(frozen=True, slots=True)
class _LevelExpansion:
    tree_state: _TreeState
    node: Node
    # The tokens that expanding the node is expected to add to the verifier's step.
    gain: float


class LevelDrafter:
    spare_slots = _MAX_STORED

    def __init__(self, model: Eagle, draft_sampler: DraftSampler) -> None:
        self.model = model
        # The first level always runs, so there is a measurement before one is needed.
        self.costs = StepCosts({})
        self._draft_sampler = draft_sampler

    def draft(self, draft_batches: Sequence[DraftBatch]) -> dict[int, Draft]:
        """Returns drafts by request id."""
        deadline = time.perf_counter() + min(
            draft_batch.draft_budget.seconds for draft_batch in draft_batches
        )
        # Every verifier waits for every level.
        tokens_per_second = sum(draft_batch.draft_budget.tokens_per_second for draft_batch in draft_batches)
        by_draft_batch = [
            list(map(_TreeState, draft_batch.requests, draft_batch.contexts)) for draft_batch in draft_batches
        ]
        chosen = [
            _LevelExpansion(tree_state, tree_state.tree.root, 1.0)
            for tree_states in by_draft_batch
            for tree_state in tree_states
        ]
        for _ in range(_LEVELS):
            self._expand(chosen)
            grown = {candidate.tree_state for candidate in chosen}
            candidates = []
            for draft_batch, tree_states in zip(draft_batches, by_draft_batch, strict=True):
                for tree_state in grown.intersection(tree_states):
                    tree_state.walk(draft_batch.draft_budget)
                candidates += self._candidates(tree_states, draft_batch.draft_budget)
            candidates.sort(key=lambda candidate: -candidate.gain)
            gains = (candidate.gain for candidate in candidates[:_PASS_ROWS])
            chosen = candidates[: count_rows_to_expand(gains, tokens_per_second, self.costs)]
            if not chosen or time.perf_counter() + self.costs.seconds(len(chosen)) > deadline:
                break
        return {
            one.request.id: one.tree.to_draft(one.walked)
            for tree_states in by_draft_batch
            for one in tree_states
        }

    @staticmethod
    def _candidates(tree_states: Sequence[_TreeState], draft_budget: DraftBudget) -> list[_LevelExpansion]:
        threshold = min_useful_prob((tree_state.walked for tree_state in tree_states), draft_budget)
        return [
            _LevelExpansion(tree_state, node, gain * (1 - node.hint_coverage))
            for tree_state in tree_states
            for node in tree_state.frontier()
            if (gain := node.prob * draft_budget.hit_rate - threshold) > 0
        ]

    def _expand(self, chosen: Sequence[_LevelExpansion]) -> None:
        started = time.perf_counter()
        by_tree: dict[_TreeState, list[Node]] = {}
        for candidate in chosen:
            by_tree.setdefault(candidate.tree_state, []).append(candidate.node)
        rows = [(tree_state, node) for tree_state, nodes in by_tree.items() for node in nodes]
        states, scores = self.model.predict(
            [tree_state.store(nodes) for tree_state, nodes in by_tree.items()],
            torch.stack([tree_state.states[node.parent] for tree_state, node in rows]),
            [node.token for _, node in rows],
            [tree_state.context for tree_state, _ in rows],
        )
        sequences = [tree_state.request.seq_data for tree_state, _ in rows]
        guesses = self._draft_sampler.guess(scores, sequences, [node.path() for _, node in rows], DRAFT_TOP_K)
        for (tree_state, node), state, top_tokens in zip(rows, states, guesses, strict=True):
            tree_state.states[node] = state
            node.set_children(top_tokens)
        self.costs.record(len(rows), time.perf_counter() - started)
