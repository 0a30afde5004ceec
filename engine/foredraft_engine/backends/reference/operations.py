"""A model's operations on one step, in plain torch."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from foredraft_engine.backends.interface import DeltaWeights, HeadNorms, Ranks
from foredraft_engine.backends.reference.cache import Cache
from foredraft_engine.backends.reference.states import States
from foredraft_engine.config import ModelConfig
from foredraft_engine.layer_specs import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation, AttentionSpec, ExpertsSpec
from foredraft_engine.lora import Update
from foredraft_engine.rope import Rope
from foredraft_engine.step import Segment
from foredraft_kv import BLOCK_SIZE


class Matrix(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor | None
    activation: Activation = "silu"


class Experts(NamedTuple):
    spec: ExpertsSpec
    # Each expert's gated matrix and its down matrix.
    matrices: Sequence[tuple[Matrix, Matrix]]
    scales: torch.Tensor | None


# An adapter's updates, by the `id` of their matrix.
Adapter = Mapping[int, Update]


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
        self._segment = segment

    def slots(self, config: ModelConfig, layer: int) -> torch.Tensor:
        """Of the sequence's last keys in a layer: all that it still holds."""
        segment, (group, part, _) = self._segment, config.cache.locate(layer)
        blocks, first = segment.blocks, 0
        if group.window:
            blocks, first = segment.window_blocks[part :: group.parts], segment.window_start * BLOCK_SIZE
            if not segment.window_blocks or first > max(0, segment.start + 1 - group.window):
                raise ValueError("a window has no block")
        at = torch.arange(self._path.shape[1] - first)
        return torch.tensor(blocks)[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE

    def visible(self, spec: AttentionSpec) -> torch.Tensor:
        seen = self._path if spec.causal else torch.ones_like(self._path)
        if spec.window is None:
            return seen
        distances = self._path.sum(dim=1, keepdim=True) - seen.cumsum(dim=1)
        return seen & (distances.abs() < spec.window)


class ReferenceOperations:
    def __init__(
        self,
        segments: Sequence[Segment],
        config: ModelConfig,
        cache: Cache,
        ranks: Ranks | None,
        adapters: Sequence[Adapter],
        hidden_states: torch.Tensor | None,
    ) -> None:
        self._hidden_states = hidden_states
        self._adapters = [adapters[segment.adapter] for segment in segments]
        self._row_counts = [len(segment.tokens) for segment in segments]
        self._ranks = ranks
        self.captured_layers: list[torch.Tensor] = []
        self._segments = segments
        self._layouts = [_Layout(segment) for segment in segments]
        self._config = config
        self._cache = cache
        self.states = States(segments, config, cache)

    def _by_segment(self, rows: torch.Tensor) -> Sequence[torch.Tensor]:
        return torch.split(rows, [len(segment.tokens) for segment in self._segments])

    def embed(self, table: Matrix) -> torch.Tensor:
        tokens = torch.tensor([token for segment in self._segments for token in segment.tokens])
        if not self._ranks:
            return table.weight[tokens]
        ours = tokens // len(table.weight) == self._ranks.rank
        return self._ranks.sum(torch.where(ours[:, None], table.weight[tokens % len(table.weight)], 0))

    def hidden_states(self, width: int) -> torch.Tensor:
        if self._hidden_states is None or self._hidden_states.shape != (sum(self._row_counts), width):
            raise ValueError("each row needs a hidden state")
        return self._hidden_states.float()

    def rms_norm(self, rows: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        return functional.rms_norm(rows, weight.shape, weight, epsilon)

    def linear(self, rows: torch.Tensor, matrix: Matrix) -> torch.Tensor:
        product, first = functional.linear(rows, matrix.weight, matrix.bias), 0
        for adapter, count in zip(self._adapters, self._row_counts, strict=True):
            ours = slice(first, first := first + count)
            if update := adapter.get(id(matrix)):
                product[ours] += torch.cat([rows[ours] @ a.float().T @ b.float().T for a, b in update], dim=1)
        return product

    def scale(self, rows: torch.Tensor, factor: float) -> torch.Tensor:
        return rows * factor

    def add(self, residual: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return residual + rows

    def columns(self, rows: torch.Tensor, start: int, stop: int) -> torch.Tensor:
        return rows[:, start:stop]

    def join_columns(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        return torch.cat([first, second], dim=1)

    def convolve_blocks(
        self, rows: torch.Tensor, changes: torch.Tensor, kernel: torch.Tensor, block_size: int
    ) -> torch.Tensor:
        by_group = changes.view(len(rows), len(kernel), -1)
        weights = kernel + by_group.repeat_interleave(rows.shape[1] // by_group.shape[2], dim=2)
        mixed = torch.zeros_like(rows)
        for row in range(len(rows)):
            for back in range(min(len(kernel), row % block_size + 1)):
                mixed[row] += weights[row, back] * rows[row - back]
        return mixed

    def sum_ranks(self, rows: torch.Tensor) -> torch.Tensor:
        return self._ranks.sum(rows) if self._ranks else rows

    def add_linear(self, residual: torch.Tensor, rows: torch.Tensor, matrix: Matrix) -> torch.Tensor:
        return residual + self.sum_ranks(self.linear(rows, matrix))

    def gate(self, gates: torch.Tensor, rows: torch.Tensor, activation: Activation) -> torch.Tensor:
        if activation == "sigmoid":
            return torch.sigmoid(gates) * rows
        if activation == "swigluoai":
            gates = gates.clamp(max=SWIGLU_LIMIT)
            return gates * torch.sigmoid(SWIGLU_ALPHA * gates) * (rows.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)
        return (
            functional.silu(gates) if activation == "silu" else functional.gelu(gates, approximate="tanh")
        ) * rows

    def gated_linear(self, rows: torch.Tensor, gated: Matrix) -> torch.Tensor:
        gate, up = self.linear(rows, gated).chunk(2, dim=-1)
        return self.gate(gate, up, gated.activation)

    def experts(
        self, rows: torch.Tensor, logits: torch.Tensor, experts: Experts, ahead: Any = None
    ) -> torch.Tensor:
        chosen = logits.argsort(descending=True, stable=True)[:, : experts.spec.top_k]
        weights = (
            logits.gather(1, chosen).softmax(1)
            if experts.spec.renormalise
            else logits.softmax(1).gather(1, chosen)
        )
        if experts.scales is not None:
            weights *= experts.scales[chosen]
        outputs = rows.new_empty(*chosen.shape, rows.shape[1])
        for index, (gate_up, down) in enumerate(experts.matrices):
            takers, places = torch.where(chosen == index)
            outputs[takers, places] = self.linear(self.gated_linear(rows[takers], gate_up), down)
        return (outputs * weights[..., None]).sum(1)

    def attention(
        self, qkv: torch.Tensor, layer: int, norms: HeadNorms | None = None, sinks: torch.Tensor | None = None
    ) -> torch.Tensor:
        spec, outputs = self._config.attention[layer], []
        storing = layer if spec.kv_layer is None else spec.kv_layer
        cache = self._cache.layer(storing)
        all_queries, kv = qkv.tensor_split([spec.heads * spec.head_dim], dim=1)
        if spec.kv_layer is None:
            self.store_kv(kv, layer, norms)
        for rows, layout in zip(self._by_segment(all_queries), self._layouts, strict=True):
            queries = rows.reshape(len(rows), -1, spec.head_dim)
            if norms:
                queries = self.rms_norm(queries, norms.query, norms.epsilon)
            slots = layout.slots(self._config, storing)
            visible = layout.visible(spec)[:, -len(slots) :]
            # A slot that no row sees may hold anything.
            seen = visible.any(0)
            stored = self._cache.decode(cache[slots[seen]]).repeat_interleave(
                spec.heads // spec.kv_heads, dim=1
            )
            scores = torch.einsum(
                "rhd,khd->hrk", _rotate(queries, layout.positions, spec.rope), stored[:, :, 0]
            )
            scores = (scores * spec.scale).masked_fill(~visible[:, seen], -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(rows), 1)], dim=2)
            weights = scores.softmax(2)[:, :, : len(stored)]
            outputs.append(torch.einsum("hrk,khd->rhd", weights, stored[:, :, 1]).flatten(1))
        return torch.cat(outputs)

    def store_kv(self, kv: torch.Tensor, layer: int, norms: HeadNorms | None = None) -> None:
        spec, cache = self._config.attention[layer], self._cache.layer(layer)
        gains, epsilon = ((norms.key, norms.value), norms.epsilon) if norms else ((None, None), 0)
        for rows, layout in zip(self._by_segment(kv), self._layouts, strict=True):
            parts = rows.reshape(len(rows), 2, spec.kv_heads, spec.head_dim).unbind(1)
            keys, values = (
                part if gain is None else self.rms_norm(part, gain, epsilon)
                for part, gain in zip(parts, gains, strict=True)
            )
            new = torch.stack([_rotate(keys, layout.positions, spec.rope), values], dim=2)
            cache[layout.slots(self._config, layer)[-len(rows) :]] = self._cache.encode(new)

    def gated_delta(
        self, qkvz: torch.Tensor, ba: torch.Tensor, layer: int, weights: DeltaWeights
    ) -> torch.Tensor:
        spec = self._config.recurrent[layer]
        qkv, gates = qkvz.tensor_split([spec.channels], dim=1)
        inputs = enumerate(zip(self._by_segment(qkv), self._by_segment(ba), strict=True))
        outputs = torch.cat([self.states.run(at, layer, *rows, weights) for at, rows in inputs])
        return self.gate(gates, self.rms_norm(outputs, weights.gain, weights.epsilon).flatten(1), "silu")

    def capture_layer(self, rows: torch.Tensor) -> None:
        self.captured_layers.append(rows)

    def select_outputs(self, rows: torch.Tensor) -> torch.Tensor:
        self._row_counts = [segment.outputs for segment in self._segments]
        parts = zip(self._by_segment(rows), self._segments, strict=True)
        return torch.cat([part[len(part) - segment.outputs :] for part, segment in parts])

    def logits(self, rows: torch.Tensor, head: Matrix, cap: float | None = None) -> torch.Tensor:
        part = self.linear(rows, head)
        part = cap * torch.tanh(part / cap) if cap else part
        return self._ranks.join(part)[:, : self._config.vocab_size] if self._ranks else part


def _rotate(heads: torch.Tensor, positions: torch.Tensor, rope: Rope) -> torch.Tensor:
    angles, pairs = positions[:, None, None] * torch.tensor(rope.frequencies), len(rope.frequencies)
    first, second, rest = heads.tensor_split([pairs, 2 * pairs], dim=-1)
    cos, sin = angles.cos() * rope.scale, angles.sin() * rope.scale
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
