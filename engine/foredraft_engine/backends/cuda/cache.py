"""The KV cache on the device."""

from collections.abc import Sequence

import torch

from foredraft_engine.backends.cuda.device import Device
from foredraft_engine.backends.cuda.kernels import pages
from foredraft_engine.config import ModelConfig
from foredraft_kv import BLOCK_SIZE


class KvCache:
    """`layers` is bfloat16 `[layer, slot, kv head, key or value, head_dim]`."""

    def __init__(self, device: Device, config: ModelConfig, blocks: int) -> None:
        shape = (config.layers, blocks * BLOCK_SIZE, config.kv_heads, 2, config.head_dim)
        self.layers = torch.empty(shape, dtype=torch.bfloat16, device=device.where)
        self.block_bytes = BLOCK_SIZE * config.kv_bytes_per_token
        self.device = device.where
        self._queue = device
        self._blocks = self.layers.view(torch.int32).view(config.layers, blocks, -1)
        self._slots = self._blocks.view(config.layers, blocks * BLOCK_SIZE, -1)
        # Copies that are still to be made: for each target, the slot that now holds what it will get.
        self._origins: dict[int, int] = {}

    def copy_slot(self, source: int, target: int) -> None:
        _check_range("slot", (source, target), self._slots.shape[1])
        with self._queue.lock:
            self._origins[target] = self._origins.get(source, source)

    def flush_copies(self) -> None:
        """Queues all the copies asked for so far, in two launches. Call it before using `layers`."""
        if self._origins:
            both = self._indexes([*self._origins.values(), *self._origins])
            origins, targets = both.chunk(2)
            pages.scatter(self._slots, targets, pages.gather(self._slots, origins))
            self._origins.clear()

    def read_slot(self, slot: int) -> torch.Tensor:
        _check_range("slot", (slot,), self._slots.shape[1])
        with self._queue.queue():
            self.flush_copies()
            stored = self._queue.download(self.layers.select(1, slot).clone())
            wait = self._queue.fence()
        wait()
        return stored

    def read_blocks(self, blocks: Sequence[int]) -> torch.Tensor:
        _check_range("block", blocks, self._blocks.shape[1])
        with self._queue.queue():
            self.flush_copies()
            packed = pages.gather(self._blocks, self._indexes(blocks))
            wait = self._queue.fence()
        # The caller may use the result on another stream. Steps go on being queued during the wait.
        wait()
        return packed.flatten(1).view(torch.uint8)

    def write_blocks(self, blocks: Sequence[int], data: torch.Tensor) -> None:
        _check_range("block", blocks, self._blocks.shape[1])
        if data.dtype != torch.uint8 or data.shape != (len(blocks), self.block_bytes):
            raise ValueError(
                f"{len(blocks)} blocks are uint8 of shape {(len(blocks), self.block_bytes)}, "
                f"got {data.dtype} of shape {tuple(data.shape)}"
            )
        with self._queue.queue():
            # The copy is aligned for the kernel, and leaves the caller free to reuse `data`.
            words = self._blocks.new_empty(len(blocks), self.block_bytes // 4)
            words.view(torch.uint8).copy_(data)
            self.flush_copies()
            pages.scatter(self._blocks, self._indexes(blocks), words)

    def _indexes(self, values: Sequence[int]) -> torch.Tensor:
        return self._queue.upload(torch.tensor(values, dtype=torch.int32))


def _check_range(kind: str, values: Sequence[int], limit: int) -> None:
    for value in values:
        if not 0 <= value < limit:
            raise ValueError(f"{kind} {value} is outside the KV cache, which has {limit}")
