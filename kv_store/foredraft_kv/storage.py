"""The contents of KV blocks, as bytes whose layout only the fingerprint's owners understand."""

from collections.abc import Sequence
from typing import Protocol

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
