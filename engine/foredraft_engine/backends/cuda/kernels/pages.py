"""Gathers and scatters pieces of the KV cache, be they blocks or single slots."""

import torch
import triton
import triton.language as tl

from foredraft_engine.backends.cuda.kernels.arithmetic import STRICT

_BLOCK = 4096


@triton.jit(do_not_specialize=["pieces"], do_not_specialize_on_alignment=["chosen"])
def _move(
    pool: tl.tensor,
    chosen: tl.tensor,
    packed: tl.tensor,
    pieces: tl.tensor,
    width: tl.tensor,
    GATHER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, layer = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    column = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    in_pool = pool + (layer * pieces + tl.load(chosen + index)) * width + column
    in_packed = packed + (index * tl.num_programs(1) + layer) * width + column
    if GATHER:
        tl.store(in_packed, tl.load(in_pool, column < width), column < width)
    else:
        tl.store(in_pool, tl.load(in_packed, column < width), column < width)


def _launch(pool: torch.Tensor, chosen: torch.Tensor, packed: torch.Tensor, *, gather: bool) -> None:
    layers, pieces, width = pool.shape
    if len(chosen):
        grid = (len(chosen), layers, triton.cdiv(width, _BLOCK))
        _move[grid](pool, chosen, packed, pieces, width, gather, _BLOCK, **STRICT)


def gather(pool: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    """Copies pieces of a pool `[layer, piece, width]` to `[chosen, layer, width]`."""
    packed = pool.new_empty(len(chosen), pool.shape[0], pool.shape[2])
    _launch(pool, chosen, packed, gather=True)
    return packed


def scatter(pool: torch.Tensor, chosen: torch.Tensor, packed: torch.Tensor) -> None:
    _launch(pool, chosen, packed, gather=False)
