"""The contents of KV blocks, as bytes whose layout only the fingerprint's owners understand."""

import itertools
from collections.abc import Sequence
from typing import Protocol, Self

import torch


class BlockStorage(Protocol):
    @property
    def block_bytes(self) -> int: ...

    @property
    def device(self) -> torch.device:
        """Where `read_blocks` puts its result."""

    def read_blocks(self, blocks: Sequence[int]) -> torch.Tensor:
        """Returns a copy, as uint8 `[block, block_bytes]`. Any thread may call it, even during a step."""

    def write_blocks(self, blocks: Sequence[int], data: torch.Tensor) -> None:
        """Takes what `read_blocks` gave, on any device. Only the thread that runs the steps calls it."""


def write_rows(storage: BlockStorage, blocks: Sequence[int], data: torch.Tensor, rows: Sequence[int]) -> None:
    """Writes some rising rows of `data`, a run at a time, so that no copy of it is made."""
    for skipped, run in itertools.groupby(range(len(rows)), lambda place: rows[place] - place):
        places = list(run)
        first, stop = places[0], places[-1] + 1
        storage.write_blocks(blocks[first:stop], data[first + skipped : stop + skipped])


class RankBuffers(Protocol):
    """Copies of blocks on tensor-parallel ranks, a shard on each, for as long as this object lives."""

    @property
    def nbytes(self) -> int: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice | list[int]) -> Self: ...

    def write_to(self, blocks: Sequence[int]) -> None:
        """Like `BlockStorage.write_blocks`."""


# Blocks on their way between pods.
Piece = torch.Tensor | RankBuffers
