"""The `reference` back end's KV cache."""

import torch

from foredraft_engine.config import ModelConfig
from foredraft_engine.quantised import quantise_int8
from foredraft_kv import BLOCK_SIZE


class Cache:
    """`slots` is uint8 `[slot, layer, kv head, key or value, byte]`.

    The bytes are one head's bfloat16 values, or its int8 values and then their float32 scale.
    """

    def __init__(self, config: ModelConfig, blocks: int, int8: bool) -> None:
        self._int8 = int8
        self._head_dim = config.head_dim
        token_bytes = config.int8_kv_bytes_per_token if int8 else config.kv_bytes_per_token
        tokens = torch.empty(blocks * BLOCK_SIZE, token_bytes, dtype=torch.uint8)
        self.slots = tokens.view(len(tokens), config.layers, config.kv_heads, 2, -1)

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
        values, scales = stored[..., : self._head_dim], stored[..., self._head_dim :]
        return values.view(torch.int8) * scales.contiguous().view(torch.float32)
