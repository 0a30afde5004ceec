"""LoRA's two products, for any mix of adapters in a step.

They follow the base product and change only the rows that have an adapter. Every tile has one shape, and
the sums' order follows from the matrix's shape and the adapter's own rank, so neither the other rows, the
slot nor the slots' size can change a bit.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl

from foredraft_engine.backends.cuda.kernels.arithmetic import STRICT, dot, to_bfloat16
from foredraft_engine.backends.cuda.kernels.layout import ADAPTER, HEADER, OUTPUT, RECORD

RANKS = tl.constexpr(16)
_ROWS, _DEPTH, _OUTPUTS = tl.constexpr(16), tl.constexpr(128), tl.constexpr(128)
_MIN_SPAN, MAX_SPANS = 512, 8
# Up to this many rows, the adapters of a tile get programs of their own. Larger steps fill the chip anyway.
_FEW_ROWS = 256
_BLOCK = 128


class Packed(NamedTuple):
    """One adapter's update to one matrix, as `Slots` holds it, but only up to its own rank."""

    a: torch.Tensor
    b: torch.Tensor

    @classmethod
    def of(cls, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], gated: bool) -> Self:
        """Takes A `[rank, inputs]` and B `[outputs, rank]` of each module. Their ranks may differ."""
        tiles, inputs = triton.cdiv(max(len(a) for a, _ in pairs), RANKS.value), pairs[0][0].shape[1]
        rank, pad = tiles * RANKS.value, torch.nn.functional.pad
        a_parts = [pad(a, (0, 0, 0, rank - len(a))).view(tiles, RANKS.value, inputs) for a, _ in pairs]
        b_parts = [pad(b, (0, rank - b.shape[1])).T for _, b in pairs]
        joined = torch.stack(b_parts, 2).flatten(1) if gated else torch.cat(b_parts, 1)
        return cls(torch.stack(a_parts, 1), joined.contiguous())


@dataclass(frozen=True, eq=False)
class Slots:
    """Every slot's update to one matrix, at fixed addresses.

    Attributes:
        a: bfloat16 `[slot - 1, tile of ranks, module, rank, inputs]`.
        b: bfloat16 `[slot - 1, rank, outputs]`, with the outputs in the matrix's order.
        tiles: For each slot, the tiles of ranks that its adapter fills. The others are never read.
        widths: The outputs of each module. In a `gated` matrix they alternate.
    """

    a: torch.Tensor
    b: torch.Tensor
    tiles: torch.Tensor
    widths: Sequence[int]
    gated: bool

    @classmethod
    def empty(
        cls, count: int, rank: int, inputs: int, widths: Sequence[int], gated: bool, where: torch.device
    ) -> Self:
        tiles = triton.cdiv(rank, RANKS.value)
        a = torch.empty(count, tiles, len(widths), RANKS.value, inputs, dtype=torch.bfloat16, device=where)
        b = a.new_empty(count, tiles * RANKS.value, sum(widths))
        return cls(a, b, a.new_zeros(count, dtype=torch.int32), widths, gated)

    def load(self, slot: int, packed: Packed) -> None:
        for room, given in zip((self.a, self.b), packed, strict=True):
            room.select(0, slot - 1).narrow(0, 0, len(given)).copy_(given)
        self.tiles.select(0, slot - 1).fill_(len(packed.a))


@triton.jit(do_not_specialize=["count"])
def _find_slots(
    plan: tl.tensor, out: tl.tensor, count: tl.tensor, OF_OUTPUTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(plan + HEADER + at * RECORD + OUTPUT, at < count, 0) if OF_OUTPUTS else at
    tl.store(out + at, tl.load(plan + HEADER + row * RECORD + ADAPTER, at < count, 0), at < count)


def find_slots(plan: torch.Tensor, count: int, *, of_outputs: bool) -> torch.Tensor:
    """Returns the slot of each of a step's rows, or of each of its outputs."""
    out = plan.new_empty(count)
    _find_slots[(triton.cdiv(count, _BLOCK),)](plan, out, count, of_outputs, _BLOCK, **STRICT)
    return out


@triton.jit
def _tile_slots(
    row_slots: tl.tensor, row_count: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A tile's rows, their slots, and the first and the end of the slots that this program looks at."""
    row = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    slots = tl.load(row_slots + row, row < row_count, 0)
    end = tl.max(slots) + 1
    return row, slots, tl.min(tl.where(slots > 0, slots, end)) + tl.program_id(2), end


@triton.jit(do_not_specialize=["row_count", "spans", "most_tiles"])
def _shrink(
    rows: tl.tensor,
    row_slots: tl.tensor,
    a: tl.tensor,
    tiles: tl.tensor,
    shrunk: tl.tensor,
    row_count: tl.tensor,
    inputs: tl.tensor,
    span: tl.tensor,
    spans: tl.tensor,
    most_tiles: tl.tensor,
    MODULES: tl.constexpr,
) -> None:
    row, slots, first_slot, end_slot = _tile_slots(row_slots, row_count)
    # A piece is one module's tile of ranks.
    piece, first = tl.program_id(1) // spans, tl.program_id(1) % spans * span
    rank = tl.arange(0, RANKS)
    for slot in range(first_slot, end_slot, tl.num_programs(2)):
        ours = slots == slot
        if (tl.max(ours.to(tl.int32)) > 0) & (piece < tl.load(tiles + slot - 1) * MODULES):
            weights = a + ((slot - 1) * most_tiles * MODULES + piece).to(tl.int64) * RANKS * inputs
            total = tl.full((_ROWS, RANKS), 0, tl.float32)
            for offset in range(0, tl.minimum(span, inputs - first), _DEPTH):
                at = first + offset + tl.arange(0, _DEPTH)
                given = ours[:, None] & (at < inputs)[None, :]
                values = tl.load(rows + row.to(tl.int64)[:, None] * inputs + at[None, :], given, 0)
                tile = tl.load(weights + rank[None, :] * inputs + at[:, None], (at < inputs)[:, None], 0)
                total = dot(values, tile, total)
            out = shrunk + (tl.program_id(1) * row_count + row).to(tl.int64)[:, None] * RANKS
            tl.store(out + rank[None, :], total, ours[:, None])


@triton.jit(do_not_specialize=["row_count", "part_count", "spans", "most_tiles", "first_end", "second_end"])
def _expand(
    shrunk: tl.tensor,
    row_slots: tl.tensor,
    b: tl.tensor,
    tiles: tl.tensor,
    parts: tl.tensor,
    row_count: tl.tensor,
    part_count: tl.tensor,
    outputs: tl.tensor,
    spans: tl.tensor,
    most_tiles: tl.tensor,
    first_end: tl.tensor,
    second_end: tl.tensor,
    MODULES: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    row, slots, first_slot, end_slot = _tile_slots(row_slots, row_count)
    rank, output = tl.arange(0, RANKS), tl.program_id(1) * _OUTPUTS + tl.arange(0, _OUTPUTS)
    exists = (output < outputs)[None, :]
    module_of = (
        output % 2 if GATED else (output >= first_end).to(tl.int32) + (output >= second_end).to(tl.int32)
    )
    zeros = tl.full((_ROWS, _OUTPUTS), 0, tl.float32)
    for slot in range(first_slot, end_slot, tl.num_programs(2)):
        ours, own_tiles = (slots == slot)[:, None], tl.load(tiles + slot - 1)
        if (tl.max((slots == slot).to(tl.int32)) > 0) & (own_tiles > 0):
            delta = zeros
            for tile in range(own_tiles):
                first_rank = ((slot - 1) * most_tiles + tile).to(tl.int64) * RANKS
                weights = tl.load(b + (first_rank + rank[:, None]) * outputs + output[None, :], exists, 0)
                for module in tl.static_range(MODULES):
                    low = tl.full((_ROWS, RANKS), 0, tl.float32)
                    for index in range(spans):
                        at = (((tile * MODULES + module) * spans + index) * row_count + row).to(tl.int64)
                        low += tl.load(shrunk + at[:, None] * RANKS + rank[None, :], ours, 0)
                    product = dot(to_bfloat16(low), weights, zeros)
                    delta += tl.where((module_of == module)[None, :], product, 0)
            # How many parts there are varies with the step, so the delta joins only their finished sum.
            first_part, held = parts + row.to(tl.int64)[:, None] * outputs + output[None, :], ours & exists
            total = tl.load(first_part, held, 0)
            for part in range(1, part_count):
                later = first_part + (part * row_count).to(tl.int64) * outputs
                total += tl.load(later, held, 0)
                # Another thread may store what this one has loaded.
                tl.debug_barrier()
                tl.store(later, zeros, held)
            tl.debug_barrier()
            tl.store(first_part, total + delta, held)


def add_lora(parts: torch.Tensor, rows: torch.Tensor, row_slots: torch.Tensor, slots: Slots) -> None:
    """Adds each row's update to float32 `[part, row, output]`, the base product of the bfloat16 `rows`."""
    (count, inputs), (slot_count, most_tiles, modules) = rows.shape, slots.a.shape[:3]
    outputs, depth = parts.shape[2], _DEPTH.value
    span = max(_MIN_SPAN, triton.cdiv(inputs, MAX_SPANS * depth) * depth)
    spans, row_tiles = triton.cdiv(inputs, span), triton.cdiv(count, _ROWS.value)
    lanes = min(slot_count, count, _ROWS.value) if count <= _FEW_ROWS else 1
    shrunk = parts.new_empty(most_tiles * modules * spans, count, RANKS.value)
    _shrink[row_tiles, len(shrunk), lanes](
        *(rows, row_slots, slots.a, slots.tiles, shrunk, count, inputs, span, spans, most_tiles, modules),
        **STRICT,
    )
    ends = (slots.widths[0], sum(slots.widths[:2]))
    _expand[row_tiles, triton.cdiv(outputs, _OUTPUTS.value), lanes](
        *(shrunk, row_slots, slots.b, slots.tiles, parts, count, len(parts), outputs, spans, most_tiles),
        *(*ends, modules, slots.gated),
        # Left free, the assembler spills a little to reach a round number of registers.
        maxnreg=255,
        **STRICT,
    )
