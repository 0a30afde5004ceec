"""The KV cache as the kernels see it: `[slot, word]`, where a slot holds one token of some layers."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from foredraft_engine.backends.cuda.kernels import layout
from foredraft_engine.backends.cuda.kernels.arithmetic import STRICT

_BLOCK = 4096


class LayerCache(NamedTuple):
    """One layer's columns of every slot. Only the slots that its block table names hold its keys.

    Attributes:
        stored: `[slot, kv head, key or value, head_dim]`, in bfloat16 or int8.
        scales: For int8, float32 `[slot, kv head, key or value]`. The keys are then held in another basis.
        table: Its block table, among all the plan's.
        part: The same, among the `parts` of its cache group.
    """

    stored: torch.Tensor
    scales: torch.Tensor | None = None
    table: int = 0
    part: int = 0
    parts: int = 1

    @property
    def strides(self) -> tuple[int, int]:
        return self.stored.stride(0), 0 if self.scales is None else self.scales.stride(0)


@triton.jit
def row_slot(plan: tl.tensor, row: tl.tensor, table: tl.tensor) -> tl.tensor:
    slots = plan + tl.load(plan + layout.SLOTS_AT)
    return tl.load(slots + row * tl.load(plan + layout.TABLES) + table).to(tl.int64)


@triton.jit(do_not_specialize_on_alignment=["chosen"])
def _move(
    pool: tl.tensor,
    chosen: tl.tensor,
    packed: tl.tensor,
    width: tl.tensor,
    GATHER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_pool = pool + tl.load(chosen + index).to(tl.int64) * width + column
    in_packed = packed + index * width + column
    if GATHER:
        tl.store(in_packed, tl.load(in_pool, column < width), column < width)
    else:
        tl.store(in_pool, tl.load(in_packed, column < width), column < width)


def _launch(pool: torch.Tensor, chosen: torch.Tensor, packed: torch.Tensor, *, gather: bool) -> None:
    if len(chosen):
        width = pool.shape[1]
        _move[len(chosen), triton.cdiv(width, _BLOCK)](pool, chosen, packed, width, gather, _BLOCK, **STRICT)


def gather(pool: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    """Copies rows of a pool, be they blocks or single slots."""
    packed = pool.new_empty(len(chosen), pool.shape[1])
    _launch(pool, chosen, packed, gather=True)
    return packed


def scatter(pool: torch.Tensor, chosen: torch.Tensor, packed: torch.Tensor) -> None:
    _launch(pool, chosen, packed, gather=False)


@triton.jit
def _clear_padding(
    pool: tl.tensor, plan: tl.tensor, used: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    slot = row_slot(plan, tl.program_id(0), tl.program_id(1))
    for first in range(tl.where(slot < 0, width, tl.load(used + tl.program_id(1))), width, BLOCK):
        column = first + tl.arange(0, BLOCK)
        tl.store(pool + slot * width + column, 0, column < width)


def clear_padding(pool: torch.Tensor, plan: torch.Tensor, used: torch.Tensor, rows: int) -> None:
    """Zeroes the rows' slots beyond the words that are `used` under each block table."""
    _clear_padding[rows, len(used)](pool, plan, used, pool.shape[1], _BLOCK, **STRICT)
