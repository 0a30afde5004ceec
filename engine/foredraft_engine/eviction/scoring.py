"""TriAttention's estimate of the attention that future queries will pay to a cached key.

Selection must not depend on the order of a sum, which torch picks by thread count, instruction set and
version. So whatever is summed is first rounded to whole numbers small enough for every sum to be exact.
"""

import torch

from foredraft_engine.eviction.statistics import QueryStatistics
from foredraft_engine.rope import Rope

# How far ahead the future queries lie: 1, 2, 4, ..., 65536.
_OFFSETS = [2**power for power in range(17)]
_STEPS = 2**14


def _rescale(values: torch.Tensor, *dims: int) -> torch.Tensor:
    """Scales the largest magnitude along `dims` to `_STEPS`. Standardising undoes any such factor."""
    largest = values.abs().amax(dims, keepdim=True).clamp_min(1e-30)
    return values * (_STEPS / largest)


def _integer_sqrt(squares: torch.Tensor) -> torch.Tensor:
    # Not every library's root is right to the last bit, but no root of a whole number is near a half.
    return squares.sqrt_().round_()


def _standardise(scores: torch.Tensor) -> torch.Tensor:
    count = scores.shape[-1]
    # In int64, because these sums can outgrow float64's whole numbers.
    centred = _rescale(scores - scores.long().sum(-1, keepdim=True) // count, -1)
    variance = centred.round().square_().sum(-1, keepdim=True).div_(count).round_()
    return centred / _integer_sqrt(variance * 2**16).clamp_min_(1) * 2**8


class Scorer:
    """Scores keys for the query `heads` of one rank."""

    def __init__(self, statistics: QueryStatistics, heads: range, rope: Rope) -> None:
        real, imag, magnitude = (
            one[:, heads.start : heads.stop].double()
            for one in (statistics.mean_real, statistics.mean_imag, statistics.mean_magnitude)
        )
        self._frequencies = torch.tensor(rope.frequencies, dtype=torch.float64)
        ahead = sum(self._rotation(offset) for offset in _OFFSETS) / len(_OFFSETS)
        centres = torch.complex(real, imag)
        self._centres = centres * ahead
        self._scatter = (magnitude - centres.abs()).clamp_min(0)

    def _rotation(self, positions: int) -> torch.Tensor:
        return torch.polar(torch.ones_like(self._frequencies), positions * self._frequencies)

    def queries(self, position: int) -> torch.Tensor:
        """What stands in for the queries from `position` on, to be given to `score` a layer at a time."""
        rotated = self._centres * self._rotation(position)
        return _rescale(torch.cat([rotated.real, rotated.imag, self._scatter], dim=-1), -1).round_()


def score(queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """Takes one layer's `Scorer.queries` and its cached `[kv head, token, head_dim]`.

    Returns `[kv head, token]`: the best standard score that the key gets from a query head of its group.
    """
    keys = _rescale(keys, 1, 2).round_().double()
    real, imag = keys.chunk(2, dim=-1)
    magnitudes = _integer_sqrt((real * real).addcmul_(imag, imag))
    centres, scatter = torch.unflatten(queries, 0, (len(keys), -1)).tensor_split([keys.shape[-1]], dim=-1)
    return _standardise(centres @ keys.mT + scatter @ magnitudes.mT).amax(1)
