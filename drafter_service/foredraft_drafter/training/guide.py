"""An auxiliary attention loss for the start of training.

Much of a completion repeats earlier text. Attention takes many steps to learn that unaided, so at first
some heads of the last layer are also trained to attend to the position that a token would be copied from.
"""

import torch
from torch import Tensor
from torch.nn import functional

# Tokens before the anchor that break ties between matches.
_EARLIER_TOKENS = 3


def find_sources(tokens: Tensor, anchors: Tensor, positions: Tensor, context: int) -> Tensor:
    """Marks `[block, draft token, position]` where the text from the anchor on also occurs before it."""
    reach = positions.shape[1] + 1 + _EARLIER_TOKENS
    backwards = functional.pad(tokens, (reach - 1, 0), value=-1).unfold(0, reach, 1).flip(1)
    matching = torch.arange(context, device=tokens.device) < anchors[:, None, None]
    lengths = torch.zeros(*positions.shape, context, dtype=torch.int8, device=tokens.device)
    for back in backwards.T:
        matching = matching & (back[positions][..., None] == back[:context])
        lengths += matching
    longest = lengths.amax(dim=-1, keepdim=True)
    return (lengths == longest) & (lengths > (positions - anchors[:, None])[..., None])


def copy_attention_loss(
    queries: Tensor, keys: Tensor, tokens: Tensor, anchors: Tensor, positions: Tensor
) -> Tensor:
    """Takes `[head, row, head_dim]`. Returns `[block, draft token]`, with 0 where nothing repeats."""
    heads, context = -(-2 * len(queries) // 3), int(anchors.max())
    sources = find_sources(tokens, anchors, positions, context)
    found = sources.any(dim=-1)
    masked = torch.arange(context, device=tokens.device) >= anchors[:, None].expand_as(found)[found, None]
    scores = queries[:heads, found.flatten()] @ keys[:heads, :context].mT * queries.shape[-1] ** -0.5
    log_total = scores.masked_fill(masked, -torch.inf).logsumexp(dim=-1)
    log_sources = scores.masked_fill(~sources[found], -torch.inf).logsumexp(dim=-1)
    return torch.masked_scatter(scores.new_zeros(found.shape), found, (log_total - log_sources).mean(dim=0))
