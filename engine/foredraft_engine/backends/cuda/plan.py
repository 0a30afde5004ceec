"""Turns a step's segments into the one array of integers that the kernels read (see `kernels.layout`)."""

import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from foredraft_engine.backends.cuda.kernels import layout
from foredraft_engine.step import Segment
from foredraft_kv import BLOCK_SIZE, blocks_for

_SPLIT: int = layout.SPLIT.value
_HEADER: int = layout.HEADER.value
_RECORD: int = layout.RECORD.value
_PADDING = array("i", [-1 if field == layout.SLOT.value else 0 for field in range(_RECORD)])


@dataclass(frozen=True)
class Limits:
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


@dataclass(frozen=True)
class Plan:
    words: torch.Tensor
    parts: int


class _Path(NamedTuple):
    """The keys that a node sees: the sequence's first `leading` slots, then the slots in `tail`."""

    leading: int
    tail: tuple[int, ...]


def make_plan(segments: Sequence[Segment], rows: int, limits: Limits) -> Plan:
    """Plans for `rows` rows. Those beyond the segments' are padding, which reads and stores no keys."""
    planner = _Planner(rows, limits)
    firsts = list(itertools.accumulate((len(one.tokens) for one in segments), initial=0))
    # Few rows over a long context gain the most from spare parts, so they choose first.
    for at in sorted(range(len(segments)), key=lambda at: len(segments[at].tokens)):
        planner.add(segments[at], firsts[at])
    ends = zip(segments, firsts[1:], strict=True)
    planner.set_field(
        layout.OUTPUT.value, 0, [row for one, end in ends for row in range(end - one.outputs, end)]
    )
    return planner.finish()


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _all_below(values: Sequence[int], limit: int) -> bool:
    return not values or (min(values) >= 0 and max(values) < limit)


def _paths(segment: Segment, slots: Sequence[int]) -> list[_Path]:
    root = _Path(segment.start, ())
    paths: list[_Path] = []
    for node, parent in enumerate(segment.parents or range(-1, len(slots) - 1)):
        _require(-1 <= parent < node, "a parent must come before its children")
        leading, tail = paths[parent] if parent >= 0 else root
        in_line = leading == segment.start + node
        paths.append(_Path(leading + 1, ()) if in_line else _Path(leading, (*tail, slots[node])))
    return paths


def _chains(nodes: range, parents: Sequence[int]) -> list[list[int]]:
    """Divides nodes into lines of descent, each with its deepest node first."""
    if not parents:
        return [list(reversed(nodes))]
    left, chains = set(nodes), []
    for node in reversed(nodes):
        chain = []
        while node in left:
            left.remove(node)
            chain.append(node)
            node = parents[node]
        if chain:
            chains.append(chain)
    return chains


class _Planner:
    def __init__(self, rows: int, limits: Limits) -> None:
        self._limits = limits
        self._words = array("i", [0] * _HEADER) + _PADDING * rows
        self._unit_groups: list[int] = []
        self._unit_splits: list[int] = []
        self._parts = 0
        self._spare_parts = limits.spare_parts

    def set_field(self, field: int, first_row: int, values: Sequence[int]) -> None:
        first = _HEADER + first_row * _RECORD + field
        self._words[first : first + len(values) * _RECORD : _RECORD] = array("i", values)

    def add(self, segment: Segment, first_row: int) -> None:
        start, count, size = segment.start, len(segment.parents or segment.tokens), self._limits.group_rows
        stored, blocks = count - len(segment.tokens), segment.blocks[: blocks_for(start + count)]
        # A kernel that strays takes the whole device down, so nothing unchecked reaches one.
        _require(stored >= 0, "every row needs a parent")
        _require(_all_below(segment.tokens, self._limits.vocab_size), "a token id is outside the vocabulary")
        _require(_all_below(blocks, self._limits.blocks), "a block is outside the KV cache")
        _require(start >= 0 and start + count <= len(blocks) * BLOCK_SIZE, "a row has no block")
        _require(0 <= segment.outputs <= len(segment.tokens), "there are more outputs than rows")

        slots = [
            blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in range(start, start + count)
        ]
        paths = _paths(segment, slots)
        indexes = [leading + len(tail) - 1 for leading, tail in paths]
        table_at = self._append(blocks)
        may_spread = len(segment.tokens) < size * self._limits.filling_groups
        parts: list[int] = []
        for first in range(stored, count, size):
            nodes = range(first, min(first + size, count))
            chains = _chains(nodes, segment.parents)
            # In the splits before the first fork, all the rows see the same keys.
            if len(chains) == 1:
                common = paths[nodes[-1]]
                shared = indexes[nodes[-1]] // _SPLIT + 1
            else:
                common = _Path(min(paths[chain[0]].leading for chain in chains), ())
                shared = common.leading // _SPLIT
            folded = 1 if may_spread and self._spend(len(nodes) * (shared - 1)) else max(shared, 1)
            jobs: list[tuple[Sequence[int], _Path, range]] = [(nodes, common, range(shared))]
            if len(chains) > 1:
                jobs += [(one, paths[one[0]], range(shared, indexes[one[0]] // _SPLIT + 1)) for one in chains]
            for members, path, splits in jobs:
                rows = [first_row - stored + node for node in members]
                self._add_group(rows, table_at, path, min(indexes[node] for node in members), splits, folded)
            parts += [max(indexes[node] // _SPLIT - folded + 2, 1) for node in nodes]

        *first_parts, self._parts = itertools.accumulate(parts, initial=self._parts)
        for field, values in (
            (layout.TOKEN, segment.tokens),
            (layout.POSITION, [segment.position - start + index for index in indexes[stored:]]),
            (layout.SLOT, slots[stored:]),
            (layout.INDEX, indexes[stored:]),
            (layout.FIRST_PART, first_parts),
            (layout.PARTS, parts),
        ):
            self.set_field(field.value, first_row, values)

    def finish(self) -> Plan:
        self._words[layout.UNITS.value] = len(self._unit_groups)
        self._words[layout.UNITS_AT.value] = self._append(self._unit_groups + self._unit_splits)
        return Plan(torch.frombuffer(self._words, dtype=torch.int32), self._parts)

    def _append(self, values: Sequence[int]) -> int:
        at = len(self._words)
        self._words.fromlist(list(values))
        return at

    def _spend(self, parts: int) -> bool:
        if not 0 < parts <= self._spare_parts:
            return False
        self._spare_parts -= parts
        return True

    def _add_group(
        self, rows: list[int], table_at: int, path: _Path, lowest_index: int, splits: range, folded: int
    ) -> None:
        if not splits:
            return
        end, tail_at = path.leading + len(path.tail), self._append(path.tail)
        group = self._append([len(rows), table_at, path.leading, tail_at, end, lowest_index, folded, *rows])
        units = [splits.start, *range(max(splits.start + 1, folded), splits.stop)]
        self._unit_groups += [group] * len(units)
        self._unit_splits += units
