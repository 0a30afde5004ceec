"""Turns a step into the one array of integers that the kernels read (see `kernels.layout`)."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from foredraft_engine import _batch
from foredraft_engine.step import Segment, Step


class Pattern(NamedTuple):
    """How some layers attend. Only `window` and `causal` change a bit of any result.

    Attributes:
        group_rows: The most rows that share loads of keys.
        spare_parts: The partial results that may be spent on giving splits programs of their own.
        filling_groups: So many groups fill the device without that.
        window: The keys that a row sees at most, or 0 for all.
    """

    group_rows: int
    spare_parts: int
    filling_groups: int
    window: int = 0
    in_window_group: bool = False
    causal: bool = True


class Limits(NamedTuple):
    """What a plan must respect. The last four fields describe the cache's groups."""

    vocab_size: int
    blocks: int
    patterns: tuple[Pattern, ...]
    max_loras: int = 0
    full: bool = True
    window: int = 0
    window_parts: int = 0
    state_parts: int = 0


class Plan(NamedTuple):
    """`parts` counts the partial results of each pattern, and `kept_rows` the rows that await a commit."""

    words: torch.Tensor
    parts: list[int]
    kept_rows: int


def make_plan(segments: Iterable[Segment], rows: int, limits: Limits) -> Plan:
    """Plans for `rows` rows. Those beyond the segments' are padding, which reads and stores no keys."""
    words, parts, kept_rows = _batch.plan_for_cuda(Step.of(segments).words, rows, limits)
    return Plan(torch.from_numpy(words), parts, kept_rows)
