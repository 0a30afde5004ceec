"""The KV cache on the device."""

import math
from collections.abc import Sequence

import torch

from foredraft_engine.backends.cuda.device import Device
from foredraft_engine.backends.cuda.kernels import pages
from foredraft_engine.backends.cuda.kernels.basis import change_basis
from foredraft_engine.backends.cuda.kernels.pages import LayerCache
from foredraft_engine.backends.cuda.kernels.rope import paired_order
from foredraft_engine.backends.cuda.recurrent_layers import least_block_bytes
from foredraft_engine.config import ModelConfig
from foredraft_engine.step import slots_of
from foredraft_kv import BLOCK_SIZE, blocks_for
from foredraft_kv.streams import WriteEvents

# Of a slot, so that wide loads stay aligned.
_ALIGNMENT = 16


class KvCache:
    """`pool` is bytes `[slot, byte]`, and `layers` has each storing layer's columns of it.

    A slot holds one token of the layers that share its block: their keys and values, then for int8 their
    scales, and then zeros. So whatever moves slots or blocks needs to know nothing of cache groups.
    """

    def __init__(
        self, device: Device, config: ModelConfig, blocks: int, *, int8: bool, shared: "KvCache | None" = None
    ) -> None:
        width = max(config.cache.slot_bytes(int8=int8), -(-least_block_bytes(config) // BLOCK_SIZE))
        width += -width % _ALIGNMENT
        self.pool: torch.Tensor = (
            shared.pool
            if shared
            else torch.zeros(blocks * BLOCK_SIZE, width, dtype=torch.uint8, device=device.where)
        )
        self.device = device.where
        self.block_bytes = BLOCK_SIZE * width
        self._queue = device
        self._config = config
        self._slots = self.pool.view(torch.int32)
        self._blocks = self._slots.view(blocks, -1)
        self.layers: dict[int, LayerCache] = {}
        used: list[int] = []
        for group in config.cache.groups:
            head = (group.kv_heads, 2, group.head_dim)
            for part in range(group.parts):
                layers = group.layers[part * group.layers_per_block :][: group.layers_per_block]
                views = self._lay_out(len(layers), head, int8=int8)
                for layer, (stored, scales) in zip(layers, views, strict=True):
                    self.layers[layer] = LayerCache(stored, scales, len(used), part, group.parts)
                used.append(len(layers) * group.layer_bytes(int8=int8) // 4)
        # With only one size, what lies beyond it stays as it is now. A state fills its blocks.
        sizes = {*used, width // 4} if config.recurrent else set(used)
        self._used_words = self._indexes(used) if len(sizes) > 1 else None
        # Copies that are still to be made: for each target, the slot that now holds what it will get.
        self._origins: dict[int, int] = shared._origins if shared else {}
        self._writes: WriteEvents = shared._writes if shared else device.write_events()

    def _lay_out(
        self, count: int, head: tuple[int, int, int], *, int8: bool
    ) -> list[tuple[torch.Tensor, torch.Tensor | None]]:
        def columns(start: int, dtype: torch.dtype, *shape: int) -> tuple[torch.Tensor, ...]:
            words = self.pool.view(dtype).narrow(1, start // dtype.itemsize, count * math.prod(shape))
            return words.view(-1, count, *shape).unbind(1)

        stored = columns(0, torch.int8 if int8 else torch.bfloat16, *head)
        scales = columns(count * math.prod(head), torch.float32, *head[:2]) if int8 else (None,) * count
        return list(zip(stored, scales, strict=True))

    def clear_padding(self, plan: torch.Tensor, rows: int) -> None:
        """Every step queues this. A block's last owner may have filled more of it than its present one."""
        if self._used_words is not None:
            pages.clear_padding(self._slots, plan, self._used_words, rows)

    def copy_slot(self, source: int, target: int, window: bool = False) -> None:
        _check_range("slot", (source, target), len(self._slots))
        with self._queue.lock:
            self._origins[target] = self._origins.get(source, source)

    def flush_copies(self) -> None:
        """Queues all the copies asked for so far, together. Call it before using `pool` or `layers`."""
        if self._origins:
            origins, targets = self._indexes([*self._origins.values(), *self._origins]).chunk(2)
            pages.scatter(self._slots, targets, pages.gather(self._slots, origins))
            self._writes.record(slot // BLOCK_SIZE for slot in self._origins)
            self._origins.clear()

    def read_keys(self, layer: int, blocks: Sequence[int], count: int) -> torch.Tensor:
        """Only queues the work."""
        cache = self.layers[layer]
        with self._queue.queue():
            slots = self._first_slots(blocks, count)
            self.flush_copies()
            keys = cache.stored.select(2, 0).index_select(0, slots).float()
            if cache.scales is not None:
                keys = change_basis(keys * cache.scales.narrow(2, 0, 1).index_select(0, slots))
                keys = paired_order(keys, len(self._config.attention[layer].rope.frequencies), undo=True)
        return keys.transpose(0, 1)

    def gather_slots(
        self, layer: int, source: Sequence[int], kept: torch.Tensor, target: Sequence[int]
    ) -> None:
        """Only queues the work. Everything is read before anything is written."""
        cache = self.layers[layer]
        heads = cache.stored.shape[1]
        if kept.ndim != 2 or len(kept) != heads:
            raise ValueError(f"each of {heads} KV heads needs a list of slots, got shape {tuple(kept.shape)}")
        _check_range("block", source, len(self._blocks))
        with self._queue.queue():
            targets = self._first_slots(target, kept.shape[1])
            self.flush_copies()
            kept_slots = kept.t()
            origins = self._indexes(source, torch.int64).take(kept_slots // BLOCK_SIZE) * BLOCK_SIZE
            origins += kept_slots % BLOCK_SIZE
            for held in (one for one in (cache.stored, cache.scales) if one is not None):
                words = held.flatten(2).view(torch.int32)
                moved = words.gather(0, origins.unsqueeze(2).expand(-1, -1, words.shape[2]))
                words.index_copy_(0, targets, moved)
            self._writes.record(target)

    def read_blocks(self, blocks: Sequence[int]) -> torch.Tensor:
        _check_range("block", blocks, len(self._blocks))
        with self._queue.queue():
            self.flush_copies()
        # Steps go on being queued during the wait, which comes after the lock is released.
        with self._writes.reading(blocks), self._queue.lock:
            packed = pages.gather(self._blocks, self._indexes(blocks))
        return packed.view(torch.uint8)

    def write_blocks(self, blocks: Sequence[int], data: torch.Tensor) -> None:
        _check_range("block", blocks, len(self._blocks))
        if data.dtype != torch.uint8 or data.shape != (len(blocks), self.block_bytes):
            raise ValueError(
                f"{len(blocks)} blocks are uint8 of shape {(len(blocks), self.block_bytes)}, "
                f"got {data.dtype} of shape {tuple(data.shape)}"
            )
        with self._queue.queue():
            self.flush_copies()
            # The copy is aligned for the kernel, and leaves the caller free to reuse `data`.
            words = self._blocks.new_empty(len(blocks), self._blocks.shape[1])
            words.view(torch.uint8).copy_(data)
            pages.scatter(self._blocks, self._indexes(blocks), words)
            self._writes.record_copy(blocks, data)

    def _first_slots(self, blocks: Sequence[int], count: int) -> torch.Tensor:
        if not 0 <= count <= len(blocks) * BLOCK_SIZE:
            raise ValueError(f"{len(blocks)} blocks do not hold {count} slots")
        _check_range("block", blocks[: blocks_for(count)], len(self._blocks))
        return self._indexes(slots_of(blocks, 0, count), torch.int64)

    def _indexes(self, values: Sequence[int], dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return self._queue.upload(torch.tensor(values, dtype=dtype))


def _check_range(kind: str, values: Sequence[int], limit: int) -> None:
    for value in values:
        if not 0 <= value < limit:
            raise ValueError(f"{kind} {value} is outside the KV cache, which has {limit}")
