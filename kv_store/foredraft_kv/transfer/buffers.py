"""Rows of bytes that wait for one peer to pull them."""

import secrets

import torch


class TransferBuffers:
    """Any thread may use it. The caller of `add` bounds the memory, and discards what is never pulled."""

    def __init__(self) -> None:
        # Where peers pull them. Empty until a pod serves them.
        self.address = ""
        self._waiting: dict[bytes, torch.Tensor] = {}

    def add(self, rows: torch.Tensor) -> bytes:
        """Takes uint8 `[row, byte]`. Returns an unguessable key."""
        key = secrets.token_bytes(16)
        self._waiting[key] = rows
        return key

    def take(self, key: bytes, row_bytes: int) -> torch.Tensor:
        """Returns no rows if there is no such transfer buffer, or if its rows have another size."""
        rows = self._waiting.pop(key, None)
        if rows is None or rows.shape[1] != row_bytes:
            return torch.empty(0, row_bytes, dtype=torch.uint8)
        return rows

    def discard(self, key: bytes) -> None:
        self._waiting.pop(key, None)
