"""Drafts with DFlash or DFlash2: one pass for all requests, and then a tree for each."""

import itertools
import math
import operator
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch

from foredraft_drafter.draft_model.pricing import DRAFT_TOP_K
from foredraft_drafter.hidden_states.context import Context, DraftBatch
from foredraft_drafter.hidden_states.runner import DraftRunner
from foredraft_drafter.hidden_states.selector import Selector
from foredraft_engine import _batch
from foredraft_engine.drafter_config import DFlashConfig
from foredraft_engine.proposer import DraftBudget, DraftRequest, Drafts
from foredraft_engine.sampling import SamplingBatch

# The most that every back end's sampler reports.
_MAX_GUESSES = 32
# The selector filters after it has scored, so the sampler only adds noise.
_UNFILTERED = {"filtered": 0, "top_k": 0, "top_p": 1, "min_p": 0}


class BlockDrafter:
    def __init__(self, runner: DraftRunner, config: DFlashConfig, selector: Selector | None) -> None:
        self.runner = runner
        self.spare_slots = config.block_size
        self._config = config
        self._selector = selector
        # The fastest time seen for a block. A high estimate would stop drafting, and never be corrected.
        self._block_seconds = math.inf

    def store(self, contexts: Sequence[Context], counts: list[int], hidden_states: torch.Tensor) -> None:
        self.runner.store_contexts(contexts, counts, hidden_states)

    def is_worth_drafting(self, request: DraftRequest, draft_budget: DraftBudget) -> bool:
        """Whether the tokens that the hint is likely to miss could make up for a block's time."""
        if not request.hint.tokens or self._block_seconds == math.inf:
            return True
        depth = min(self._config.reach, request.max_depth)
        missed = depth - sum(itertools.accumulate(request.hint.confidences[:depth], operator.mul))
        return missed * draft_budget.hit_rate >= draft_budget.tokens_per_second * self._block_seconds

    def draft(self, batches: Sequence[DraftBatch]) -> list[Drafts]:
        started = time.perf_counter()
        contexts = [context for one in batches for context in one.contexts if context]
        size = self.runner.pass_rows // self._config.block_size
        # Every pass is queued before the first is waited for.
        for finish in [self._start(contexts[at : at + size]) for at in range(0, len(contexts), size)]:
            finish()
        if contexts:
            self._block_seconds = min(self._block_seconds, (time.perf_counter() - started) / len(contexts))
        return [
            Drafts(*_batch.write_block_trees(one.contexts, one.batch.budget, DRAFT_TOP_K)) for one in batches
        ]

    def _start(self, contexts: Sequence[Context]) -> Callable[[], None]:
        """Returns a call that waits for the pass, and gives each context its guesses."""
        config, runner, selector = self._config, self.runner, self._selector
        step = _batch.BlockStep(
            contexts, config.block_size, config.reach, config.mask_token, runner.vocab_size
        )
        prediction = runner.predict(step.lay_out(), contexts)
        logits = prediction.logits
        likeliest = (
            logits.argmax(1).int().cpu().numpy() if step.has_penalties else np.zeros(len(logits), np.int32)
        )
        guesses = min(selector.top_k, _MAX_GUESSES) if selector else DRAFT_TOP_K
        sampling, table = SamplingBatch(*step.sampling(likeliest, guesses)), None
        if selector:
            table = selector.score(prediction, step.known_parents())
            for name, value in _UNFILTERED.items():
                sampling.records[name] = value
        collect = runner.start_sampling(logits, sampling)

        def finish() -> None:
            step.accept(collect().table, guesses)
            if table is not None:
                step.accept_selector(table.numpy(), table.shape[2])

        return finish
