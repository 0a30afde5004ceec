"""Names for cached prefixes, the same in every process."""

import hashlib
import struct
from collections.abc import Sequence


def _digest(tag: bytes, *fields: bytes) -> bytes:
    # Lengths keep ("ab", "c") apart from ("a", "bc").
    return hashlib.sha256(b"".join(struct.pack("<Q", len(part)) + part for part in (tag, *fields))).digest()


def cache_scope(tenant: str, salt: str) -> bytes:
    return _digest(b"foredraft scope 1", tenant.encode(), salt.encode())


def root_key(fingerprint: str, scope: bytes) -> bytes:
    """The parent of a sequence's first block."""
    return _digest(b"foredraft root 1", fingerprint.encode(), scope)


def block_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    return _digest(b"foredraft block 1", parent, struct.pack(f"<{len(tokens)}I", *tokens))
