"""Gated DeltaNet's recurrence, in plain torch, with a state of its own for every node of a step."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn import functional

from foredraft_engine.backends.interface import DeltaWeights
from foredraft_engine.backends.reference.cache import Cache
from foredraft_engine.config import ModelConfig
from foredraft_engine.layer_specs import RecurrentSpec
from foredraft_engine.step import Segment

_L2_EPSILON = 1e-6


class _State(NamedTuple):
    # `[value head, key_dim, value_dim]`.
    matrices: torch.Tensor
    # `[conv_width - 1, channel]`, the oldest first.
    inputs: torch.Tensor


def _advance(
    state: _State, qkv: torch.Tensor, ba: torch.Tensor, spec: RecurrentSpec, weights: DeltaWeights
) -> tuple[_State, torch.Tensor]:
    """Returns the state after one token, and its output `[value head, value_dim]`."""
    inputs = torch.cat([state.inputs, qkv[None]])
    mixed = functional.silu((inputs * weights.convolution.T).sum(0))
    both = mixed[: 2 * spec.key_heads * spec.key_dim].view(2, spec.key_heads, spec.key_dim, 1)
    both = both * torch.rsqrt(both.square().sum(2, keepdim=True) + _L2_EPSILON)
    query, key = both.repeat_interleave(spec.value_heads // spec.key_heads, dim=1)
    value, (b, a) = mixed[both.numel() :].view(spec.value_heads, -1), ba.chunk(2)
    decay = torch.exp(-weights.log_rates.exp() * functional.softplus(a + weights.step_biases))
    matrices = state.matrices * decay[:, None, None]
    matrices = matrices + key * (torch.sigmoid(b)[:, None] * (value - (matrices * key).sum(1)))[:, None]
    return _State(matrices, inputs[1:]), (matrices * query).sum(1) * spec.key_dim**-0.5


class States:
    """Of one step. A state's bytes lie in its blocks layer by layer."""

    def __init__(self, segments: Sequence[Segment], config: ModelConfig, cache: Cache) -> None:
        self._segments = segments
        self._specs = config.recurrent
        self._parts = config.cache.state_parts
        self._blocks = cache.blocks
        # By segment and layer, the state after each node of a tree.
        self._trees: dict[int, dict[int, list[_State]]] = {}

    def run(
        self, at: int, layer: int, qkv: torch.Tensor, ba: torch.Tensor, weights: DeltaWeights
    ) -> torch.Tensor:
        """Takes the rows of the segment `at`."""
        segment, parts, outputs = self._segments[at], self._parts, []
        if len(segment.states) < 2 * parts or len(segment.parents) > len(segment.tokens):
            raise ValueError("a segment needs a source and a target state, and no stored nodes")
        source = self._read(segment.states[:parts], layer)
        after = {-1: source if segment.position else _State(*map(torch.zeros_like, source))}
        for node, parent in enumerate(segment.parents or range(-1, len(qkv) - 1)):
            after[node], output = _advance(after[parent], qkv[node], ba[node], self._specs[layer], weights)
            outputs.append(output)
        if segment.parents:
            self._trees.setdefault(at, {})[layer] = [after[node] for node in range(len(qkv))]
        else:
            for first in range(2 * parts, len(segment.states), parts + 1):
                rows, *blocks = segment.states[first : first + parts + 1]
                self._write(blocks, layer, after[rows - 1])
            self._write(segment.states[parts : 2 * parts], layer, after[len(qkv) - 1])
        return torch.stack(outputs)

    def commit(self, paths: Sequence[int]) -> None:
        words = iter(paths)
        for at, layers in self._trees.items():
            path = [next(words) for _ in range(next(words))]
            for layer, after in layers.items() if path else ():
                self._write(self._segments[at].states[self._parts : 2 * self._parts], layer, after[path[-1]])

    def _span(self, layer: int) -> slice:
        size = self._specs[layer].state_lines * self._specs[layer].value_dim
        return slice(layer * size, (layer + 1) * size)

    def _read(self, blocks: Sequence[int], layer: int) -> _State:
        spec, floats = (
            self._specs[layer],
            self._blocks[list(blocks)].flatten().view(torch.float32)[self._span(layer)],
        )
        shapes = (spec.value_heads, spec.key_dim, spec.value_dim), (spec.conv_width - 1, spec.channels)
        first, second = (torch.Size(shape).numel() for shape in shapes)
        return _State(floats[:first].view(shapes[0]), floats[first : first + second].view(shapes[1]))

    def _write(self, blocks: Sequence[int], layer: int, state: _State) -> None:
        data, floats = self._blocks[list(blocks)], torch.cat([part.flatten() for part in state])
        data.flatten().view(torch.float32)[self._span(layer)][: len(floats)] = floats
        self._blocks[list(blocks)] = data
