"""Copies cached blocks out of a pool and into it, without ever pinning one for a peer."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from foredraft_kv.pool import BlockPool
from foredraft_kv.storage import BlockStorage, Piece, RankBuffers, write_rows
from foredraft_kv.transfer.connector import RankStorage

_Read = TypeVar("_Read", torch.Tensor, RankBuffers)


class LocalBlocks:
    def __init__(self, pool: BlockPool, storage: BlockStorage) -> None:
        self.pool = pool
        self.storage = storage

    def blocks_in(self, size: int) -> int:
        """How many blocks make a piece of about `size` bytes."""
        return max(1, size // self.storage.block_bytes)

    def count(self, keys: Sequence[bytes]) -> int:
        """How many of the keys, from the first, are cached. Any thread may call it."""
        return sum(1 for _ in itertools.takewhile(self.pool.find, keys))

    def copy_out(self, keys: Sequence[bytes]) -> torch.Tensor:
        """Returns the blocks of as many of the keys, from the first, as it can. Any thread may call it."""
        return self._read(keys, self.storage.read_blocks)

    def stage(self, keys: Sequence[bytes]) -> Piece:
        """The same for a link: blocks that lie on ranks stay there."""
        storage = self.storage
        return (
            self._read(keys, storage.stage_blocks)
            if isinstance(storage, RankStorage)
            else self.copy_out(keys)
        )

    def _read(self, keys: Sequence[bytes], read: Callable[[Sequence[int]], _Read]) -> _Read | torch.Tensor:
        found = list(filter(None, itertools.takewhile(bool, map(self.pool.find, keys))))
        if not found:
            return torch.empty(0, self.storage.block_bytes, dtype=torch.uint8)
        data = read([cached.block for cached in found])
        # A block is evicted before it is rewritten, so one that is still cached was read intact.
        unchanged = (self.pool.find(key) is before for key, before in zip(keys, found, strict=False))
        return data[: sum(itertools.takewhile(bool, unchanged))]

    def copy_in(self, keys: Sequence[bytes], data: Piece) -> None:
        """Caches blocks, as many as fit. Only the thread that runs the steps calls it."""
        rows = [row for row, key in enumerate(keys) if not self.pool.find(key)][: self.pool.available]
        if not rows:
            return
        blocks = [self.pool.allocate() for _ in rows]
        if isinstance(data, torch.Tensor):
            write_rows(self.storage, blocks, data, rows)
        else:
            data[rows].write_to(blocks)
        for row, block in zip(rows, blocks, strict=True):
            self.pool.publish(block, keys[row])
            self.pool.release(block)
