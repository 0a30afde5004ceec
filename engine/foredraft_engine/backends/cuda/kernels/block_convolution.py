"""DFlash2's convolution over the rows of a block. `Operations.convolve_blocks` has the formula."""

import torch
import triton
import triton.language as tl

from foredraft_engine.backends.cuda.kernels.arithmetic import STRICT

_COLUMNS = 1024


@triton.jit
def _convolve_blocks(
    rows: tl.tensor,
    changes: tl.tensor,
    kernel: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    exists, total = column < WIDTH, tl.full((COLUMNS,), 0, tl.float32)
    for back in tl.static_range(SIZE):
        change = tl.load(changes + (row * SIZE + back) * GROUPS + column // (WIDTH // GROUPS), exists, 0)
        weight = tl.load(kernel + back * WIDTH + column, exists, 0) + change.to(tl.float32)
        reached = tl.where(row % BLOCK_SIZE >= back, WIDTH, 0)
        total += weight * tl.load(rows + (row - back) * WIDTH + column, column < reached, 0).to(tl.float32)
    tl.store(out + row * WIDTH + column, total, exists)


def convolve_blocks(
    rows: torch.Tensor, changes: torch.Tensor, kernel: torch.Tensor, block_size: int
) -> torch.Tensor:
    """Returns float32."""
    size, width = kernel.shape
    out = torch.empty_like(rows, dtype=torch.float32)
    _convolve_blocks[len(rows), triton.cdiv(width, _COLUMNS)](
        rows, changes, kernel, out, width, changes.shape[1] // size, size, block_size, _COLUMNS, **STRICT
    )
    return out
