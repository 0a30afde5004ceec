"""A drafter's embedding and head."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from foredraft_drafter.hidden_states.context import Context
from foredraft_drafter.hidden_states.layers import Weights

# Beside the draft vocabulary (`shortlist`), this many of a request's latest other tokens are scored.
_RARE_TOKENS = 256


@dataclass(frozen=True, slots=True)
class Scores:
    """Logits, `[group, row, column]`. `tokens` names the columns, unless they are the whole vocabulary."""

    logits: torch.Tensor
    tokens: torch.Tensor | None

    def of_groups(self, groups: list[int]) -> "Scores":
        tokens = self.tokens
        return Scores(self.logits[groups], tokens if tokens is None or len(tokens) == 1 else tokens[groups])

    def tokens_at(self, columns: torch.Tensor) -> torch.Tensor:
        return columns if self.tokens is None else self.tokens.expand_as(self.logits).gather(2, columns)

    def best(self, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The highest logits of each row, in no order, and their tokens."""
        logits, columns = self.logits.topk(min(count, self.logits.shape[2]), sorted=False)
        return logits, self.tokens_at(columns)


class Vocabulary:
    """`head_tokens` names the rows of a head that has only some. Such a head takes no shortlist."""

    def __init__(
        self, weights: Weights, embedding: torch.Tensor, head: torch.Tensor, head_tokens: torch.Tensor | None
    ) -> None:
        config, self._device = weights.config, weights.backend.device
        self._size = config.vocab_size
        self._embedding = embedding.to(self._device, copy=True)
        self._listed: frozenset[int] = frozenset()
        shortlist = config.record.shortlist if config.record and head_tokens is None else ()
        if 0 < len(shortlist) < self._size:
            self._listed = frozenset(shortlist)
            self._whole_head = self._embedding if head is embedding else head.to(self._device, copy=True)
            head_tokens = torch.tensor(shortlist)
            head = head[head_tokens]
        self._head = weights.product(head)
        self._tokens = None if head_tokens is None else head_tokens.to(self._device).view(1, 1, -1)

    def ids(self, tokens: Sequence[int]) -> torch.Tensor:
        """Ids come from another process, so those outside the vocabulary are wrapped into it."""
        known = np.array(tokens, np.int64) % self._size
        return torch.from_numpy(known).to(self._device, non_blocking=True)

    def embed(self, tokens: Sequence[int]) -> torch.Tensor:
        return self._embedding.index_select(0, self.ids(tokens)).float()

    def score(self, rows: torch.Tensor, contexts: Sequence[Context]) -> Scores:
        """Takes `[group, row, width]`, and the context of each group."""
        logits = self._head(rows.flatten(0, 1)).view(*rows.shape[:2], -1)
        rare = [self._rare_tokens(context) for context in contexts] if self._listed else []
        if self._tokens is None or not any(rare):
            return Scores(logits, self._tokens)
        most = max(map(len, rare))
        padded = self.ids([token for own in rare for token in (*own, *itertools.repeat(0, most - len(own)))])
        head = self._whole_head.index_select(0, padded).view(len(rare), most, -1)
        extra = torch.bmm(rows, head.float().transpose(1, 2))
        if any(len(own) < most for own in rare):
            is_padding = np.arange(most) >= np.array([len(own) for own in rare])[:, None, None]
            extra.masked_fill_(torch.from_numpy(is_padding).to(self._device), -torch.inf)
        tokens = torch.cat([self._tokens.expand(len(rare), 1, -1), padded.view(len(rare), 1, most)], dim=2)
        return Scores(torch.cat([logits, extra], dim=2), tokens)

    def _rare_tokens(self, context: Context) -> dict[int, None]:
        rare, seq_data = context.rare_tokens, context.seq_data
        favoured = () if context.searched else seq_data.params.logit_bias
        for token in (*seq_data.tokens[context.searched :], *favoured):
            if token not in self._listed:
                rare.pop(token, None)
                rare[token] = None
        context.searched = len(seq_data.tokens)
        for token in list(itertools.islice(rare, max(0, len(rare) - _RARE_TOKENS))):
            del rare[token]
        return rare
