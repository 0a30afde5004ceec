"""What a model step takes: integers only."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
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
