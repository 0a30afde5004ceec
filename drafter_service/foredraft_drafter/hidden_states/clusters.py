"""Scores only the tokens of the likeliest clusters, for a Gemma 4 assistant with ordered embeddings."""

from collections.abc import Sequence

import torch

from foredraft.errors import SetupError
from foredraft_engine import _batch
from foredraft_engine.assistant_config import AssistantConfig
from foredraft_engine.checkpoint import Checkpoint
from foredraft_engine.tying import EMBEDDING_WEIGHT, HEAD_WEIGHT

# Each row gathers megabytes of the head.
_ROWS_AT_ONCE = 64


class ClusteredVocabulary:
    def __init__(self, checkpoint: Checkpoint, config: AssistantConfig, device: torch.device) -> None:
        model, name = config.model, "masked_embedding.token_ordering"
        ordering = checkpoint.read(name, model.vocab_size, dtypes=("I64", "I32")).long()
        if not torch.equal(ordering.sort().values, torch.arange(model.vocab_size)):
            raise SetupError(f"{name} in {checkpoint.folder} must list every token once")
        head = checkpoint.read(
            EMBEDDING_WEIGHT if model.tied_embeddings else HEAD_WEIGHT, model.vocab_size, model.hidden_size
        )
        tokens = ordering.view(config.centroids, -1)
        self._tokens = tokens.to(device, copy=True)
        self._heads = head[tokens].to(device, torch.bfloat16)
        # Most CPUs multiply bfloat16 slowly.
        self._dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
        self._top_k = config.centroid_top_k
        self._rows = torch.empty(0, model.vocab_size, device=device)

    def spread(
        self, logits: torch.Tensor, head_input: torch.Tensor, contexts: Sequence[_batch.ContextState]
    ) -> torch.Tensor:
        """Takes the clusters' logits. The rows are valid until the next call."""
        if len(self._rows) < len(logits):
            self._rows = self._rows.new_empty(len(logits), self._rows.shape[1])
        rows = self._rows[: len(logits)].fill_(-torch.inf)
        chosen, inputs = logits.topk(self._top_k).indices, head_input[: len(rows), :, None].to(self._dtype)
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            part = slice(first, first + _ROWS_AT_ONCE)
            heads = self._heads[chosen[part]].flatten(1, 2).to(self._dtype)
            scores = torch.bmm(heads, inputs[part]).squeeze(2).float()
            rows[part].scatter_(1, self._tokens[chosen[part]].flatten(1), scores)
        return rows
