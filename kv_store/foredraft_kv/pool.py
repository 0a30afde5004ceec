"""Reference-counted block numbers. Blocks without references stay as a prefix cache until evicted."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from foredraft_kv.cache_groups import FULL, Group
from foredraft_kv.journal import Journal


@dataclass(frozen=True, eq=False, slots=True)
class CachedBlock:
    """A block's entry in the prefix cache. Its contents are fixed while `find` returns this object."""

    block: int


class BlockPool:
    """One thread changes it. Others may read its counts and its journal, and call `find` and `is_held`."""

    def __init__(self, blocks: int, groups: Sequence[Group] = (FULL,)) -> None:
        """`groups` are those in which each of its sequences takes blocks, the full group first."""
        self.size = blocks
        self.groups = tuple(groups)
        self.journal = Journal(2 * blocks)
        # Called with the keys of cached blocks that should be copied to Redis.
        self.on_offload: Callable[[Sequence[bytes]], None] | None = None
        self._ref_counts = [0] * blocks
        # A stack, so that memory already touched is used first.
        self._free = list(reversed(range(blocks)))
        # Cached blocks without references, least recently used first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        # More of those, which are unlikely to be asked for, and so are evicted before the others.
        self._expendable: OrderedDict[int, None] = OrderedDict()
        self._cached_blocks: dict[bytes, CachedBlock] = {}
        self._key_by_block: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable) + len(self._expendable)

    @property
    def used(self) -> int:
        return self.size - self.available

    def find(self, key: bytes) -> CachedBlock | None:
        return self._cached_blocks.get(key)

    def is_held(self, key: bytes) -> bool:
        """Whether a block is cached under `key` and has references."""
        found = self.find(key)
        return found is not None and self._ref_counts[found.block] > 0

    def is_shared(self, block: int) -> bool:
        return self._ref_counts[block] > 1

    def is_private(self, block: int) -> bool:
        """Whether its holder may write to it."""
        return self._ref_counts[block] == 1 and block not in self._key_by_block

    def allocate(self) -> int:
        """Returns a private block, evicting a cached one if it must. One must be available."""
        if self._free:
            block = self._free.pop()
        else:
            block, _ = (self._expendable or self._evictable).popitem(last=False)
            self.withdraw(block)
        self._ref_counts[block] = 1
        return block

    def exchange(self, block: int, copy: Callable[[int, int], None]) -> int:
        """Gives up a block for a private copy."""
        self.release(block)
        # In a full pool this evicts the block itself, and the contents are in place already.
        if (private := self.allocate()) != block:
            copy(block, private)
        return private

    def withdraw(self, block: int) -> None:
        """Takes a block out of the prefix cache, for its only holder to write to."""
        key = self._key_by_block.pop(block)
        del self._cached_blocks[key]
        self.journal.record(key, cached=False)

    def share(self, key: bytes) -> int:
        """Takes a read-only reference to the block cached under `key`. There must be one."""
        self._spare(block := self._cached_blocks[key].block)
        self._ref_counts[block] += 1
        return block

    def publish(self, block: int, key: bytes) -> None:
        """Adds a block to the prefix cache. Nobody writes to it until it is evicted."""
        if key not in self._cached_blocks:
            self._cached_blocks[key] = CachedBlock(block)
            self._key_by_block[block] = key
            self.journal.record(key, cached=True)

    def release(self, block: int, *, expendable: bool = False) -> None:
        self._ref_counts[block] -= 1
        if self._ref_counts[block] > 0:
            return
        if block in self._key_by_block:
            (self._expendable if expendable else self._evictable)[block] = None
        else:
            self._free.append(block)

    def refresh(self, keys: Sequence[bytes]) -> None:
        """Makes a sequence's idle blocks the last to be evicted, its first block last of all."""
        for key in reversed(keys):
            if (found := self.find(key)) and not self._ref_counts[found.block]:
                self._spare(found.block)
                self._evictable[found.block] = None

    def _spare(self, block: int) -> None:
        self._evictable.pop(block, None)
        self._expendable.pop(block, None)
