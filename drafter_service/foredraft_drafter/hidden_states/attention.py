"""Attention over paged keys and values, for the rows of many requests at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from foredraft_drafter.hidden_states.context import Integers
from foredraft_engine.drafter_config import AttentionMask, DrafterConfig
from foredraft_kv import BLOCK_SIZE

# Requests attend together, padded to the longest, until this many keys are gathered at once.
_GATHERED_KEYS = {"cpu": 8192, "cuda": 131072}
# Not cuDNN, which torch prefers on Hopper and later. It builds a plan for each new number of keys.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True, slots=True)
class Span:
    """One request's rows in a pass. They are the last of its keys.

    Attributes:
        slots: The KV slot of each key.
        positions: The position of each key, which is at most its index.
        tree_mask: For a tree, which of the last keys belong to each row or to its ancestors.
    """

    rows: int
    slots: Integers
    positions: Integers
    tree_mask: NDArray[np.bool_] | None = None

    @classmethod
    def chain(cls, slots: Integers, start: int, rows: int) -> "Span":
        return cls(rows, slots[: start + rows], np.arange(start + rows))

    def seen(self, attention_mask: AttentionMask) -> tuple[Integers, NDArray[np.bool_] | None]:
        """The slots that any row attends to, and a mask, or None if every row attends to them all."""
        if (
            attention_mask.window is None
            and self.tree_mask is None
            and (self.rows == 1 or not attention_mask.causal)
        ):
            return self.slots, None
        own = self.positions[-self.rows :]
        distance = own[:, None] - self.positions
        visible = distance >= 0 if attention_mask.causal else np.ones(distance.shape, np.bool_)
        if self.tree_mask is not None:
            visible[:, -self.tree_mask.shape[1] :] &= self.tree_mask
        if attention_mask.window is None:
            return self.slots, visible
        first = max(0, int(own.min()) - attention_mask.window + 1)
        return self.slots[first:], (visible & (np.abs(distance) < attention_mask.window))[:, first:]


class PagedCache:
    """`entries` is `[layer, slot, key heads and then value heads, head_dim]`."""

    def __init__(self, config: DrafterConfig, blocks: int, device: torch.device) -> None:
        self.config = config
        self.device = device
        shape = (len(config.attention_masks), blocks * BLOCK_SIZE, 2 * config.kv_heads, config.head_dim)
        self.entries = torch.empty(shape, dtype=self.dtype(device), device=device)
        self.layers = self.entries.unbind()
        self.frequencies = torch.tensor(config.rope.frequencies, device=device)
        self.rope_scale = torch.tensor(config.rope.scale, device=device)

    @staticmethod
    def dtype(device: torch.device) -> torch.dtype:
        # Torch's attention is slow in bfloat16 on most CPUs.
        return torch.float32 if device.type == "cpu" else torch.bfloat16

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def index(self, slots: Integers) -> torch.Tensor | slice:
        """Contiguous slots, which a single request usually has, need no gather."""
        if (slots[1:] - slots[:-1] == 1).all():
            return slice(int(slots[0]), int(slots[-1]) + 1)
        return self.upload(slots)


@dataclass(frozen=True, slots=True)
class _Group:
    """Requests that attend together. `real` picks their rows out of the padded ones, if any were padded."""

    requests: int
    rows: slice
    slots: torch.Tensor | slice
    mask: torch.Tensor | None
    real: torch.Tensor | None
    padded_rows: int


class Pass:
    """One forward pass: RoPE, KV writes and attention for the spans' rows, concatenated."""

    def __init__(self, spans: Sequence[Span], cache: PagedCache) -> None:
        self._spans = spans
        self._cache = cache
        self._groups: dict[AttentionMask, list[_Group]] = {}
        self._slots = cache.index(np.concatenate([span.slots[-span.rows :] for span in spans]))
        positions = np.concatenate([span.positions[-span.rows :] for span in spans], dtype=np.float32)
        angles = cache.upload(positions[:, None, None]) * cache.frequencies
        self._rotations = torch.polar(cache.rope_scale, angles)

    def rotate(self, heads: torch.Tensor) -> None:
        """Applies RoPE in place to `[..., row, head, head_dim]`, whose pairs lie side by side."""
        heads.view(torch.complex64).mul_(self._rotations)

    def store(self, layer: int | slice, entries: torch.Tensor) -> None:
        self._cache.entries[layer, self._slots] = entries.to(self._cache.entries.dtype)

    def attend(self, layer: int, queries: torch.Tensor) -> torch.Tensor:
        """Takes `[row, head, head_dim]`, once the rows are stored, and returns `[row, head * head_dim]`."""
        attention_mask = self._cache.config.attention_masks[layer]
        if attention_mask not in self._groups:
            self._groups[attention_mask] = list(self._plan(attention_mask))
        parts = [
            self._attend(self._cache.layers[layer], queries, group) for group in self._groups[attention_mask]
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _attend(self, stored: torch.Tensor, queries: torch.Tensor, group: _Group) -> torch.Tensor:
        config = self._cache.config
        queries = queries[group.rows].to(stored.dtype)
        if group.real is not None:
            padded = queries.new_zeros(group.requests * group.padded_rows, *queries.shape[1:])
            queries = padded.index_copy_(0, group.real, queries)
        slots = group.slots
        gathered = stored[slots] if isinstance(slots, slice) else stored.index_select(0, slots)
        keys, values = gathered.view(group.requests, -1, *stored.shape[1:]).transpose(1, 2).chunk(2, dim=1)
        # The heads that share keys go in as more rows of one head, so that no key is repeated.
        by_head = (group.requests, group.padded_rows, config.kv_heads, -1, config.head_dim)
        folded = queries.view(by_head).transpose(1, 2).flatten(2, 3)
        with sdpa_kernel(_KERNELS):
            attended = functional.scaled_dot_product_attention(folded, keys, values, group.mask)
        rows = torch.unflatten(attended, 2, (group.padded_rows, -1)).transpose(1, 2)
        rows = rows.reshape(len(queries), -1).float()
        return rows if group.real is None else rows[group.real]

    def _plan(self, attention_mask: AttentionMask) -> Iterator[_Group]:
        seen = [span.seen(attention_mask) for span in self._spans]
        limit = _GATHERED_KEYS[self._cache.device.type]
        first = first_row = 0
        while first < len(seen):
            stop, longest = first + 1, len(seen[first][0])
            while stop < len(seen) and (stop + 1 - first) * max(longest, len(seen[stop][0])) <= limit:
                stop, longest = stop + 1, max(longest, len(seen[stop][0]))
            group = self._group([span.rows for span in self._spans[first:stop]], seen[first:stop], first_row)
            yield group
            first, first_row = stop, group.rows.stop

    def _group(
        self, counts: list[int], seen: list[tuple[Integers, NDArray[np.bool_] | None]], first_row: int
    ) -> _Group:
        upload, config = self._cache.upload, self._cache.config
        rows, max_rows = slice(first_row, first_row + sum(counts)), max(counts)
        if len(seen) == 1 and seen[0][1] is None:
            return _Group(1, rows, self._cache.index(seen[0][0]), None, None, max_rows)
        slots = np.empty((len(seen), max(len(own) for own, _ in seen)), np.int64)
        unmasked = all(visible is None for _, visible in seen)
        mask = np.zeros((len(seen), 1, 1 if unmasked else max_rows, slots.shape[1]), np.bool_)
        for at, (own, visible) in enumerate(seen):
            # Padding repeats a key of the same request: even masked, a stale NaN would spread.
            slots[at, : len(own)], slots[at, len(own) :] = own, own[0]
            mask[at, 0, :, : len(own)] = True
            if visible is not None:
                mask[at, 0, : len(visible), : len(own)] = visible
        folded = (
            upload(mask) if unmasked else upload(mask).repeat_interleave(config.heads // config.kv_heads, 2)
        )
        real = None
        if min(counts) < max_rows:
            real = upload(np.flatnonzero(np.arange(max_rows) < np.array(counts)[:, None]))
        return _Group(len(seen), rows, self._cache.index(slots.ravel()), folded, real, max_rows)
