"""Reads one expert, whether a checkpoint stores its experts singly, stacked, or in MXFP4."""

from dataclasses import dataclass, replace

import torch

from foredraft_engine.backends.interface import Expert
from foredraft_engine.checkpoint import FLOATS, Tensors
from foredraft_engine.models.builder import Slice, StoredExperts
from foredraft_engine.models.unpacker import read_bias, read_weight
from foredraft_engine.quantised import SMALLEST_GROUP, Quantised, Weight
from foredraft_engine.shard import Shard
from foredraft_engine.weight_scheme import WeightScheme

_SCALE_BIAS = 127


@dataclass(frozen=True)
class _Stacked:
    """Shows one expert of stacked tensors as modules of its own."""

    tensors: Tensors
    index: int
    count: int

    @property
    def digest(self) -> str:
        return self.tensors.digest

    def _stored_as(self, name: str) -> str:
        """transformers stores `up.weight` as `up`, and `up.bias` as `up_bias`."""
        module, _, kind = name.rpartition(".")
        return name if name in self.tensors else module + f"_{kind}".replace("_weight", "")

    def __contains__(self, name: str) -> bool:
        return self._stored_as(name) in self.tensors

    def describe(self, name: str) -> tuple[str, tuple[int, ...]]:
        dtype, shape = self.tensors.describe(self._stored_as(name))
        return dtype, shape[1:]

    def read(
        self,
        name: str,
        *shape: int,
        rows: range | None = None,
        columns: range | None = None,
        dtypes: tuple[str, ...] = FLOATS,
        index: int | None = None,
    ) -> torch.Tensor:
        stored = self._stored_as(name)
        return self.tensors.read(
            stored, self.count, *shape, rows=rows, columns=columns, dtypes=dtypes, index=self.index
        )


def read_expert(
    tensors: Tensors, scheme: WeightScheme | None, stored: StoredExperts, shard: Shard, index: int
) -> Expert:
    parts, gate_up = stored.slices(shard, index), f"{stored.module}.gate_up_proj"
    stacked = _Stacked(tensors, index, stored.spec.count)
    is_stacked = any(f"{gate_up}.{kind}" in stacked for kind in ("weight", "weight_packed", "blocks"))
    if is_stacked:
        tensors, ours, inner = stacked, stored.inner(shard), stored.spec.inner
        if stored.interleaved:
            halves = [range(2 * ours.start + first, 2 * ours.stop, 2) for first in (0, 1)]
        else:
            halves = [range(ours.start + first, ours.stop + first) for first in (0, inner)]
        gate, up = (replace(parts[0], module=gate_up, outputs=2 * inner, rows=rows) for rows in halves)
        parts = (gate, up, replace(parts[2], module=f"{stored.module}.down_proj"))

    def read(part: Slice) -> Weight:
        if f"{part.module}.blocks" in tensors:
            return _read_mxfp4(tensors, part)
        if is_stacked and stored.interleaved:
            return tensors.read(
                f"{part.module}.weight", part.inputs, part.outputs, rows=part.columns, columns=part.rows
            ).T
        return read_weight(tensors, scheme, part)

    expert = Expert(read(parts[0]), read(parts[1]), read(parts[2]))
    if not stored.bias:
        return expert
    gate_bias, up_bias, down_bias = (read_bias(tensors, part, shard) for part in parts)
    return expert._replace(biases=(gate_bias, up_bias, down_bias))


def _read_mxfp4(tensors: Tensors, part: Slice) -> Quantised:
    columns, shape = part.columns or range(part.inputs), (part.outputs, part.inputs // SMALLEST_GROUP)
    groups = range(columns.start // SMALLEST_GROUP, columns.stop // SMALLEST_GROUP)

    def read(kind: str, *rest: int) -> torch.Tensor:
        return tensors.read(
            f"{part.module}.{kind}", *shape, *rest, rows=part.rows, columns=groups, dtypes=("U8",)
        )

    pairs = read("blocks", SMALLEST_GROUP // 2)
    codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1)
    return Quantised("mxfp4", codes, torch.exp2(read("scales").float() - _SCALE_BIAS), SMALLEST_GROUP)
