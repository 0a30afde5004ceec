"""What a model step takes: integers only."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from foredraft_engine import _batch
from foredraft_engine.cache_layout import CacheLayout
from foredraft_kv import BLOCK_SIZE, blocks_for

Commit = _batch.Commit
_HEADER, _SEGMENT_HEADER = 3, 10


def slots_of(blocks: Sequence[int], start: int, stop: int) -> list[int]:
    """Where a sequence's slots from `start` to `stop` lie in the whole cache."""
    return [blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in range(start, stop)]


@dataclass(slots=True)
class Segment:
    """One sequence's rows in a step: nodes of a chain or a tree. Node `i` is stored in slot `start + i`.

    Attributes:
        tokens: One for each row.
        blocks: The sequence's blocks in the cache's full group, enough for every row. A model without full
            layers ignores them.
        start: The slots before the first node. Every row reads them all.
        position: The position that follows those slots. It equals `start` unless slots were evicted.
        outputs: How many of the last rows need logits.
        parents: For a tree, the earlier node that each node follows, or -1 for none. Empty for a chain.
            The rows are the last nodes. Any nodes before them were stored by earlier steps.
        adapter: The slot of the LoRA adapter that the rows use, or 0 for none.
        window_blocks: Its blocks in the window group, as `[place in the sequence, part]`. They reach from
            the oldest key that any node sees to the last row.
        window_start: The place of the first of those, counted in blocks.
        states: For a model with recurrent layers, the blocks of a source state and then those of a target,
            which may be the same. The source is the state before the first row, and is ignored at position 0.
            A chain writes the state after its last row to the target. For each earlier state that it is to
            save, a count of rows follows, rising, and then blocks. A tree has no stored nodes and no such
            saves, and writes nothing until it is committed. Segments may share a source that none writes.
    """

    tokens: Sequence[int]
    blocks: Sequence[int]
    start: int
    position: int
    outputs: int
    parents: Sequence[int] = ()
    adapter: int = 0
    window_blocks: Sequence[int] = ()
    window_start: int = 0
    states: Sequence[int] = ()


class LinearBlocks:
    """`count` fixed blocks from `first`, for one sequence of up to `tokens` and a caller without a pool."""

    def __init__(self, layout: CacheLayout, tokens: int, first: int = 0) -> None:
        places = blocks_for(tokens)
        self.full = range(first, first + places * bool(layout.full))
        self.count = places * layout.parts + layout.state_parts
        self._window = range(self.full.stop, first + places * layout.parts)
        self._states = 2 * [*range(self._window.stop, first + self.count)]

    def segment(
        self, tokens: Sequence[int], start: int, outputs: int, parents: Sequence[int] = ()
    ) -> Segment:
        return Segment(
            tokens, self.full, start, start, outputs, parents, window_blocks=self._window, states=self._states
        )


class Step:
    """Segments in one array, which is how the step loops write them, ranks get them and kernels read them.

    It begins with the counts of segments, rows and outputs. Each segment has the lengths of its tokens,
    parents, blocks, window blocks and states, then its start, position, outputs, adapter and window
    start, and then those five lists.
    """

    def __init__(self, words: NDArray[np.int32]) -> None:
        self.words = words
        self._count: int
        self.rows: int
        self.outputs: int
        self._count, self.rows, self.outputs = words[:_HEADER].tolist()

    @staticmethod
    def of(segments: Iterable[Segment]) -> "Step":
        if isinstance(segments, Step):
            return segments
        words = array("i", [0] * _HEADER)
        for one in segments:
            lists = (one.tokens, one.parents, one.blocks, one.window_blocks, one.states)
            words.extend(
                (*map(len, lists), one.start, one.position, one.outputs, one.adapter, one.window_start)
            )
            for values in lists:
                words.extend(values)
            words[0], words[1], words[2] = words[0] + 1, words[1] + len(one.tokens), words[2] + one.outputs
        return Step(np.array(words, np.int32))

    @staticmethod
    def of_single_rows(runs: Sequence[tuple["Step", Sequence[int]]]) -> "Step":
        """Each step has one row, which is an output. It is repeated for each of its tokens."""
        parts = [np.full(_HEADER, sum(len(tokens) for _, tokens in runs), np.int32)]
        for step, tokens in runs:
            copies = step.words[None, _HEADER:].repeat(len(tokens), 0)
            copies[:, _SEGMENT_HEADER] = tokens
            parts.append(copies.ravel())
        return Step(np.concatenate(parts))

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Segment]:
        words, at = self.words.tolist(), _HEADER
        for _ in range(self._count):
            *lengths, start, position, outputs, adapter, first = words[at : (at := at + _SEGMENT_HEADER)]
            tokens, parents, blocks, window, states = (words[at : (at := at + length)] for length in lengths)
            yield Segment(tokens, blocks, start, position, outputs, parents, adapter, window, first, states)

    def row_slots(self) -> NDArray[np.int32]:
        """In the full group."""
        return _batch.row_slots(self.words)

    def written_blocks(self, layout: CacheLayout) -> list[int]:
        """Those that its commit will write included."""
        window_parts = layout.window.parts if layout.window else 0
        return _batch.written_blocks(self.words, layout.full is not None, window_parts, layout.state_parts)
