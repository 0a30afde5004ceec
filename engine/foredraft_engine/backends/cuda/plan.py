"""Turns a step into the one array of integers that the kernels read (see `kernels.layout`)."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from foredraft_engine import _batch
from foredraft_engine.step import Segment, Step


class Limits(NamedTuple):
    """What a plan must respect. None of it changes a bit of any result.

    Attributes:
        group_rows: The most rows that share loads of keys.
        spare_parts: The partial results that may be spent on giving splits programs of their own.
        filling_groups: So many groups fill the device without that.
    """

    vocab_size: int
    blocks: int
    group_rows: int
    spare_parts: int
    filling_groups: int
    max_loras: int = 0


class Plan(NamedTuple):
    words: torch.Tensor
    parts: int


def make_plan(segments: Iterable[Segment], rows: int, limits: Limits) -> Plan:
    """Plans for `rows` rows. Those beyond the segments' are padding, which reads and stores no keys."""
    words, parts = _batch.plan_for_cuda(Step.of(segments).words, rows, limits)
    return Plan(torch.from_numpy(words), parts)
