"""EAGLE-3. The row at position t joins a hidden state for t with token t + 1, and predicts token t + 2."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

from foredraft_engine.drafter_config import DrafterConfig, EagleConfig
from foredraft_engine.models.blocks import Mlp, Rows
from foredraft_engine.models.builder import Builder
from foredraft_engine.models.drafter import DraftAttention, Tables, read_norm

if TYPE_CHECKING:
    from foredraft_engine.models.blocks import Ops


class _Layer:
    def __init__(self, build: Builder, config: DrafterConfig, index: int) -> None:
        name = f"layers.{index}"
        self.norm = read_norm(build, f"{name}.input_layernorm")
        self.attention = DraftAttention(build, config, name, index, build.hidden * (1 if index else 2))
        mlp_norm = read_norm(build, f"{name}.post_attention_layernorm")
        self._mlp = Mlp(build, f"{name}.mlp", mlp_norm, config.intermediate_size)

    def __call__(self, ops: Ops, residual: Rows, rows: Rows) -> Rows:
        return self._mlp.add_to(ops, ops.add_linear(residual, self.attention(ops, rows), self.attention.out))


class Eagle3:
    """The first layer reads tokens beside hidden states. Any others are ordinary."""

    renames = {"midlayer.": "layers.0."}

    def __init__(self, build: Builder, config: DrafterConfig, method: EagleConfig, tables: Tables) -> None:
        self._method, self._tables, self._width = method, tables, build.hidden
        self._hidden_norm = read_norm(build, "layers.0.hidden_norm")
        self._layers = [_Layer(build, config, index) for index in range(len(config.attention))]
        self._final_norm = read_norm(build, "norm")

    def _reach_last_layer(self, ops: Ops) -> tuple[Rows, Rows]:
        """Returns the residual that enters it, and what its attention reads."""
        hidden = ops.hidden_states(self._width)
        normed = self._hidden_norm(ops, hidden)
        rows = ops.join_columns(self._layers[0].norm(ops, ops.embed(self._tables.embedding)), normed)
        hidden = normed if self._method.norm_before_residual else hidden
        for layer, following in itertools.pairwise(self._layers):
            hidden = layer(ops, hidden, rows)
            rows = following.norm(ops, hidden)
        return hidden, rows

    def store_context(self, ops: Ops) -> Rows:
        hidden, rows = self._reach_last_layer(ops)
        self._layers[-1].attention.store(ops, rows)
        return ops.select_outputs(hidden)

    def forward(self, ops: Ops) -> Rows:
        """Every row is an output."""
        hidden = self._layers[-1](ops, *self._reach_last_layer(ops))
        normed = self._final_norm(ops, hidden)
        ops.capture_layer(normed)
        if not self._method.norm_output:
            ops.capture_layer(hidden)
        return ops.logits(normed, self._tables.head)
