"""Reads what each back end's KV cache holds for given tokens."""

import torch

from foredraft_engine.backends.cpu.backend import CpuExecutable
from foredraft_engine.backends.reference.backend import ReferenceExecutable
from foredraft_kv import BLOCK_SIZE


def read_slots(cache, blocks, count):
    """Returns bfloat16 `[token, layer, kv head, key or value, head_dim]` for the blocks' first tokens.

    The layers are those of the cache's full group. Keys are as attention reads them.
    """
    blocks = list(blocks)[: -(-count // BLOCK_SIZE)]
    slots = (BLOCK_SIZE * torch.tensor(blocks)[:, None] + torch.arange(BLOCK_SIZE)).flatten()[:count]
    if isinstance(cache, ReferenceExecutable):
        stored = [cache._cache.layer(layer)[slots] for layer in cache._config.cache.full.layers]
        return cache._cache.decode(torch.stack(stored, dim=1)).bfloat16()
    if isinstance(cache, CpuExecutable):
        return _read_cpu_slots(cache, blocks, count)
    layers = {layer: cache.layers[layer] for layer in cache._config.cache.full.layers}
    keys = torch.stack([cache.read_keys(layer, blocks, count) for layer in layers]).permute(2, 0, 1, 3)
    stored = [
        one.stored[slots, :, 1] * (1 if one.scales is None else one.scales[slots, :, 1:])
        for one in layers.values()
    ]
    values = torch.stack(stored, dim=1)
    return torch.stack([keys.bfloat16(), values.bfloat16()], dim=3).cpu()


def read_slot(cache, slot):
    block, token = divmod(slot, BLOCK_SIZE)
    return read_slots(cache, [block], token + 1)[token]


def _read_cpu_slots(cache, blocks, count):
    """For a cache whose full group fills its blocks."""
    keys = torch.stack([cache.read_keys(layer, blocks, count) for layer in cache.layout.full.layers])
    keys = keys.permute(2, 0, 1, 3)
    pages = cache.read_blocks(blocks).view(len(blocks), *keys.shape[1:3], -1)
    values = _cpu_values(pages, keys.shape[3]).permute(0, 3, 1, 2, 4).flatten(0, 1)[:count]
    return torch.stack([keys.bfloat16(), values.bfloat16()], dim=3)


def _cpu_values(pages, head_dim):
    """A page holds the keys, then the values padded to whole panels, then for int8 the scales of both."""
    width = -(-head_dim // 32) * 32
    int8 = pages.shape[-1] == (head_dim + width + 8) * BLOCK_SIZE
    row_bytes = BLOCK_SIZE * (1 if int8 else 2)
    stored = pages[..., head_dim * row_bytes : (head_dim + width) * row_bytes].contiguous()
    stored = stored.unflatten(-1, (BLOCK_SIZE, -1))
    if int8:
        scales = pages[..., -4 * BLOCK_SIZE :].contiguous().view(torch.float32)
        return stored.view(torch.int8)[..., :head_dim] * scales[..., None]
    # Each word pairs a dimension of the first half with its counterpart in the second.
    return stored.view(torch.bfloat16).unflatten(-1, (-1, 2)).transpose(-2, -1).flatten(-2)[..., :head_dim]
