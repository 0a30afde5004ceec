"""The KV cache on the device."""

from collections.abc import Sequence

import torch

from foredraft_engine.backends.cuda.device import Device
from foredraft_engine.backends.cuda.kernels import pages
from foredraft_engine.backends.cuda.kernels.basis import change_basis
from foredraft_engine.config import ModelConfig
from foredraft_engine.step import slots_of
from foredraft_kv import BLOCK_SIZE, blocks_for


class KvCache:
    """`layers` is `[layer, slot, kv head, key or value, head_dim]`, in bfloat16 or int8.

    With int8, `scales` has a float32 for each key and each value. They lie apart, which keeps the keys
    aligned for wide loads, and a block's bytes are its part of `layers` and then its part of `scales`.
    The keys are then held in another basis.
    """

    def __init__(self, device: Device, config: ModelConfig, blocks: int, *, int8: bool) -> None:
        shape = (config.layers, blocks * BLOCK_SIZE, config.kv_heads, 2)
        dtype = torch.int8 if int8 else torch.bfloat16
        self.layers = torch.empty(*shape, config.head_dim, dtype=dtype, device=device.where)
        self.scales = self.layers.new_empty(shape, dtype=torch.float32) if int8 else None
        self.device = device.where
        self._queue = device
        self._block_count, self._slot_count = blocks, shape[1]
        # Whatever moves slots takes each of those tensors as words: `[layer, slot, kv head, word]`.
        self._pools = [
            one.flatten(3).view(torch.int32) for one in (self.layers, self.scales) if one is not None
        ]
        self._blocks = [pool.view(config.layers, blocks, -1) for pool in self._pools]
        self._block_parts = [pool.nbytes // blocks for pool in self._pools]
        self.block_bytes = sum(self._block_parts)
        # Copies that are still to be made: for each target, the slot that now holds what it will get.
        self._origins: dict[int, int] = {}
        self._writes = device.write_events()

    def copy_slot(self, source: int, target: int) -> None:
        _check_range("slot", (source, target), self._slot_count)
        with self._queue.lock:
            self._origins[target] = self._origins.get(source, source)

    def flush_copies(self) -> None:
        """Queues all the copies asked for so far, together. Call it before using `layers` or `scales`."""
        if self._origins:
            both = self._indexes([*self._origins.values(), *self._origins])
            origins, targets = both.chunk(2)
            for pool in self._pools:
                slots = pool.flatten(2)
                pages.scatter(slots, targets, pages.gather(slots, origins))
            self._writes.record(slot // BLOCK_SIZE for slot in self._origins)
            self._origins.clear()

    def read_keys(self, layer: int, blocks: Sequence[int], count: int) -> torch.Tensor:
        """Only queues the work."""
        with self._queue.queue():
            slots = self._first_slots(blocks, count)
            self.flush_copies()
            keys = self.layers.select(0, layer).select(2, 0).index_select(0, slots).float()
            if self.scales is not None:
                keys *= self.scales.select(0, layer).narrow(2, 0, 1).index_select(0, slots)
                keys = change_basis(keys)
        return keys.transpose(0, 1)

    def gather_slots(
        self, layer: int, source: Sequence[int], kept: torch.Tensor, target: Sequence[int]
    ) -> None:
        """Only queues the work. Everything is read before anything is written."""
        heads = self.layers.shape[2]
        if kept.ndim != 2 or len(kept) != heads:
            raise ValueError(f"each of {heads} KV heads needs a list of slots, got shape {tuple(kept.shape)}")
        _check_range("block", source, self._block_count)
        with self._queue.queue():
            targets = self._first_slots(target, kept.shape[1])
            self.flush_copies()
            kept_slots = kept.t()
            origins = self._indexes(source, torch.int64).take(kept_slots // BLOCK_SIZE) * BLOCK_SIZE
            origins += kept_slots % BLOCK_SIZE
            for pool in self._pools:
                words = pool.select(0, layer)
                moved = words.gather(0, origins.unsqueeze(2).expand(-1, -1, words.shape[2]))
                words.index_copy_(0, targets, moved)
            self._writes.record(target)

    def read_blocks(self, blocks: Sequence[int]) -> torch.Tensor:
        _check_range("block", blocks, self._block_count)
        with self._queue.queue():
            self.flush_copies()
        # Steps go on being queued during the wait, which comes after the lock is released.
        with self._writes.reading(blocks), self._queue.lock:
            chosen = self._indexes(blocks)
            parts = [pages.gather(pool, chosen).flatten(1) for pool in self._blocks]
            packed = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
        return packed.view(torch.uint8)

    def write_blocks(self, blocks: Sequence[int], data: torch.Tensor) -> None:
        _check_range("block", blocks, self._block_count)
        if data.dtype != torch.uint8 or data.shape != (len(blocks), self.block_bytes):
            raise ValueError(
                f"{len(blocks)} blocks are uint8 of shape {(len(blocks), self.block_bytes)}, "
                f"got {data.dtype} of shape {tuple(data.shape)}"
            )
        with self._queue.queue():
            self.flush_copies()
            chosen = self._indexes(blocks)
            for pool, part in zip(self._blocks, torch.split(data, self._block_parts, dim=1), strict=True):
                # The copy is aligned for the kernel, and leaves the caller free to reuse `data`.
                words = pool.new_empty(len(blocks), part.shape[1] // 4)
                words.view(torch.uint8).copy_(part)
                pages.scatter(pool, chosen, words)
            self._writes.record_copy(blocks, data)

    def _first_slots(self, blocks: Sequence[int], count: int) -> torch.Tensor:
        if not 0 <= count <= len(blocks) * BLOCK_SIZE:
            raise ValueError(f"{len(blocks)} blocks do not hold {count} slots")
        _check_range("block", blocks[: blocks_for(count)], self._block_count)
        return self._indexes(slots_of(blocks, 0, count), torch.int64)

    def _indexes(self, values: Sequence[int], dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return self._queue.upload(torch.tensor(values, dtype=dtype))


def _check_range(kind: str, values: Sequence[int], limit: int) -> None:
    for value in values:
        if not 0 <= value < limit:
            raise ValueError(f"{kind} {value} is outside the KV cache, which has {limit}")
