"""Reads what each back end's KV cache holds for one token."""

from contextlib import suppress

import torch

from foredraft_kv import BLOCK_SIZE


def read_slot(cache, slot):
    """Returns bfloat16 `[layer, kv head, key or value, head_dim]`, with keys as attention reads them."""
    block, token = divmod(slot, BLOCK_SIZE)
    if hasattr(cache, "_slots"):
        return cache._cache.decode(cache._slots[slot]).bfloat16()
    keys = []
    # A CPU's cache does not tell how many layers it has.
    with suppress(IndexError):
        for layer in range(len(cache.layers) if hasattr(cache, "layers") else 1000):
            keys.append(cache.read_keys(layer, [block], token + 1)[:, token])
    keys = torch.stack(keys)
    if hasattr(cache, "layers"):
        values = cache.layers[:, slot, :, 1]
        values = values if cache.scales is None else values * cache.scales[:, slot, :, 1:]
    else:
        values = _cpu_values(cache.read_blocks([block]).view(*keys.shape[:2], -1), keys.shape[2], token)
    return torch.stack([keys.bfloat16(), values.bfloat16()], dim=2).cpu()


def _cpu_values(page, head_dim, token):
    """A page holds the keys, then the values padded to whole panels, then for int8 the scales of both."""
    width = -(-head_dim // 32) * 32
    int8 = page.shape[2] == (head_dim + width + 8) * BLOCK_SIZE
    item = 1 if int8 else 2
    start = (head_dim * BLOCK_SIZE + token * width) * item
    stored = page[..., start : start + width * item].contiguous()
    if int8:
        scales = page[..., -4 * BLOCK_SIZE :].contiguous().view(torch.float32)
        return stored.view(torch.int8)[..., :head_dim] * scales[..., token : token + 1]
    # Each word pairs a dimension of the first half with its counterpart in the second.
    return stored.view(torch.bfloat16).unflatten(2, (-1, 2)).transpose(2, 3).flatten(2)[..., :head_dim]
