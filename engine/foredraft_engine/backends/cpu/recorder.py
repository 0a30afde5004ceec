"""Records a model's operations into a native program."""

import weakref
from collections import defaultdict
from dataclasses import dataclass

import torch

from foredraft_engine.backends.cpu import _native
from foredraft_engine.backends.interface import HeadNorms
from foredraft_engine.config import ModelConfig


@dataclass(frozen=True, eq=False)
class Register:
    index: int
    width: int


class Recorder:
    def __init__(self, program: _native.Program, config: ModelConfig) -> None:
        self._program = program
        self._config = config
        self._free: defaultdict[int, list[int]] = defaultdict(list)

    def _register(self, width: int) -> Register:
        free = self._free[width]
        register = Register(free.pop() if free else self._program.add_register(width), width)
        # Once the model drops a value no later operation can read it, so its storage is free again.
        weakref.finalize(register, free.append, register.index)
        return register

    def embed(self, table: _native.Matrix) -> Register:
        out = self._register(table.inputs)
        self._program.embed(table, out.index)
        return out

    def rms_norm(self, rows: Register, weight: torch.Tensor, epsilon: float) -> Register:
        out = self._register(rows.width)
        self._program.rms_norm(rows.index, weight.tolist(), epsilon, out.index)
        return out

    def linear(self, rows: Register, matrix: _native.Matrix) -> Register:
        out = self._register(matrix.outputs)
        self._program.matmul(rows.index, matrix, _native.Epilogue.store, out.index)
        return out

    def add_linear(self, residual: Register, rows: Register, matrix: _native.Matrix) -> Register:
        self._program.matmul(rows.index, matrix, _native.Epilogue.add, residual.index)
        return residual

    def swiglu(self, rows: Register, gated: _native.Matrix) -> Register:
        out = self._register(gated.outputs // 2)
        self._program.matmul(rows.index, gated, _native.Epilogue.swiglu, out.index)
        return out

    def attention(self, qkv: Register, layer: int, norms: HeadNorms | None = None) -> Register:
        out = self._register(self._config.heads * self._config.head_dim)
        self._program.attention(qkv.index, layer, self._config.heads, out.index)
        return out

    def select_outputs(self, rows: Register) -> Register:
        out = self._register(rows.width)
        self._program.select_outputs(rows.index, out.index)
        return out

    def logits(self, rows: Register, head: _native.Matrix) -> Register:
        return self.linear(rows, head)
