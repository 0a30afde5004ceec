"""What the families that draft from a target's hidden states have in common."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from foredraft_engine.drafter_config import DrafterConfig
from foredraft_engine.models.blocks import Attention, Norm, Rows
from foredraft_engine.models.builder import Builder, Slice

if TYPE_CHECKING:
    from foredraft_engine.models.blocks import Ops


@dataclass(frozen=True)
class Tables:
    """A back end's matrices. They may be the target's, and the head may have only some tokens."""

    embedding: Any
    head: Any


class DraftFamily(Protocol):
    """Two passes over one KV cache."""

    def store_context(self, ops: Ops) -> Rows:
        """Stores keys and values for rows of a target's hidden state and the next token. It has no output."""

    def forward(self, ops: Ops) -> Rows:
        """Returns logits. Of the outputs, it captures the head's input first, and last its own product.

        That is the hidden state that a row passes to its children, or what DFlash2's selector reads.
        """


def unchanged(ops: Ops, rows: Rows) -> Rows:
    return rows


def read_norm(build: Builder, module: str, times: float = 1) -> Norm:
    return Norm(build.vector(f"{module}.weight", build.hidden, times=times), build.epsilon)


class DraftAttention(Attention):
    """It takes rows that are normalised already, and can store their keys and values alone."""

    def __init__(self, build: Builder, config: DrafterConfig, layer: str, index: int, inputs: int) -> None:
        spec, name, bias, norms = config.attention[index], f"{layer}.self_attn", config.attention_bias, None
        if config.head_norms:
            query, key = (build.vector(f"{name}.{part}_norm.weight", spec.head_dim) for part in "qk")
            norms = build.head_norms(query, key, build.epsilon)
        super().__init__(
            build, name, unchanged, spec, qkv_bias=bias, output_bias=bias, head_norms=norms, inputs=inputs
        )
        # A second copy, so that context rows do not pay for queries.
        width = spec.kv_heads * spec.head_dim
        self._kv = build.matrix(*(Slice(f"{name}.{part}_proj", width, inputs, bias=bias) for part in "kv"))

    def store(self, ops: Ops, rows: Rows) -> None:
        ops.store_kv(ops.linear(rows, self._kv), self._layer, self._head_norms)
