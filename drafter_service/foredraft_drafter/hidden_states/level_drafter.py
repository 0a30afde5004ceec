"""Drafts with EAGLE-3, growing every request's tree by a level while the gain exceeds the cost."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from foredraft_drafter.draft_model.pricing import DRAFT_TOP_K, count_rows_to_expand
from foredraft_drafter.hidden_states.attention import Span
from foredraft_drafter.hidden_states.context import Context, DraftBatch
from foredraft_drafter.hidden_states.eagle import Eagle
from foredraft_drafter.hidden_states.guessing import DraftSampler
from foredraft_engine import _batch
from foredraft_engine.proposer import Draft, DraftBudget, DraftRequest, Drafts
from foredraft_engine.step_costs import StepCosts

# As in the authors' trees. The model is trained on no more levels.
_LEVELS = 8
_WIDTH = 10
_MAX_STORED = 1 + (_LEVELS - 1) * _WIDTH
# Bounds the logits that exist at once, after the first level.
_PASS_ROWS = 512


class _TreeState(_batch.GuessTree):
    """One request's tree. Its root takes the slot of the last token covered, and its other nodes the next."""

    def __init__(self, request: DraftRequest, context: Context) -> None:
        super().__init__(request.seq_data.native)
        self.request = request
        self.context = context
        self.max_depth = request.max_depth
        self.set_hint(request.hint.tokens, request.hint.confidences)
        # The hidden state that each expanded node passes to its children. The root's parent is -1.
        self.states = {-1: context.last_hidden_state}
        self._tree_mask = np.eye(_MAX_STORED, dtype=np.bool_)
        self._positions = np.arange(context.covered - 1 + _MAX_STORED)

    def store_level(self, nodes: Sequence[int]) -> Span:
        start, first = self.context.covered - 1, len(self.states) - 1
        for index, node in enumerate(nodes, first):
            self.store(node)
            guess = self.node(node)
            self._positions[start + index] = start + guess.depth
            if node:
                self._tree_mask[index] |= self._tree_mask[self.node(guess.parent).cache_index]
        stop = first + len(nodes)
        keys = slice(start + stop)
        tree_mask = self._tree_mask[first:stop, :stop] if first else None
        return Span(len(nodes), self.context.slots[keys], self._positions[keys], tree_mask)


@dataclass(frozen=True, slots=True)
class _LevelExpansion:
    tree_state: _TreeState
    node: int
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
            _LevelExpansion(tree_state, 0, 1.0)
            for tree_states in by_draft_batch
            for tree_state in tree_states
        ]
        for _ in range(_LEVELS):
            self._expand(chosen)
            candidates = []
            for draft_batch, tree_states in zip(draft_batches, by_draft_batch, strict=True):
                candidates += self._candidates(tree_states, draft_batch.draft_budget)
            candidates.sort(key=lambda candidate: -candidate.gain)
            gains = np.array([candidate.gain for candidate in candidates[:_PASS_ROWS]])
            chosen = candidates[: count_rows_to_expand(gains, tokens_per_second, self.costs)]
            if not chosen or time.perf_counter() + self.costs.seconds(len(chosen)) > deadline:
                break
        trees = [tree_state for tree_states in by_draft_batch for tree_state in tree_states]
        return dict(zip((one.request.id for one in trees), Drafts(*_batch.write_drafts(trees)), strict=True))

    @staticmethod
    def _candidates(tree_states: Sequence[_TreeState], draft_budget: DraftBudget) -> list[_LevelExpansion]:
        threshold = _batch.walk_trees(tree_states, _batch.Budget(draft_budget))
        return [
            _LevelExpansion(tree_state, node, gain * (1 - hint_coverage))
            for tree_state in tree_states
            for node, prob, hint_coverage in tree_state.frontier(_WIDTH)
            if (gain := prob * draft_budget.hit_rate - threshold) > 0
        ]

    def _expand(self, chosen: Sequence[_LevelExpansion]) -> None:
        started = time.perf_counter()
        by_tree: dict[_TreeState, list[int]] = {}
        for candidate in chosen:
            by_tree.setdefault(candidate.tree_state, []).append(candidate.node)
        rows = [(tree_state, node) for tree_state, nodes in by_tree.items() for node in nodes]
        states, scores = self.model.predict(
            [tree_state.store_level(nodes) for tree_state, nodes in by_tree.items()],
            torch.stack([tree_state.states[tree_state.node(node).parent] for tree_state, node in rows]),
            [tree_state.node(node).token for tree_state, node in rows],
            [tree_state.context for tree_state, _ in rows],
        )
        sequences = [tree_state.request.seq_data for tree_state, _ in rows]
        paths = [tree_state.path(node) for tree_state, node in rows]
        guesses = self._draft_sampler.guess(scores, sequences, paths, DRAFT_TOP_K)
        for (tree_state, node), state, top_tokens in zip(rows, states, guesses, strict=True):
            tree_state.states[node] = state
            for rank, (token, confidence) in enumerate(top_tokens):
                tree_state.add_guess(node, token, min(1.0, confidence), rank == 0)
        self.costs.record(len(rows), time.perf_counter() - started)
