"""The parts of a decoder layer, in float32 torch around a back end's matrix products."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from foredraft_drafter.hidden_states.attention import Pass
from foredraft_engine.backends.interface import Backend
from foredraft_engine.checkpoint import Checkpoint
from foredraft_engine.drafter_config import DrafterConfig

Transform = Callable[[torch.Tensor], torch.Tensor]


def rms_norm(gains: torch.Tensor, epsilon: float) -> Transform:
    width = gains.shape[-1]
    if gains.is_cuda and gains.ndim == 1:
        return lambda rows: torch.rms_norm(rows, (width,), gains, epsilon)
    # On a CPU, torch's own takes twice as many steps.
    scaled, floor = gains * math.sqrt(width), gains.new_tensor(math.sqrt(width * epsilon))
    return lambda rows: (rows * scaled).div_(
        torch.linalg.vector_norm(rows, dim=-1, keepdim=True).hypot_(floor)
    )


class Weights:
    """Loads the tensors of a drafter's checkpoint into a back end."""

    def __init__(self, config: DrafterConfig, checkpoint: Checkpoint, backend: Backend[Any]) -> None:
        self.config = config
        self.checkpoint = checkpoint
        self.backend = backend

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        return self._read(name, *shape).to(self.backend.device, torch.float32, copy=True)

    def norm(self, name: str) -> Transform:
        return rms_norm(self.tensor(f"{name}.weight", self.config.hidden_size), self.config.norm_epsilon)

    def product(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Transform:
        return partial(self.backend.multiply, matrix=self.backend.matrix(weight, bias))

    def linear(self, parts: Sequence[tuple[str, int]], inputs: int, *, bias: bool = False) -> Transform:
        """One product for several named matrices, each of so many outputs."""
        weight = torch.cat([self._read(f"{name}.weight", outputs, inputs) for name, outputs in parts])
        biases = torch.cat([self._read(f"{name}.bias", outputs) for name, outputs in parts]) if bias else None
        return self.product(weight, biases)

    def _read(self, name: str, *shape: int) -> torch.Tensor:
        """Interleaves the dimensions that RoPE rotates together, so that RoPE is one complex product."""
        tensor = self.checkpoint.read(name, *shape)
        if name.split(".")[-2] not in ("q_proj", "k_proj", "q_norm", "k_norm"):
            return tensor
        return torch.unflatten(tensor, 0, (-1, 2, self.config.head_dim // 2)).transpose(1, 2).flatten(0, 2)


class Mlp:
    def __init__(self, weights: Weights, name: str) -> None:
        hidden, inner = weights.config.hidden_size, weights.config.intermediate_size
        self._gate_up = weights.linear([(f"{name}.gate_proj", inner), (f"{name}.up_proj", inner)], hidden)
        self._down = weights.linear([(f"{name}.down_proj", hidden)], inner)

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        gate, up = self._gate_up(rows).chunk(2, dim=1)
        return self._down(functional.silu(gate).mul_(up))


def _key_value_parts(config: DrafterConfig, name: str) -> list[tuple[str, int]]:
    return [(f"{name}.{part}_proj", config.kv_heads * config.head_dim) for part in "kv"]


def _norm_and_rotate(heads: torch.Tensor, norm: Transform | None, step: Pass) -> None:
    """Normalises and rotates query or key heads in place."""
    if norm:
        heads.copy_(norm(heads))
    step.rotate(heads)


class Attention:
    def __init__(self, weights: Weights, name: str, layer: int, inputs: int) -> None:
        self._config = config = weights.config
        self._layer = layer
        width, bias = config.heads * config.head_dim, config.attention_bias
        parts = [(f"{name}.q_proj", width), *_key_value_parts(config, name)]
        self._qkv = weights.linear(parts, inputs, bias=bias)
        self._out = weights.linear([(f"{name}.o_proj", config.hidden_size)], width, bias=bias)
        self._head_norm = None
        if config.head_norms:
            query, key = (weights.tensor(f"{name}.{part}_norm.weight", config.head_dim) for part in "qk")
            gains = torch.cat([query.expand(config.heads, -1), key.expand(config.kv_heads, -1)])
            self._head_norm = rms_norm(gains, config.norm_epsilon)

    def __call__(self, rows: torch.Tensor, step: Pass) -> torch.Tensor:
        config = self._config
        heads = torch.unflatten(self._qkv(rows), 1, (-1, config.head_dim))
        _norm_and_rotate(heads[:, : -config.kv_heads], self._head_norm, step)
        step.store(self._layer, heads[:, config.heads :])
        return self._out(step.attend(self._layer, heads[:, : config.heads]))


class KeysAndValues:
    """Computes only keys and values, for several layers in one product, for rows that need no output."""

    def __init__(self, weights: Weights, names: Sequence[str], inputs: int) -> None:
        self._config = config = weights.config
        parts = [part for name in names for part in _key_value_parts(config, name)]
        self._product = weights.linear(parts, inputs, bias=config.attention_bias)
        self._head_norm = None
        if config.head_norms:
            gains = [weights.tensor(f"{name}.k_norm.weight", config.head_dim) for name in names]
            self._head_norm = rms_norm(torch.stack(gains)[:, None, None], config.norm_epsilon)

    def __call__(self, rows: torch.Tensor, step: Pass) -> torch.Tensor:
        """Returns `[layer, row, key heads and then value heads, head_dim]`."""
        config = self._config
        entries = (
            self._product(rows).view(len(rows), -1, 2 * config.kv_heads, config.head_dim).transpose(0, 1)
        )
        _norm_and_rotate(entries[:, :, : config.kv_heads], self._head_norm, step)
        return entries
