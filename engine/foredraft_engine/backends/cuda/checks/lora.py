"""Checks LoRA's products."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from foredraft_engine.backends.cuda.checks.compare import (
    BFLOAT16_ERROR,
    Inputs,
    require_close,
    require_same_bits,
)
from foredraft_engine.backends.cuda.kernels.activations import gate_pairs
from foredraft_engine.backends.cuda.kernels.lora import Packed, Slots, add_lora
from foredraft_engine.backends.cuda.kernels.matmul import Matrix, matmul
from foredraft_engine.backends.cuda.kernels.rowwise import add_parts

# The inputs, each module's outputs, and whether they are gated. The first is long enough to be split.
_SHAPES = ((1101, (70,), False), (64, (100, 24, 24), False), (64, (40, 40), True))
_FULL_SHAPES = ((4096, (4096, 1024, 1024), False), (12288, (4096,), False), (4096, (12288, 12288), True))
# For each adapter, the ranks of its modules.
_RANKS = ((16, 16, 16), (3, 0, 21), (0, 0, 0))

_Pairs = list[tuple[torch.Tensor, torch.Tensor]]


@dataclass(frozen=True)
class _Case:
    matrix: Matrix
    widths: Sequence[int]
    adapters: list[_Pairs]

    def __str__(self) -> str:
        return f"LoRA on a {'gated ' * self.matrix.gated}matrix of shape {self.matrix.shape}"

    def slots(self, places: Sequence[int], rank: int) -> Slots:
        matrix = self.matrix
        slots = Slots.empty(
            max(places), rank, matrix.shape[1], self.widths, matrix.gated, matrix.weight.device
        )
        for room in (slots.a, slots.b):
            room.fill_(torch.nan)
        for slot, pairs in zip(places, self.adapters, strict=True):
            slots.load(slot, Packed.of(pairs, matrix.gated))
        return slots

    def run(self, rows: torch.Tensor, row_slots: Sequence[int], slots: Slots) -> torch.Tensor:
        parts = matmul(rows, replace(self.matrix, activation=None))
        add_lora(parts, rows, torch.tensor(row_slots, dtype=torch.int32, device=rows.device), slots)
        return gate_pairs(parts[0], "silu")[0] if self.matrix.gated else add_parts(parts)

    def exact(self, rows: torch.Tensor, row_slots: Sequence[int]) -> torch.Tensor:
        product = rows.double() @ self.matrix.weight.double().T
        for slot, pairs in enumerate(self.adapters, 1):
            ours = [row for row, one in enumerate(row_slots) if one == slot]
            deltas = [rows[ours].double() @ a.double().T @ b.double().T for a, b in pairs]
            product[ours] += torch.stack(deltas, 2).flatten(1) if self.matrix.gated else torch.cat(deltas, 1)
        return torch.nn.functional.silu(product[:, ::2]) * product[:, 1::2] if self.matrix.gated else product


def _cases(inputs: Inputs) -> Iterator[_Case]:
    def weight(outputs: int, width: int) -> torch.Tensor:
        return inputs.normal(outputs, width, dtype=torch.bfloat16).div(max(width, 1) ** 0.5)

    for width, widths, gated in _SHAPES + _FULL_SHAPES * inputs.full_size:
        adapters = [
            [
                (weight(rank, width), weight(outputs, rank))
                for rank, outputs in zip(ranks, widths, strict=False)
            ]
            for ranks in _RANKS
        ]
        yield _Case(
            Matrix(weight(sum(widths), width), gated=gated, activation="silu" if gated else None),
            widths,
            adapters,
        )


def check_products(inputs: Inputs) -> str:
    errors = []
    for case in _cases(inputs):
        slots = case.slots((1, 2, 3), 32)
        for count in (19,) + (1, 261) * inputs.full_size:
            rows = inputs.normal(count, case.matrix.shape[1], dtype=torch.bfloat16)
            row_slots = [(row + 1) % 4 for row in range(count)]
            ours, exact = case.run(rows, row_slots, slots), case.exact(rows, row_slots)
            errors.append(require_close(f"{case} at {count} rows", ours, exact, BFLOAT16_ERROR))
    return f"{len(errors)} cases, off by {max(errors):.1e} at most"


def check_invariance(inputs: Inputs) -> str:
    counts = (1, 4) + (17, 257, 1000) * inputs.full_size
    for case in _cases(inputs):
        rows = inputs.normal(max(counts) + 14, case.matrix.shape[1], dtype=torch.bfloat16)
        row_slots = [row % 4 for row in range(len(rows))]
        together = case.run(rows, row_slots, case.slots((1, 2, 3), 32))
        base = matmul(rows, case.matrix)
        plain = base[0] if case.matrix.gated else add_parts(base)
        require_same_bits(f"{case}, for rows without an adapter", together[::4], plain[::4])
        places = (0, 5, 1, 2)
        elsewhere = case.slots(places[1:], 48)
        for count in counts:
            apart = case.run(
                rows[2 : 2 + count].clone(), [places[one] for one in row_slots[2:][:count]], elsewhere
            )
            what = f"{case}, at {count} rows and at {len(rows)}, in other slots"
            require_same_bits(what, apart, together[2 : 2 + count])
    return f"the same bits at {len(counts) + 1} sizes of step, in any slot, and as without LoRA"
