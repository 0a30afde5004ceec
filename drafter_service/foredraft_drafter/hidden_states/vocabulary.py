"""Turns the logits of a head that has only some tokens into rows that the sampler takes."""

from collections.abc import Sequence

import numpy as np
import torch

from foredraft_drafter.hidden_states.transfers import upload
from foredraft_engine import _batch

# Beside a shortlist, this many of a request's latest other tokens are scored.
_RARE_TOKENS = 256


class DraftVocabulary:
    """`tokens` name the head's rows. With the `whole_head`, each request's own tokens are scored too."""

    def __init__(
        self,
        tokens: torch.Tensor,
        vocab_size: int,
        device: torch.device,
        whole_head: torch.Tensor | None = None,
        logit_cap: float | None = None,
    ) -> None:
        self._tokens = tokens.to(device)
        self._listed = np.isin(np.arange(vocab_size), tokens.numpy())
        self._padding = int(tokens[0])
        self._whole_head = None if whole_head is None else whole_head.to(device, torch.bfloat16, copy=True)
        # Most CPUs multiply bfloat16 slowly.
        self._dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
        self._logit_cap = logit_cap
        self._rows = torch.empty(0, vocab_size, device=device)

    def spread(
        self, logits: torch.Tensor, head_input: torch.Tensor, contexts: Sequence[_batch.ContextState]
    ) -> torch.Tensor:
        """Noise goes by token id, so the rows span the whole vocabulary. They are valid until the next call.

        Each context has an equal share of the rows.
        """
        if len(self._rows) < len(logits):
            self._rows = self._rows.new_empty(len(logits), self._rows.shape[1])
        rows = self._rows[: len(logits)].fill_(-torch.inf)
        if self._whole_head is not None:
            self._score_rare_tokens(rows, head_input, contexts, self._whole_head)
        # Last, because the lists of rare tokens are padded with one of these.
        return rows.scatter_(1, self._tokens.expand_as(logits), logits)

    def _score_rare_tokens(
        self,
        rows: torch.Tensor,
        head_input: torch.Tensor,
        contexts: Sequence[_batch.ContextState],
        whole_head: torch.Tensor,
    ) -> None:
        rare = _batch.rare_tokens(contexts, self._listed, _RARE_TOKENS, self._padding)
        if not rare.size:
            return
        tokens, width = upload(rare, rows.device), whole_head.shape[1]
        heads = torch.embedding(whole_head, tokens).to(self._dtype)
        inputs = head_input[: len(rows)].reshape(len(contexts), -1, width).to(self._dtype)
        logits = torch.bmm(inputs, heads.mT).float()
        if cap := self._logit_cap:
            logits = logits.div_(cap).tanh_().mul_(cap)
        rows.view(*logits.shape[:2], -1).scatter_(2, tokens[:, None].expand_as(logits), logits)
