"""Qwen3.5's MTP head. Its row t joins the hidden state for t with token t + 1, and predicts token t + 2."""

from __future__ import annotations

from typing import TYPE_CHECKING

from foredraft_engine.models.blocks import Rows
from foredraft_engine.models.builder import Slice
from foredraft_engine.models.decoder import Decoder

if TYPE_CHECKING:
    from foredraft_engine.models.blocks import Ops


class Qwen35Mtp:
    """With the `renames`, the head loads as a `model` of the target's family that has one full layer."""

    renames = {"model.layers.": "target.layers.", "model.norm.": "target.norm.", "mtp.": "model."}

    def __init__(self, model: Decoder) -> None:
        self._model, build, layer = model, model.build, "model.layers.0"
        self._embedding_norm = model.norm("model.pre_fc_norm_embedding")
        self._hidden_norm = model.norm("model.pre_fc_norm_hidden")
        self._fc = build.matrix(Slice("model.fc", build.hidden, 2 * build.hidden))
        # Second copies, so that context rows do not pay for queries.
        (spec,), biased = build.attention_specs, model.options.flag("attention_bias")
        self._input_norm = model.norm(f"{layer}.input_layernorm")
        self._head_norms = model.head_norms(f"{layer}.self_attn", spec)
        width = spec.kv_heads * spec.head_dim
        self._kv = build.matrix(
            *(Slice(f"{layer}.self_attn.{part}_proj", width, build.hidden, bias=biased) for part in "kv")
        )

    def _join(self, ops: Ops) -> Rows:
        hidden = self._hidden_norm(ops, ops.hidden_states(self._model.build.hidden))
        embedded = self._embedding_norm(ops, self._model.embed(ops))
        return ops.linear(ops.join_columns(embedded, hidden), self._fc)

    def store_context(self, ops: Ops) -> Rows:
        hidden = self._join(ops)
        ops.store_kv(ops.linear(self._input_norm(ops, hidden), self._kv), 0, self._head_norms)
        return ops.select_outputs(hidden)

    def forward(self, ops: Ops) -> Rows:
        """Every row is an output."""
        model = self._model
        normed = model.final_norm(ops, model.layers[0](ops, self._join(ops), lambda rows: rows))
        ops.capture_layer(normed)
        return ops.logits(normed, model.head)
