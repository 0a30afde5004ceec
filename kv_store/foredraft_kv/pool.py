"""Reference-counted block numbers, with a prefix cache in the blocks that nobody holds."""

from collections import OrderedDict


class BlockPool:
    def __init__(self, blocks: int) -> None:
        self.size = blocks
        self._holders = [0] * blocks
        # A stack, so that memory already touched is used first.
        self._empty = list(reversed(range(blocks)))
        # Published blocks that nobody holds, the longest unused first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._block_by_key: dict[bytes, int] = {}
        self._key_by_block: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def used(self) -> int:
        return self.size - self.available

    def allocate(self) -> int:
        """Returns a private block, evicting a cached one if it must. One must be available."""
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_by_key[self._key_by_block.pop(block)]
        self._holders[block] = 1
        return block

    def share(self, key: bytes) -> int | None:
        """Takes a read-only hold on the block published under `key`, if there is one."""
        block = self._block_by_key.get(key)
        if block is not None:
            self._evictable.pop(block, None)
            self._holders[block] += 1
        return block

    def publish(self, block: int, key: bytes) -> None:
        """Offers a full block to others. Nobody writes to it again."""
        if key not in self._block_by_key:
            self._block_by_key[key] = block
            self._key_by_block[block] = key

    def release(self, block: int) -> None:
        self._holders[block] -= 1
        if self._holders[block] > 0:
            return
        if block in self._key_by_block:
            self._evictable[block] = None
        else:
            self._empty.append(block)
