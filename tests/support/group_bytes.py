"""Reads what a sequence has stored in a model with windows, without knowing a back end's layout."""

import torch

from foredraft_kv import BLOCK_SIZE, blocks_for


class GroupBytes:
    """Make it while the cache is unused. It learns which bytes of a block each slot of each group has."""

    def __init__(self, executable, layout):
        self._executable = executable
        self._masks = {
            window: self._learn(window) for window, group in enumerate((layout.full, layout.window)) if group
        }

    def _learn(self, window):
        """Returns uint8 `[count of slots, byte]`."""
        cache = self._executable
        blank = torch.zeros(2, cache.block_bytes, dtype=torch.uint8)
        cache.write_blocks([0, 1], torch.stack([blank[0] + 255, blank[1]]))
        masks = [blank[:1]]
        for slot in range(BLOCK_SIZE):
            cache.copy_slot(slot, BLOCK_SIZE + slot, bool(window))
            masks.append(cache.read_blocks([1]).cpu())
        cache.write_blocks([0, 1], blank)
        assert masks[-1].any()
        return torch.cat(masks)

    def read(self, table, count):
        """Of the first `count` tokens: all full blocks, and the last window."""
        stop, rows = blocks_for(count), []
        window = range(table.window.group.needed(count // BLOCK_SIZE).start, stop)
        held = [(False, place, [block]) for place, block in enumerate(table.blocks[:stop])]
        held += [(True, place, list(table.window.blocks_at(place))) for place in window]
        for is_window, place, blocks in held:
            mask = self._masks[is_window][min(BLOCK_SIZE, count - place * BLOCK_SIZE)]
            rows.append(self._executable.read_blocks(blocks).cpu() & mask)
        return torch.cat(rows)
