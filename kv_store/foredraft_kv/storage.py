"""The contents of KV blocks, as bytes whose layout is specific to one fingerprint."""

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


def copy_block(storage: BlockStorage, source: int, target: int) -> None:
    storage.write_blocks([target], storage.read_blocks([source]))


def write_rows(storage: BlockStorage, blocks: Sequence[int], data: torch.Tensor, rows: Sequence[int]) -> None:
    """Writes the given ascending rows of `data`, a contiguous range at a time, to avoid a copy."""
    for skipped, run in itertools.groupby(range(len(rows)), lambda index: rows[index] - index):
        indexes = list(run)
        first, stop = indexes[0], indexes[-1] + 1
        storage.write_blocks(blocks[first:stop], data[first + skipped : stop + skipped])


class RankBuffers(Protocol):
    """Copies of blocks on tensor-parallel ranks, a shard on each, for as long as this object lives."""

    @property
    def nbytes(self) -> int: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice | list[int]) -> Self: ...

    def write_to(self, blocks: Sequence[int]) -> None:
        """Like `BlockStorage.write_blocks`."""


# A chunk of blocks in transfer between pods.
Piece = torch.Tensor | RankBuffers
