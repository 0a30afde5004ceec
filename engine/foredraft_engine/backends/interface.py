"""What a back end provides. `Matrix` and `Rows` are its own types, opaque to models."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch

from foredraft_engine.config import ModelConfig
from foredraft_engine.sampling import Choice, Draw
from foredraft_engine.step import Segment
from foredraft_kv.storage import BlockStorage

Matrix = TypeVar("Matrix")
Operand = TypeVar("Operand", contravariant=True)
Rows = TypeVar("Rows")


class Operations(Protocol[Operand, Rows]):
    """Operations on all rows of a step. A back end may run them at once or record them."""

    def embed(self, table: Operand) -> Rows: ...

    def rms_norm(self, rows: Rows, weight: torch.Tensor, epsilon: float) -> Rows: ...

    def linear(self, rows: Rows, matrix: Operand) -> Rows: ...

    def add_linear(self, residual: Rows, rows: Rows, matrix: Operand) -> Rows:
        """Returns `residual + linear(rows)`. It may reuse the storage of `residual`."""

    def swiglu(self, rows: Rows, gated: Operand) -> Rows:
        """Returns `silu(gate(rows)) * up(rows)`."""

    def attention(self, qkv: Rows, layer: int) -> Rows:
        """Applies RoPE, stores keys and values, and attends to them as stored. It may overwrite `qkv`."""

    def select_outputs(self, rows: Rows) -> Rows:
        """Keeps the rows whose logits are wanted."""


Forward = Callable[[Operations[Matrix, Any]], Any]


class Executable(BlockStorage, Protocol):
    """A model together with its KV cache. Slots are numbered `block * BLOCK_SIZE + offset`."""

    def run(self, segments: Sequence[Segment]) -> torch.Tensor:
        """Returns float32 logits, one row for each output, valid until the next run."""

    def copy_slot(self, source: int, target: int) -> None: ...

    def read_slot(self, slot: int) -> torch.Tensor:
        """Returns bfloat16 `[layer, kv head, key or value, head_dim]`."""


class Backend(Protocol[Matrix]):
    @property
    def identity(self) -> str:
        """Everything about this back end that can change a bit of its results."""

    def matrix(self, weight: torch.Tensor) -> Matrix:
        """Takes `[outputs, inputs]`."""

    def gated_matrix(self, gate: torch.Tensor, up: torch.Tensor) -> Matrix: ...

    def compile(self, forward: Forward[Matrix], config: ModelConfig, blocks: int) -> Executable: ...

    def sample(self, logits: torch.Tensor, draws: Sequence[Draw]) -> list[Choice]: ...
