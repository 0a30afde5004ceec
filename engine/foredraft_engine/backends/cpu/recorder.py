"""Records a model's operations into a native program."""

import weakref
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from foredraft_engine.backends.cpu import _native
from foredraft_engine.backends.interface import HeadNorms, Ranks
from foredraft_engine.config import ModelConfig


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
        self._ranks = ranks
        self._program = program
        self._config = config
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
        if self._ranks:
            self._sum_ranks(out)
        return out

    def rms_norm(self, rows: Register, weight: torch.Tensor, epsilon: float) -> Register:
        out = self._register(rows.width)
        self._program.rms_norm(rows.index, weight.tolist(), epsilon, out.index)
        return out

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

    def swiglu(self, rows: Register, gated: _native.Matrix) -> Register:
        out = self._register(gated.outputs // 2)
        self._matmul(rows, gated, _native.Epilogue.swiglu, out)
        return out

    def attention(self, qkv: Register, layer: int, norms: HeadNorms | None = None) -> Register:
        out = self._register(self._config.heads * self._config.head_dim)
        native = (
            _native.HeadNorms(norms.query.tolist(), norms.key.tolist(), norms.epsilon)
            if norms
            else _native.HeadNorms([], [], 0)
        )
        window = self._config.window(layer) or 0
        self._program.attention(qkv.index, layer, self._config.heads, out.index, window, native)
        return out

    def capture_layer(self, rows: Register) -> None:
        self.captured_layers.append(self._program.add_register(rows.width))
        self._program.copy(rows.index, self.captured_layers[-1])

    def select_outputs(self, rows: Register) -> Register:
        out = self._register(rows.width)
        self._program.select_outputs(rows.index, out.index)
        return out

    def logits(self, rows: Register, head: _native.Matrix) -> Register:
        # The program ends here, and the executable joins the ranks' columns.
        return self.linear(rows, head)
