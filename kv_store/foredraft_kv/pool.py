"""Reference-counted block numbers, with a prefix cache in the blocks that nobody holds."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from foredraft_kv.journal import Journal


@dataclass(frozen=True, eq=False, slots=True)
class Publication:
    """A block's time under one key. Its contents are fixed for as long as `find` returns this object."""

    block: int


class BlockPool:
    """One thread changes it. Others may read its counts and its journal, and call `find` and `is_idle`."""

    def __init__(self, blocks: int) -> None:
        self.size = blocks
        self.journal = Journal(2 * blocks)
        # Told of runs of published keys that are worth keeping beyond this process.
        self.on_offer: Callable[[Sequence[bytes]], None] | None = None
        self._holders = [0] * blocks
        # A stack, so that memory already touched is used first.
        self._empty = list(reversed(range(blocks)))
        # Published blocks that nobody holds, the longest unused first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._publications: dict[bytes, Publication] = {}
        self._key_by_block: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def used(self) -> int:
        return self.size - self.available

    def find(self, key: bytes) -> Publication | None:
        return self._publications.get(key)

    def is_idle(self, key: bytes) -> bool:
        """Whether a block is published under `key` that nobody holds."""
        found = self.find(key)
        return found is not None and not self._holders[found.block]

    def is_shared(self, block: int) -> bool:
        return self._holders[block] > 1

    def is_private(self, block: int) -> bool:
        """Whether its holder may write to it."""
        return self._holders[block] == 1 and block not in self._key_by_block

    def allocate(self) -> int:
        """Returns a private block, evicting a cached one if it must. One must be available."""
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            key = self._key_by_block.pop(block)
            del self._publications[key]
            self.journal.record(key, cached=False)
        self._holders[block] = 1
        return block

    def share(self, key: bytes) -> int | None:
        """Takes a read-only hold on the block published under `key`, if there is one."""
        found = self.find(key)
        if found is None:
            return None
        self._evictable.pop(found.block, None)
        self._holders[found.block] += 1
        return found.block

    def publish(self, block: int, key: bytes) -> None:
        """Offers a block to others. Nobody writes to it while it is published."""
        if key not in self._publications:
            self._publications[key] = Publication(block)
            self._key_by_block[block] = key
            self.journal.record(key, cached=True)

    def release(self, block: int) -> None:
        self._holders[block] -= 1
        if self._holders[block] > 0:
            return
        if block in self._key_by_block:
            self._evictable[block] = None
        else:
            self._empty.append(block)

    def refresh(self, keys: Sequence[bytes]) -> None:
        """Makes a sequence's idle blocks the last to be evicted, its first block last of all."""
        for key in reversed(keys):
            if self.is_idle(key):
                self._evictable.move_to_end(self._publications[key].block)
