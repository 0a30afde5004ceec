"""Names for cached prefixes, the same in every process."""

import hashlib
import struct
from collections.abc import Sequence

from foredraft_kv import BLOCK_SIZE


def _digest(tag: bytes, *fields: bytes) -> bytes:
    # Lengths keep ("ab", "c") apart from ("a", "bc").
    return hashlib.sha256(b"".join(struct.pack("<Q", len(part)) + part for part in (tag, *fields))).digest()


def cache_scope(tenant: str, salt: str) -> bytes:
    return _digest(b"foredraft scope 1", tenant.encode(), salt.encode())


def adapter_scope(scope: bytes, adapter_digest: str) -> bytes:
    """Narrows a scope to one version of a LoRA adapter. An empty digest stands for the base model."""
    return _digest(b"foredraft adapter scope 1", scope, adapter_digest.encode()) if adapter_digest else scope


def root_key(fingerprint: str, scope: bytes) -> bytes:
    """The parent of a sequence's first block."""
    return _digest(b"foredraft root 1", fingerprint.encode(), scope)


def block_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    return _digest(b"foredraft block 1", parent, struct.pack(f"<{len(tokens)}I", *tokens))


def part_key(key: bytes, group: bytes, part: int) -> bytes:
    """One of the blocks in which a cache group stores the tokens of the full block under `key`."""
    return hashlib.sha256(b"foredraft part 1 %b %d %b" % (group, part, key)).digest()


class KeyChain:
    """The keys of one sequence, whose tokens may only grow. Each is computed when it is first needed.

    Attributes:
        places: Those of its whole blocks. It is never replaced.
    """

    def __init__(self, root: bytes) -> None:
        self.places: list[bytes] = []
        self._root = root

    def at(self, tokens: Sequence[int], length: int) -> bytes:
        """The key of the block that ends after `length` tokens, be it whole or not."""
        keys, whole = self.places, length // BLOCK_SIZE
        for start in range(len(keys) * BLOCK_SIZE, whole * BLOCK_SIZE, BLOCK_SIZE):
            keys.append(block_key(keys[-1] if keys else self._root, tokens[start : start + BLOCK_SIZE]))
        key = keys[whole - 1] if whole else self._root
        return block_key(key, tokens[whole * BLOCK_SIZE : length]) if length % BLOCK_SIZE else key


def chain_keys(root: bytes, tokens: Sequence[int]) -> list[bytes]:
    """The keys of all blocks of `tokens`, a last one that is not full included."""
    keys = [root]
    for start in range(0, len(tokens), BLOCK_SIZE):
        keys.append(block_key(keys[-1], tokens[start : start + BLOCK_SIZE]))
    return keys[1:]


def reusable_length(tokens: int) -> int:
    """The most that a cache may supply: full blocks, and never the last token, whose logits are needed."""
    return (tokens - 1) // BLOCK_SIZE * BLOCK_SIZE


def short_key(key: bytes) -> int:
    """Enough of a key for a routing hint."""
    return int.from_bytes(key[:8], "little")
