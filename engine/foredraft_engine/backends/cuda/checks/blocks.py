"""Checks what only DFlash's blocks use: attention to later rows, and DFlash2's convolution."""

import torch

from foredraft_engine.backends.cuda.checks.compare import BFLOAT16_ERROR, FLOAT32_ERROR, Inputs, require_close
from foredraft_engine.backends.cuda.kernels.attention import attend, group_rows, part_floats
from foredraft_engine.backends.cuda.kernels.block_convolution import convolve_blocks
from foredraft_engine.backends.cuda.kernels.pages import LayerCache
from foredraft_engine.backends.cuda.plan import Limits, Pattern, make_plan
from foredraft_engine.step import Segment, slots_of
from foredraft_kv import BLOCK_SIZE, blocks_for

# The block takes more than one group of rows, and lies across two splits of the keys.
_CONTEXT, _ROWS, _HEADS, _DIM = 245, 16, 8, 32


def check_blocks(inputs: Inputs) -> str:
    errors = [_check_attention(inputs, window, spare) for window, spare in ((None, 999), (None, 0), (5, 999))]
    rows, changes, kernel = inputs.normal(8, 1040), inputs.normal(8, 3 * 65), inputs.normal(3, 1040)
    weights = kernel.double() + changes.view(8, 3, 65).repeat_interleave(16, 2)
    exact = torch.zeros_like(rows, dtype=torch.float64)
    for row in range(8):
        for back in range(min(3, row % 4 + 1)):
            exact[row] += weights[row, back] * rows[row - back]
    require_close("the convolution", convolve_blocks(rows, changes, kernel, 4), exact, FLOAT32_ERROR)
    return f"attention within a block is off by {max(errors):.1e} at most"


def _check_attention(inputs: Inputs, window: int | None, spare_parts: int) -> float:
    length = _CONTEXT + _ROWS
    blocks = inputs.shuffled(blocks_for(length))
    queries, slots = inputs.normal(_ROWS, _HEADS, _DIM, dtype=torch.bfloat16), slots_of(blocks, 0, length)
    stored = queries.new_full((len(blocks) * BLOCK_SIZE, 1, 2, _DIM), torch.nan)
    stored[slots] = inputs.normal(length, 1, 2, _DIM, dtype=torch.bfloat16)
    cache, step = LayerCache(stored, None), [Segment([0] * _ROWS, blocks, _CONTEXT, _CONTEXT, _ROWS)]
    pattern = Pattern(group_rows(cache, _HEADS), spare_parts, 100, window or 0, causal=False)
    words, (count,), _ = make_plan(step, _ROWS, Limits(1, len(blocks), (pattern,)))
    parts = torch.full((count * part_floats(_HEADS, _DIM),), torch.nan, device=inputs.device)
    ours = attend(queries, cache, words.to(inputs.device), parts, window, 0.3, 5, causal=False)

    keys, values = stored[slots, 0].double().unbind(1)
    positions = torch.arange(length, device=inputs.device)
    hidden = (positions[_CONTEXT:, None, None] - positions).abs() >= (window or length)
    scores = (queries.double() @ keys.T * 0.3).masked_fill(hidden, -torch.inf)
    name = f"attention to later rows, with a window of {window},"
    return require_close(name, ours, (scores.softmax(2) @ values).flatten(1), BFLOAT16_ERROR)
