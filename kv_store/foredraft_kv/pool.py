"""Reference-counted block numbers. Blocks without references stay as a prefix cache until evicted."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from foredraft_kv.journal import Journal


@dataclass(frozen=True, eq=False, slots=True)
class CachedBlock:
    """A block's entry in the prefix cache. Its contents are fixed while `find` returns this object."""

    block: int


class BlockPool:
    """One thread changes it. Others may read its counts and its journal, and call `find` and `is_idle`."""

    def __init__(self, blocks: int) -> None:
        self.size = blocks
        self.journal = Journal(2 * blocks)
        # Called with the keys of cached blocks that should be copied to Redis.
        self.on_offload: Callable[[Sequence[bytes]], None] | None = None
        self._ref_counts = [0] * blocks
        # A stack, so that memory already touched is used first.
        self._free = list(reversed(range(blocks)))
        # Cached blocks without references, least recently used first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._cached_blocks: dict[bytes, CachedBlock] = {}
        self._key_by_block: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    @property
    def used(self) -> int:
        return self.size - self.available

    def find(self, key: bytes) -> CachedBlock | None:
        return self._cached_blocks.get(key)

    def is_idle(self, key: bytes) -> bool:
        """Whether a block is cached under `key` and has no references."""
        found = self.find(key)
        return found is not None and not self._ref_counts[found.block]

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
            block, _ = self._evictable.popitem(last=False)
            key = self._key_by_block.pop(block)
            del self._cached_blocks[key]
            self.journal.record(key, cached=False)
        self._ref_counts[block] = 1
        return block

    def share(self, key: bytes) -> int | None:
        """Takes a read-only reference to the block cached under `key`, if there is one."""
        found = self.find(key)
        if found is None:
            return None
        self._evictable.pop(found.block, None)
        self._ref_counts[found.block] += 1
        return found.block

    def publish(self, block: int, key: bytes) -> None:
        """Adds a block to the prefix cache. Nobody writes to it until it is evicted."""
        if key not in self._cached_blocks:
            self._cached_blocks[key] = CachedBlock(block)
            self._key_by_block[block] = key
            self.journal.record(key, cached=True)

    def release(self, block: int) -> None:
        self._ref_counts[block] -= 1
        if self._ref_counts[block] > 0:
            return
        if block in self._key_by_block:
            self._evictable[block] = None
        else:
            self._free.append(block)

    def refresh(self, keys: Sequence[bytes]) -> None:
        """Makes a sequence's idle blocks the last to be evicted, its first block last of all."""
        for key in reversed(keys):
            if self.is_idle(key):
                self._evictable.move_to_end(self._cached_blocks[key].block)
