"""Records a model's operations into a native program."""

import weakref
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import astuple, dataclass

import numpy as np
import torch

from foredraft_engine.backends.cpu import _native
from foredraft_engine.backends.cpu.matrices import as_floats
from foredraft_engine.backends.interface import DeltaWeights, HeadNorms, Ranks
from foredraft_engine.config import ModelConfig
from foredraft_engine.layer_specs import Activation
from foredraft_engine.rope import Rope


@dataclass(frozen=True, eq=False)
class Register:
    index: int
    width: int


@dataclass(frozen=True)
class Pause:
    """The program stops so that the ranks' `partial` registers can be summed, into `residual` or in place."""

    partial: int
    residual: int | None


class Recorder:
    def __init__(
        self, program: _native.Program, config: ModelConfig, ranks: Ranks | None, updates: Mapping[int, int]
    ) -> None:
        """`updates` is `Lora.indexes`."""
        self._updates = updates
        self.pauses: list[Pause] = []
        self.captured_layers: list[int] = []
        self.expert_cache: _native.ExpertCache | None = None
        self.input: int | None = None
        self._ranks = ranks
        self._program = program
        self._config = config
        self._ropes: dict[Rope, int] = {}
        self._free: defaultdict[int, list[int]] = defaultdict(list)

    def _register(self, width: int) -> Register:
        free = self._free[width]
        register = Register(free.pop() if free else self._program.add_register(width), width)
        # Once the model drops a value no later operation can read it, so its storage is free again.
        weakref.finalize(register, free.append, register.index)
        return register

    def _sum_ranks(self, partial: Register, residual: Register | None = None) -> None:
        self._program.pause()
        self.pauses.append(Pause(partial.index, residual.index if residual else None))

    def _matmul(
        self, rows: Register, matrix: _native.Matrix, epilogue: _native.Epilogue, out: Register
    ) -> None:
        self._program.matmul(rows.index, matrix, epilogue, out.index, self._updates.get(id(matrix), -1))

    def embed(self, table: _native.Matrix) -> Register:
        out = self._register(table.inputs)
        first_token = self._ranks.rank * table.outputs if self._ranks else 0
        self._program.embed(table, out.index, first_token, self._config.vocab_size)
        return self.sum_ranks(out)

    def hidden_states(self, width: int) -> Register:
        # Not a free register, which the operations before this one would overwrite.
        self.input = self._program.add_register(width)
        self._program.input(self.input)
        return Register(self.input, width)

    def rms_norm(self, rows: Register, weight: torch.Tensor, epsilon: float) -> Register:
        out = self._register(rows.width)
        self._program.rms_norm(rows.index, weight.tolist(), epsilon, out.index)
        return out

    def scale(self, rows: Register, factor: float) -> Register:
        out = self._register(rows.width)
        self._program.scale(rows.index, factor, out.index)
        return out

    def add(self, residual: Register, rows: Register) -> Register:
        self._program.add(rows.index, residual.index)
        return residual

    def columns(self, rows: Register, start: int, stop: int) -> Register:
        out = self._register(stop - start)
        self._program.columns(rows.index, start, out.index)
        return out

    def join_columns(self, first: Register, second: Register) -> Register:
        out = self._register(first.width + second.width)
        self._program.join_columns(first.index, second.index, out.index)
        return out

    def convolve_blocks(
        self, rows: Register, changes: Register, kernel: torch.Tensor, block_size: int
    ) -> Register:
        out = self._register(rows.width)
        self._program.convolve_blocks(
            rows.index, changes.index, kernel.flatten().tolist(), block_size, out.index
        )
        return out

    def sum_ranks(self, rows: Register) -> Register:
        if self._ranks:
            self._sum_ranks(rows)
        return rows

    def linear(self, rows: Register, matrix: _native.Matrix) -> Register:
        out = self._register(matrix.outputs)
        self._matmul(rows, matrix, _native.Epilogue.store, out)
        return out

    def add_linear(self, residual: Register, rows: Register, matrix: _native.Matrix) -> Register:
        if self._ranks:
            self._sum_ranks(self.linear(rows, matrix), residual)
        else:
            self._matmul(rows, matrix, _native.Epilogue.add, residual)
        return residual

    def gate(self, gates: Register, rows: Register, activation: Activation) -> Register:
        out = self._register(rows.width)
        self._program.gate(gates.index, rows.index, _native.Activation[activation], out.index)
        return out

    def gated_linear(self, rows: Register, gated: _native.Matrix) -> Register:
        out = self._register(gated.outputs // 2)
        self._matmul(rows, gated, _native.Epilogue.gated, out)
        return out

    def experts(
        self,
        rows: Register,
        logits: Register,
        experts: _native.Experts,
        ahead: tuple[Register, _native.Experts] | None = None,
    ) -> Register:
        out = self._register(rows.width)
        self.expert_cache = experts.cache
        guess, following = ahead or (logits, None)
        self._program.experts(rows.index, logits.index, experts, out.index, following, guess.index)
        return out

    def attention(
        self, qkv: Register, layer: int, norms: HeadNorms | None = None, sinks: torch.Tensor | None = None
    ) -> Register:
        return self._attention(qkv, layer, self._config.attention[layer].heads, norms, sinks)

    def store_kv(self, kv: Register, layer: int, norms: HeadNorms | None = None) -> None:
        self._attention(kv, layer, 0, norms, None)

    def _attention(
        self, qkv: Register, layer: int, heads: int, norms: HeadNorms | None, sinks: torch.Tensor | None
    ) -> Register:
        spec = self._config.attention[layer]
        stored = layer if spec.kv_layer is None else spec.kv_layer
        group, *_ = self._config.cache.locate(stored)
        gains = (norms.query, norms.key, norms.value) if norms else (None, None, None)
        query, key, value = map(as_floats, gains)
        native = _native.AttentionLayer(
            _native.CacheLayer(group is self._config.cache.window, group.layers.index(stored)),
            stores=spec.kv_layer is None,
            heads=heads,
            rope=self._rope_table(spec.rope),
            # As 1 / sqrt(head_dim) rounds in float32, which the kernels' version stands for.
            scale=float(1 / np.sqrt(np.float32(spec.scale**-2))),
            window=spec.window or 0,
            norms=_native.HeadNorms(query, key, value, norms.epsilon if norms else 0),
            sinks=as_floats(sinks),
            causal=spec.causal,
        )
        out = self._register(heads * spec.head_dim)
        self._program.attention(qkv.index, native, out.index)
        return out

    def _rope_table(self, rope: Rope) -> int:
        if rope not in self._ropes:
            self._ropes[rope] = self._program.add_rope(rope.frequencies, rope.scale)
        return self._ropes[rope]

    def gated_delta(self, qkvz: Register, ba: Register, layer: int, weights: DeltaWeights) -> Register:
        spec = self._config.recurrent[layer]
        tensors = (weights.convolution.T.flatten(), weights.log_rates, weights.step_biases, weights.gain)
        convolution, rates, biases, gain = map(as_floats, tensors)
        shape = _native.DeltaShape(*astuple(spec))
        native = _native.DeltaLayer(shape, convolution, rates, biases, gain, weights.epsilon)
        out = self._register(spec.value_heads * spec.value_dim)
        self._program.gated_delta(qkvz.index, ba.index, native, out.index)
        return out

    def capture_layer(self, rows: Register) -> None:
        self.captured_layers.append(self._program.add_register(rows.width))
        self._program.copy(rows.index, self.captured_layers[-1])

    def select_outputs(self, rows: Register) -> Register:
        out = self._register(rows.width)
        self._program.select_outputs(rows.index, out.index)
        return out

    def logits(self, rows: Register, head: _native.Matrix, cap: float | None = None) -> Register:
        out = self.linear(rows, head)
        if cap is not None:
            self._program.soft_cap(out.index, cap)
        # The program ends here, and the executable joins the ranks' columns.
        return out
