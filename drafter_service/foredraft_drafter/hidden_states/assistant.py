"""Drafts with Gemma 4's assistant, which reads the target's own cache and stores nothing."""

from array import array
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from foredraft_drafter.draft_model.proposer import Batch
from foredraft_drafter.hidden_states.clusters import ClusteredVocabulary
from foredraft_drafter.hidden_states.level_drafter import TreeGrower
from foredraft_drafter.hidden_states.runner import DraftRunner, Prediction
from foredraft_engine import _batch
from foredraft_engine.assistant_config import read_assistant_config
from foredraft_engine.cache_layout import CacheLayout
from foredraft_engine.checkpoint import Checkpoint
from foredraft_engine.models.gemma4_assistant import Gemma4Assistant
from foredraft_engine.models.loader import Loader
from foredraft_engine.proposer import DraftBudget, DraftRequest, Drafts, StoredHiddenStates
from foredraft_engine.runner import Runner
from foredraft_engine.shard import Shard
from foredraft_engine.step import Segment, Step
from foredraft_kv import BLOCK_SIZE, blocks_for

_NO_TABLES = _batch.BlockTables(array("i"))


class _Context(_batch.ContextState):
    """A request for the length of one draft. `row` is a step of one row, like each that the draft runs."""

    def __init__(self, request: DraftRequest, row: Step, last_slot: int) -> None:
        super().__init__(request.seq_data.native, _NO_TABLES)
        self.row, self.last_slot = row, last_slot
        self.begin(request.max_depth, request.hint.tokens, request.hint.confidences)


class _AssistantRunner(DraftRunner):
    def predict(
        self,
        words: NDArray[np.int32],
        contexts: Sequence[_batch.ContextState],
        hidden_states: torch.Tensor | None = None,
    ) -> Prediction:
        """No node sees another, and all have one position. So each row becomes a segment of its own."""
        runs, first = [], 0
        for segment in Step(words):
            context, first = contexts[first], first + len(segment.tokens)
            assert isinstance(context, _Context)
            runs.append((context.row, segment.tokens))
        return super().predict(Step.of_single_rows(runs).words, contexts, hidden_states)


def _lay_out_row(stored: StoredHiddenStates, layout: CacheLayout) -> Step | None:
    """It stands in the last computed slot, and so sees all keys, with the position that follows them."""
    count, first, window = stored.count, 0, stored.window_blocks[:0]
    if group := layout.window:
        first = max(0, count - (group.window or count)) // BLOCK_SIZE
        window = stored.window_blocks[first * group.parts : blocks_for(count) * group.parts]
        # This is one key further back than the target's next row sees, so its block may be gone.
        if window[0] < 0:
            return None
    return Step.of(
        [Segment([0], stored.blocks, count - 1, count, 1, window_blocks=window, window_start=first)]
    )


class AssistantProposer:
    """It runs on the `target`'s back end, between its steps."""

    def __init__(self, folder: Path, target: Runner) -> None:
        config, backend = read_assistant_config(folder, target.config), target.backend
        checkpoint, clusters = Checkpoint(folder), None
        build = Loader(config.model, Shard(), checkpoint, backend)
        family = Gemma4Assistant(
            build, config.shared, target.config.hidden_size, config.centroids, target.embedding
        )
        if config.centroids:
            clusters = ClusteredVocabulary(checkpoint, config, backend.device)
        self.runner = _AssistantRunner(
            family.forward, config.model, backend, target.blocks, clusters, cache_of=target.executable
        )
        self._target = target
        self._grower = TreeGrower(self.runner)

    def prefetch(self, requests: Sequence[DraftRequest]) -> None:
        pass

    def release(self, request_id: int) -> None:
        pass

    def propose(self, requests: Sequence[DraftRequest], draft_budget: DraftBudget) -> Drafts:
        contexts = [self._begin(one) if draft_budget.wants_nodes else None for one in requests]
        if drafting := [*filter(None, contexts)]:
            self._grower.grow([(drafting, Batch(requests, draft_budget))], self._read_roots)
        return Drafts(*_batch.write_drafts(contexts))

    def _begin(self, request: DraftRequest) -> _Context | None:
        stored, count = request.hidden_states, len(request.seq_data.tokens) - 1
        if not (
            isinstance(stored, StoredHiddenStates) and 0 < stored.count == count and request.max_depth > 0
        ):
            return None
        row = _lay_out_row(stored, self._target.config.cache)
        return _Context(request, row, stored.slots(count - 1, count)[0]) if row else None

    def _read_roots(self, contexts: Sequence[_Context]) -> torch.Tensor:
        return self._target.read_hidden_states([one.last_slot for one in contexts]).float()
