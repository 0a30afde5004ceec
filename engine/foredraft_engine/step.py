"""What a model step takes: integers only."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Segment:
    """One sequence's rows in a step. Row `i` stores its keys and values in slot `start + i`.

    Attributes:
        tokens: One for each row.
        blocks: The sequence's KV blocks, enough for every row.
        start: Slots already filled. Every row reads them all.
        position: The position that follows those slots. It equals `start` unless slots were evicted.
        outputs: How many of the last rows need logits.
        parents: For a tree, the earlier row that each row follows, or -1 for none. Empty for a chain.
    """

    tokens: Sequence[int]
    blocks: Sequence[int]
    start: int
    position: int
    outputs: int
    parents: Sequence[int] = ()
