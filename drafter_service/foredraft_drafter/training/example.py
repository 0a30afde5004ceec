"""One training example: its loss, and the steps that a verifier would need for it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from foredraft_drafter.training.guide import copy_attention_loss
from foredraft_drafter.training.network import Network, Pass
from foredraft_drafter.training.target import TargetTables

# The hard label's weight. The rest is distilled from the target's distribution, which says more.
_GREEDY_SHARE = 0.5


@dataclass(frozen=True)
class Vocabulary:
    """The draft vocabulary, which a request's own tokens extend, and the mask token that fills a block."""

    shortlist: Tensor
    mask_token: int


class TrainingExample:
    def __init__(
        self,
        tokens: Tensor,
        prompt_length: int,
        captured_layers: Tensor,
        tables: TargetTables,
        vocabulary: Vocabulary,
    ) -> None:
        """`captured_layers` is `[token, layer, hidden]`, without the last token.

        Its last layer is the target's final residual stream.
        """
        self._tokens = tokens
        self._captured_layers = captured_layers
        self._tables = tables
        self._vocabulary = vocabulary
        # The prefill gives the completion's first token, and nothing follows its last.
        self.anchors = torch.arange(prompt_length, len(tokens) - 1, device=tokens.device)
        self._candidates = torch.unique(torch.cat([vocabulary.shortlist, tokens]))
        self._labels = torch.searchsorted(self._candidates, tokens)
        self._head = tables.head[self._candidates].float()

    def _draft(self, network: Network, anchors: Tensor, width: int) -> tuple[Pass, Tensor, Tensor]:
        """For each draft token: its logits as `rows`, its position, and whether the sequence is that long."""
        inputs = anchors.new_full((len(anchors), width), self._vocabulary.mask_token)
        inputs[:, 0] = self._tokens[anchors]
        with torch.autocast("cuda", torch.bfloat16, enabled=anchors.is_cuda):
            hidden, queries, keys = network(
                self._captured_layers[:, :-1], self._tables.embedding[inputs].float(), anchors
            )
            logits = functional.linear(hidden, self._head)
        positions = anchors[:, None] + torch.arange(1, width, device=anchors.device)
        last = len(self._tokens) - 1
        return Pass(logits.float(), queries, keys), positions.clamp(max=last), positions <= last

    def loss(self, network: Network, anchors: Tensor, width: int, *, guided: bool) -> tuple[Tensor, Tensor]:
        """Each block's weighted mean cross-entropy, summed over blocks, and the auxiliary attention loss."""
        (logits, queries, keys), positions, inside = self._draft(network, anchors, width)
        logprobs = logits.log_softmax(dim=-1)
        greedy = logprobs.gather(-1, self._labels[positions][..., None])[..., 0]
        with torch.no_grad():
            needed, inverse = torch.unique(positions - 1, return_inverse=True)
            target_logits = self._tables.logits(self._captured_layers[needed, -1], self._head)
            target_probs = target_logits.softmax(dim=-1)[inverse]
            # D-PACE: a token is weighted by what it adds to the accepted length, so little after a likely
            # miss.
            prefix_probs = (0.5 + 0.5 * greedy.exp()).cumprod(dim=1) * inside
            weights = prefix_probs.flip(1).cumsum(dim=1).flip(1)
            weights /= weights.sum(dim=1, keepdim=True)
        likelihood = _GREEDY_SHARE * greedy + (1 - _GREEDY_SHARE) * (target_probs * logprobs).sum(dim=-1)
        attention_loss = copy_attention_loss(queries, keys, self._tokens, anchors, positions) if guided else 0
        return -(weights * likelihood).sum(), (weights * attention_loss).sum()

    @torch.no_grad()
    def count_steps(self, network: Network, blocks_at_once: int) -> int:
        """The steps of a greedy verifier that is given each block's best chain, after the first token."""
        if not len(self.anchors):
            return 0
        order = torch.arange(len(self._tokens), device=self._tokens.device)
        known_from = torch.full_like(self._candidates, len(order))
        known_from.scatter_reduce_(0, self._labels, order, "amin")
        known_from[torch.isin(self._candidates, self._vocabulary.shortlist)] = 0
        accepted: list[int] = []
        for anchors in torch.split(self.anchors, blocks_at_once):
            (logits, _, _), positions, inside = self._draft(network, anchors, network.shape.block_size)
            guesses = logits.masked_fill(known_from > anchors[:, None, None], -torch.inf).argmax(dim=-1)
            accepted += ((guesses == self._labels[positions]) & inside).cumprod(dim=1).sum(dim=1).tolist()
        steps = at = 0
        while at < len(accepted):
            steps, at = steps + 1, at + accepted[at] + 1
        return steps
