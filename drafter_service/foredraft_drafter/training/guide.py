"""Shows a young drafter where to look.

Much of an answer repeats earlier text. Left alone, attention takes many steps to find that out, so at first
some heads of the last layer are also taught to attend to the place that a guess would be copied from.
"""

import torch
from torch import Tensor
from torch.nn import functional

# Tokens before the anchor that decide between the places that match.
_EARLIER_TOKENS = 3


def find_sources(tokens: Tensor, anchors: Tensor, positions: Tensor, context: int) -> Tensor:
    """Marks `[block, guess, place]` where the text from the anchor to a guess occurs before the anchor."""
    reach = positions.shape[1] + 1 + _EARLIER_TOKENS
    backwards = functional.pad(tokens, (reach - 1, 0), value=-1).unfold(0, reach, 1).flip(1)
    matching = torch.arange(context, device=tokens.device) < anchors[:, None, None]
    lengths = torch.zeros(*positions.shape, context, dtype=torch.int8, device=tokens.device)
    for back in backwards.T:
        matching = matching & (back[positions][..., None] == back[:context])
        lengths += matching
    longest = lengths.amax(dim=-1, keepdim=True)
    return (lengths == longest) & (lengths > (positions - anchors[:, None])[..., None])


def guide_loss(queries: Tensor, keys: Tensor, tokens: Tensor, anchors: Tensor, positions: Tensor) -> Tensor:
    """Takes `[head, guess or place, head_dim]`. Returns `[block, guess]`, 0 where nothing repeats."""
    heads, context = -(-2 * len(queries) // 3), int(anchors.max())
    sources = find_sources(tokens, anchors, positions, context)
    found = sources.any(dim=-1)
    hidden = torch.arange(context, device=tokens.device) >= anchors[:, None].expand_as(found)[found, None]
    scores = queries[:heads, found.flatten()] @ keys[:heads, :context].mT * queries.shape[-1] ** -0.5
    anywhere = scores.masked_fill(hidden, -torch.inf).logsumexp(dim=-1)
    rightly = scores.masked_fill(~sources[found], -torch.inf).logsumexp(dim=-1)
    return torch.masked_scatter(scores.new_zeros(found.shape), found, (anywhere - rightly).mean(dim=0))
