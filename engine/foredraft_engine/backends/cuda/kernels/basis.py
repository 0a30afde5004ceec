"""The basis in which an int8 cache holds keys, and in which queries meet them.

A Hadamard transform keeps dot products, and spreads the few large dimensions that would set a key's scale.
It mixes as many dimensions as the largest power of two that divides `head_dim`, and is its own inverse.
"""

import torch
import triton
import triton.language as tl


def count_stages(dim: int) -> int:
    """The stages within each half of a head. One more joins the halves."""
    return (dim & -dim).bit_length() - 2


def change_basis(heads: torch.Tensor) -> torch.Tensor:
    """Transforms the last dimension, with no sum whose order torch could choose."""
    dim, stages = heads.shape[-1], count_stages(heads.shape[-1])
    for stride in (*(1 << stage for stage in range(stages)), dim // 2):
        low, high = torch.unflatten(heads, -1, (-1, 2, stride)).unbind(-2)
        heads = torch.stack([low + high, low - high], dim=-2).flatten(-3)
    return heads.mul(0.5 ** ((stages + 1) / 2))


@triton.jit
def change_halves(low: tl.tensor, high: tl.tensor, STAGES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The same for the halves of heads, each `[head, column]`. Padding columns mix only with each other."""
    column = tl.broadcast_to(tl.arange(0, low.shape[1])[None, :], low.shape)
    for stage in tl.static_range(STAGES):
        partner = column ^ (1 << stage)
        low = tl.gather(low, partner, 1) + tl.where(column < partner, low, -low)
        high = tl.gather(high, partner, 1) + tl.where(column < partner, high, -high)
    factor: tl.constexpr = 0.5 ** ((STAGES + 1) / 2)
    return (low + high) * factor, (low - high) * factor
