"""The blocks of one sequence."""

from array import array
from collections.abc import Callable, Sequence

from foredraft_kv import BLOCK_SIZE, blocks_for
from foredraft_kv.keys import block_key
from foredraft_kv.pool import BlockPool


class BlockTable:
    """Maps a sequence's slots to blocks. The sequence's committed tokens may only grow."""

    def __init__(self, pool: BlockPool, root_key: bytes) -> None:
        # Native code reads it in place, so it is never replaced.
        self.blocks = array("i")
        self._pool = pool
        self._keys = [root_key]
        self._published = self._offloaded = 0

    def _key(self, tokens: Sequence[int], index: int) -> bytes:
        for known in range(len(self._keys) - 1, index + 1):
            self._keys.append(
                block_key(self._keys[-1], tokens[known * BLOCK_SIZE : (known + 1) * BLOCK_SIZE])
            )
        return self._keys[index + 1]

    def _tail_key(self, tokens: Sequence[int], computed: int) -> bytes:
        full = computed // BLOCK_SIZE
        return block_key(self._key(tokens, full - 1), tokens[full * BLOCK_SIZE : computed])

    @property
    def reachable_slots(self) -> int:
        """The slots that this table would have with every available block."""
        return (len(self.blocks) + self._pool.available) * BLOCK_SIZE

    @property
    def shared(self) -> int:
        """How many of its blocks another table holds too."""
        return sum(map(self._pool.is_shared, self.blocks))

    def match_prefix(self, tokens: Sequence[int]) -> int:
        """Fills an empty table with cached blocks, and returns how many tokens they cover.

        The last token is always left out, because its logits are needed.
        """
        for index in range((len(tokens) - 1) // BLOCK_SIZE):
            block = self._pool.share(self._key(tokens, index))
            if block is None:
                break
            self.blocks.append(block)
        self._published = len(self.blocks)
        return len(self.blocks) * BLOCK_SIZE

    def match_partial_block(
        self, tokens: Sequence[int], computed: int, copy: Callable[[int, int], None]
    ) -> bool:
        """After `match_prefix`, copies the block that `cache_partial_block` left for the same `computed`.

        A copy, because all sequences of one request may continue from that block.
        """
        if not computed % BLOCK_SIZE or len(self.blocks) != computed // BLOCK_SIZE:
            return False
        tail = self._pool.find(self._tail_key(tokens, computed))
        if tail:
            # Should this evict the tail itself, the contents are in place already.
            self.blocks.append(self._pool.allocate())
            copy(tail.block, self.blocks[-1])
        return tail is not None

    def reserve(self, slots: int) -> bool:
        """Grows to `slots` slots, or changes nothing and returns False."""
        if slots > self.reachable_slots:
            return False
        for _ in range(blocks_for(slots) - len(self.blocks)):
            self.blocks.append(self._pool.allocate())
        return True

    def make_private(self, slots: int, copy: Callable[[int, int], None]) -> bool:
        """Makes the first `slots` slots writable, or changes nothing and returns False.

        Published blocks are exchanged for copies one at a time, so the table never holds more than before,
        and they stay in the prefix cache while there is room. Nothing may be published afterwards.
        """
        count = blocks_for(slots)
        if sum(map(self._pool.is_shared, self.blocks[:count])) > self._pool.available:
            return False
        for index in reversed(range(count)):
            if not self._pool.is_private(block := self.blocks[index]):
                self._pool.release(block)
                # In a full pool this evicts the block itself, and the contents are in place already.
                self.blocks[index] = self._pool.allocate()
                if self.blocks[index] != block:
                    copy(block, self.blocks[index])
        return True

    def refresh_prefix(self) -> None:
        """Reorders its released blocks in the prefix cache, so that the first is evicted last."""
        self._pool.refresh(self._keys[1:])

    def publish(self, tokens: Sequence[int], computed: int) -> None:
        """Caches the full blocks among the first `computed` tokens, which must be committed."""
        while self._published < computed // BLOCK_SIZE:
            self._pool.publish(self.blocks[self._published], self._key(tokens, self._published))
            self._published += 1

    def cache_partial_block(self, tokens: Sequence[int], computed: int) -> None:
        """After `publish`, also caches the last, partial block. The sequence must stop here."""
        if computed % BLOCK_SIZE:
            self._pool.publish(self.blocks[computed // BLOCK_SIZE], self._tail_key(tokens, computed))

    def offload(self) -> None:
        """Queues the blocks published or adopted since the last call for copying to Redis."""
        if self._pool.on_offload and self._offloaded < self._published:
            self._pool.on_offload(self._keys[self._offloaded + 1 : self._published + 1])
            self._offloaded = self._published

    def shrink(self, slots: int) -> None:
        # Last block first, so that a prefix is evicted after what follows it.
        while len(self.blocks) > blocks_for(slots):
            self._pool.release(self.blocks.pop())
        self._published = min(self._published, len(self.blocks))
