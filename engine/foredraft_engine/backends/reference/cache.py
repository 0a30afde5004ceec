"""The `reference` back end's KV cache."""

import math

import torch

from foredraft_engine.config import ModelConfig
from foredraft_engine.quantised import quantise_int8
from foredraft_kv import BLOCK_SIZE


class Cache:
    """`slots` is uint8 `[slot, byte]`. A slot holds `[layer, kv head, key or value, byte]` of its group.

    The bytes are one head's bfloat16 values, or its int8 values and then their float32 scale.
    """

    def __init__(self, config: ModelConfig, blocks: int, int8: bool) -> None:
        self._layout = config.cache
        self._int8 = int8
        state_floats = sum(spec.state_lines * spec.value_dim for spec in config.recurrent)
        slot_floats = math.ceil(state_floats / BLOCK_SIZE / max(1, config.cache.state_parts))
        slot_bytes = max(config.cache.slot_bytes(int8=int8), slot_floats * torch.float32.itemsize)
        self.slots = torch.zeros(blocks * BLOCK_SIZE, slot_bytes, dtype=torch.uint8)
        self.blocks = self.slots.view(blocks, -1)

    def layer(self, layer: int) -> torch.Tensor:
        """Returns a view, `[slot, kv head, key or value, byte]`."""
        group, _, place = self._layout.locate(layer)
        size = group.layer_bytes(int8=self._int8)
        return self.slots.narrow(1, place * size, size).view(len(self.slots), group.kv_heads, 2, -1)

    def encode(self, heads: torch.Tensor) -> torch.Tensor:
        if not self._int8:
            return heads.bfloat16().view(torch.uint8)
        rows = quantise_int8(heads.flatten(0, -2))
        stored = torch.cat([rows.values.view(torch.uint8), rows.scales.view(torch.uint8)], dim=1)
        return stored.view(*heads.shape[:-1], -1)

    def decode(self, stored: torch.Tensor) -> torch.Tensor:
        """Returns float32."""
        if not self._int8:
            return stored.view(torch.bfloat16).float()
        values, scales = stored[..., : -torch.float32.itemsize], stored[..., -torch.float32.itemsize :]
        return values.view(torch.int8) * scales.contiguous().view(torch.float32)
