"""The `reference` back end."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch.nn import functional

from foredraft_engine.backends.interface import Forward, HeadNorms, Ranks
from foredraft_engine.backends.reference.cache import Cache
from foredraft_engine.backends.reference.sampler import choose
from foredraft_engine.config import ModelConfig
from foredraft_engine.lora import Lora, Update
from foredraft_engine.quantised import Quantised, Weight, join_rows, quantise_int8
from foredraft_engine.sampling import SamplerOutputs, SamplingBatch, SamplingMetadata
from foredraft_engine.step import Segment, slots_of
from foredraft_kv import BLOCK_SIZE


class _Matrix(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor | None


# An adapter's updates, by the `id` of their matrix.
_Adapter = Mapping[int, Update]


class ReferenceBackend:
    """It computes with the float32 values that quantised weights and keys stand for."""

    device = torch.device("cpu")

    def __init__(self, *, int8: bool = False, kv_int8: bool = False) -> None:
        self._int8 = int8
        self._kv_int8 = kv_int8
        self.identity = f"reference torch {torch.__version__}" + " int8" * int8 + " kv-int8" * kv_int8

    def matrix(self, weight: Weight, bias: torch.Tensor | None = None) -> _Matrix:
        if self._int8 and not isinstance(weight, Quantised):
            weight = quantise_int8(weight)
        wide = weight.dequantise() if isinstance(weight, Quantised) else weight.to(torch.float32, copy=True)
        return _Matrix(wide, None if bias is None else bias.float().clone())

    def gated_matrix(self, gate: Weight, up: Weight) -> _Matrix:
        return self.matrix(join_rows([gate, up]))

    def multiply(self, rows: torch.Tensor, matrix: _Matrix) -> torch.Tensor:
        return functional.linear(rows, matrix.weight, matrix.bias)

    def compile(
        self,
        forward: Forward[_Matrix],
        config: ModelConfig,
        blocks: int,
        ranks: Ranks | None = None,
        lora: Lora[_Matrix] | None = None,
    ) -> "ReferenceExecutable":
        return ReferenceExecutable(forward, config, Cache(config, blocks, self._kv_int8), ranks, lora)

    def sample(self, logits: torch.Tensor, sampler_inputs: Iterable[SamplingMetadata]) -> SamplerOutputs:
        inputs = list(sampler_inputs)
        outputs = [choose(logits[one.row], one) for one in inputs]
        return SamplerOutputs.of(outputs, *SamplingBatch.of(inputs).result_shape())


class ReferenceExecutable:
    def __init__(
        self,
        forward: Forward[_Matrix],
        config: ModelConfig,
        cache: Cache,
        ranks: Ranks | None,
        lora: Lora[_Matrix] | None,
    ) -> None:
        self._targets = lora.indexes() if lora else {}
        self._adapters: list[_Adapter] = [{}] * (1 + (lora.limits.max_loras if lora else 0))
        self._forward = forward
        self._ranks = ranks
        self._config = config
        self._cache = cache
        self._slots = cache.slots
        self._blocks = cache.slots.view(len(cache.slots) // BLOCK_SIZE, -1)
        self.block_bytes = self._blocks.shape[1]
        self.device = cache.slots.device

    def run(self, segments: Iterable[Segment]) -> torch.Tensor:
        segments = list(segments)
        if not all(0 <= one.adapter < len(self._adapters) for one in segments):
            raise ValueError("there is no such adapter slot")
        step = _Step(segments, self._config, self._cache, self._ranks, self._adapters)
        self._captured_layers = step.captured_layers
        logits: torch.Tensor = self._forward(step)
        return logits

    def captured_layers(self) -> list[torch.Tensor]:
        return self._captured_layers

    def pack_adapter(self, updates: Sequence[Update]) -> _Adapter:
        return dict(zip(self._targets, updates, strict=True))

    def load_adapter(self, slot: int, packed: _Adapter) -> None:
        self._adapters[slot] = packed

    def read_keys(self, layer: int, blocks: Sequence[int], count: int) -> torch.Tensor:
        return self._cache.decode(self._slots[slots_of(blocks, 0, count), layer, :, 0]).transpose(0, 1)

    def gather_slots(
        self, layer: int, source: Sequence[int], kept: torch.Tensor, target: Sequence[int]
    ) -> None:
        sources = torch.tensor(source)[kept // BLOCK_SIZE] * BLOCK_SIZE + kept % BLOCK_SIZE
        moved = self._slots[sources.T, layer, torch.arange(len(kept))]
        self._slots[slots_of(target, 0, kept.shape[1]), layer] = moved

    def read_blocks(self, blocks: Sequence[int]) -> torch.Tensor:
        return self._blocks[list(blocks)]

    def write_blocks(self, blocks: Sequence[int], data: torch.Tensor) -> None:
        self._blocks[list(blocks)] = data

    def copy_slot(self, source: int, target: int) -> None:
        self._slots[target] = self._slots[source]


class _Layout:
    """Where a segment's tokens are stored, and which of them each row sees."""

    def __init__(self, segment: Segment) -> None:
        count = len(segment.parents or segment.tokens)
        tree_mask = torch.eye(count, dtype=torch.bool)
        for row, parent in enumerate(segment.parents or range(-1, count - 1)):
            if parent >= 0:
                tree_mask[row] |= tree_mask[parent]
        tree_mask = tree_mask[-len(segment.tokens) :]
        self._path = functional.pad(tree_mask, (segment.start, 0), value=True)
        self.positions = segment.position + tree_mask.sum(dim=1) - 1
        at = torch.arange(segment.start + count)
        self.slots = torch.tensor(segment.blocks)[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE

    def visible(self, window: int | None) -> torch.Tensor:
        if window is None:
            return self._path
        later_keys = self._path.sum(dim=1, keepdim=True) - self._path.cumsum(dim=1)
        return self._path & (later_keys < window)


class _Step:
    def __init__(
        self,
        segments: Sequence[Segment],
        config: ModelConfig,
        cache: Cache,
        ranks: Ranks | None,
        adapters: Sequence[_Adapter],
    ) -> None:
        self._adapters = [adapters[segment.adapter] for segment in segments]
        self._row_counts = [len(segment.tokens) for segment in segments]
        self._ranks = ranks
        self.captured_layers: list[torch.Tensor] = []
        self._segments = segments
        self._layouts = [_Layout(segment) for segment in segments]
        self._config = config
        self._cache = cache

    def _by_segment(self, rows: torch.Tensor) -> Sequence[torch.Tensor]:
        return torch.split(rows, [len(segment.tokens) for segment in self._segments])

    def embed(self, table: _Matrix) -> torch.Tensor:
        tokens = torch.tensor([token for segment in self._segments for token in segment.tokens])
        if not self._ranks:
            return table.weight[tokens]
        ours = tokens // len(table.weight) == self._ranks.rank
        return self._ranks.sum(torch.where(ours[:, None], table.weight[tokens % len(table.weight)], 0))

    def rms_norm(self, rows: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        return functional.rms_norm(rows, weight.shape, weight, epsilon)

    def linear(self, rows: torch.Tensor, matrix: _Matrix) -> torch.Tensor:
        product, first = functional.linear(rows, matrix.weight, matrix.bias), 0
        for adapter, count in zip(self._adapters, self._row_counts, strict=True):
            ours = slice(first, first := first + count)
            if update := adapter.get(id(matrix)):
                product[ours] += torch.cat([rows[ours] @ a.float().T @ b.float().T for a, b in update], dim=1)
        return product

    def add_linear(self, residual: torch.Tensor, rows: torch.Tensor, matrix: _Matrix) -> torch.Tensor:
        product = self.linear(rows, matrix)
        return residual + (self._ranks.sum(product) if self._ranks else product)

    def swiglu(self, rows: torch.Tensor, gated: _Matrix) -> torch.Tensor:
        gate, up = self.linear(rows, gated).chunk(2, dim=-1)
        return functional.silu(gate) * up

    def attention(self, qkv: torch.Tensor, layer: int, norms: HeadNorms | None = None) -> torch.Tensor:
        config = self._config
        outputs = []
        for rows, layout in zip(self._by_segment(qkv), self._layouts, strict=True):
            heads = rows.view(len(rows), -1, config.head_dim)
            queries, keys, values = torch.split(
                heads, [config.heads, config.kv_heads, config.kv_heads], dim=1
            )
            if norms:
                queries = self.rms_norm(queries, norms.query, norms.epsilon)
                keys = self.rms_norm(keys, norms.key, norms.epsilon)
            new = torch.stack([self._rotate(keys, layout), values], dim=2)
            self._cache.slots[layout.slots[-len(rows) :], layer] = self._cache.encode(new)
            stored = self._cache.decode(self._cache.slots[layout.slots, layer]).transpose(0, 1)
            attended = functional.scaled_dot_product_attention(
                self._rotate(queries, layout).transpose(0, 1),
                stored[:, :, 0],
                stored[:, :, 1],
                attn_mask=layout.visible(config.window(layer)),
                enable_gqa=True,
            )
            outputs.append(attended.transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def _rotate(self, heads: torch.Tensor, layout: _Layout) -> torch.Tensor:
        rope = self._config.rope
        angles = layout.positions[:, None, None] * torch.tensor(rope.frequencies)
        first, second = heads.chunk(2, dim=-1)
        cos, sin = angles.cos() * rope.scale, angles.sin() * rope.scale
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

    def capture_layer(self, rows: torch.Tensor) -> None:
        self.captured_layers.append(rows)

    def select_outputs(self, rows: torch.Tensor) -> torch.Tensor:
        self._row_counts = [segment.outputs for segment in self._segments]
        parts = zip(self._by_segment(rows), self._segments, strict=True)
        return torch.cat([part[len(part) - segment.outputs :] for part, segment in parts])

    def logits(self, rows: torch.Tensor, head: _Matrix) -> torch.Tensor:
        part = self.linear(rows, head)
        return self._ranks.join(part)[:, : self._config.vocab_size] if self._ranks else part
