"""Drafts with EAGLE-3 or an MTP head, growing the trees by a level while the gain exceeds the cost."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch

from foredraft_drafter.draft_model.pricing import DRAFT_TOP_K, count_rows_to_expand
from foredraft_drafter.draft_model.proposer import Batch
from foredraft_drafter.hidden_states.context import Context, DraftBatch
from foredraft_drafter.hidden_states.runner import DraftRunner
from foredraft_drafter.hidden_states.transfers import upload
from foredraft_engine import _batch
from foredraft_engine.proposer import DraftBudget, DraftRequest, Drafts
from foredraft_engine.sampling import SamplingBatch
from foredraft_engine.step_costs import StepCosts

# As in the authors' trees. The model is trained on no more levels.
_LEVELS = 8
_WIDTH = 10


_Context = TypeVar("_Context", bound=_batch.ContextState)


class TreeGrower:
    def __init__(self, runner: DraftRunner) -> None:
        self.runner = runner
        # The first level always runs, so there is a measurement before one is needed.
        self.costs = StepCosts({})

    def grow(
        self,
        groups: Sequence[tuple[list[_Context], Batch]],
        read_roots: Callable[[Sequence[_Context]], torch.Tensor],
    ) -> None:
        """`read_roots` returns the hidden states that some trees' roots take."""
        deadline = time.perf_counter() + min(batch.draft_budget.seconds for _, batch in groups)
        # Every verifier waits for every level.
        tokens_per_second = sum(batch.draft_budget.tokens_per_second for _, batch in groups)
        roots, size = [context for contexts, _ in groups for context in contexts], self.runner.pass_rows
        # What each row so far passes to its children. They stay on the device.
        states = torch.empty(0, device=self.runner.device)
        for part in (roots[at : at + size] for at in range(0, len(roots), size)):
            step = _batch.LevelStep()
            step.offer_roots(part)
            states = self._expand(step, len(part), states, read_roots(part))
        for level in range(1, _LEVELS + 1):
            # This also ranks the nodes that are written, so it follows the last level too.
            step = _batch.LevelStep()
            for contexts, batch in groups:
                step.offer(contexts, batch.budget, _WIDTH)
            rows = count_rows_to_expand(step.rank(size), tokens_per_second, self.costs)
            if level == _LEVELS or not rows or time.perf_counter() + self.costs.seconds(rows) > deadline:
                break
            states = self._expand(step, rows, states)

    def _expand(
        self, step: _batch.LevelStep, rows: int, states: torch.Tensor, inputs: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Returns `states` with those of the new rows. Only roots need `inputs`."""
        started, runner = time.perf_counter(), self.runner
        words, sampling, count = step.lay_out(rows, len(states), runner.vocab_size, DRAFT_TOP_K)
        if inputs is None:
            inputs = states.index_select(0, upload(step.parent_rows(), runner.device))
        logits, outputs = runner.predict(words, step.contexts(), inputs)
        collect = runner.start_sampling(logits, SamplingBatch(sampling, count))
        states = torch.cat([states, outputs])
        step.accept(collect().table, DRAFT_TOP_K)
        self.costs.record(rows, time.perf_counter() - started)
        return states


class LevelDrafter(TreeGrower):
    """It suits any family whose row takes a token and its parent's hidden state, of this `width`."""

    spare_slots = (_LEVELS - 1) * _WIDTH

    def __init__(self, runner: DraftRunner, width: int) -> None:
        super().__init__(runner)
        # The last hidden state of each context, which its root takes, in the row of its first block.
        self._last_states = torch.empty(runner.blocks, width, device=runner.device)

    def store(self, contexts: Sequence[Context], counts: list[int], hidden_states: torch.Tensor) -> None:
        self.runner.store_contexts(contexts, counts, hidden_states)
        indexes = np.array([[context.table.blocks[0] for context in contexts], np.cumsum(counts) - 1])
        targets, sources = upload(indexes, self.runner.device)
        self._last_states.index_copy_(0, targets, hidden_states.index_select(0, sources).float())

    def is_worth_drafting(self, request: DraftRequest, draft_budget: DraftBudget) -> bool:
        return True

    def draft(self, batches: Sequence[DraftBatch]) -> list[Drafts]:
        groups = [(contexts, one.batch) for one in batches if (contexts := [*filter(None, one.contexts)])]
        if groups:
            self.grow(groups, self._read_roots)
        return [Drafts(*_batch.write_drafts(one.contexts)) for one in batches]

    def _read_roots(self, contexts: Sequence[Context]) -> torch.Tensor:
        rows = np.array([one.table.blocks[0] for one in contexts])
        return self._last_states.index_select(0, upload(rows, self.runner.device))
