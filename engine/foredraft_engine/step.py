"""What a model step takes: integers only."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from foredraft_kv import BLOCK_SIZE, blocks_for


def slots_of(blocks: Sequence[int], start: int, stop: int) -> list[int]:
    """Where a sequence's slots from `start` to `stop` lie in the whole cache."""
    return [blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in range(start, stop)]


@dataclass(slots=True)
class Segment:
    """One sequence's rows in a step: nodes of a chain or a tree. Node `i` is stored in slot `start + i`.

    Attributes:
        tokens: One for each row.
        blocks: The sequence's KV blocks, enough for every row.
        start: The slots before the first node. Every row reads them all.
        position: The position that follows those slots. It equals `start` unless slots were evicted.
        outputs: How many of the last rows need logits.
        parents: For a tree, the earlier node that each node follows, or -1 for none. Empty for a chain.
            The rows are the last nodes. Any nodes before them were stored by earlier steps.
    """

    tokens: Sequence[int]
    blocks: Sequence[int]
    start: int
    position: int
    outputs: int
    parents: Sequence[int] = ()

    def row_slots(self) -> list[int]:
        stop = self.start + len(self.parents or self.tokens)
        return slots_of(self.blocks, stop - len(self.tokens), stop)


def written_blocks(segments: Sequence[Segment]) -> Iterator[int]:
    """The blocks that hold a step's nodes."""
    for one in segments:
        yield from one.blocks[
            one.start // BLOCK_SIZE : blocks_for(one.start + len(one.parents or one.tokens))
        ]
