"""Gemma 4's assistant: a small Gemma 4 whose layers have only queries, for the target's keys and values."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from foredraft_engine.layer_specs import AttentionSpec
from foredraft_engine.models.blocks import Rows
from foredraft_engine.models.builder import Builder, Slice
from foredraft_engine.models.decoder import scaled
from foredraft_engine.models.gemma4 import Gemma4
from foredraft_engine.weight_scheme import EMBEDDING, HEAD

if TYPE_CHECKING:
    from foredraft_engine.models.blocks import Ops


class Gemma4Assistant(Gemma4):
    """`shared` has the target's layer that each type of layer reads, with its spec.

    With `centroids`, its logits are those of so many clusters of tokens, and it loads no head.
    """

    def __init__(
        self,
        build: Builder,
        shared: Mapping[str, tuple[int, AttentionSpec]],
        backbone_width: int,
        centroids: int,
        target_embedding: Any = None,
    ) -> None:
        self._shared, self._backbone_width, self._centroids = shared, backbone_width, centroids
        self._target_embedding = target_embedding
        super().__init__(build)
        self._pre_projection = build.matrix(Slice("pre_projection", build.hidden, 2 * backbone_width))
        self._post_projection = build.matrix(Slice("post_projection", backbone_width, build.hidden))

    def build_tables(self, vocab_size: int) -> tuple[Any, Any]:
        build = self.build
        if self._centroids:
            head = build.float_matrix(Slice("masked_embedding.centroids", self._centroids, build.hidden))
        else:
            head = build.table(EMBEDDING if build.tied else HEAD, vocab_size, build.hidden)
        return self._target_embedding, head

    def share_kv(self, spec: AttentionSpec, kind: str) -> AttentionSpec:
        layer, stored = self._shared[kind]
        window = spec.window and min(spec.window, stored.window or spec.window)
        return replace(spec, kv_layer=layer, kv_heads=stored.kv_heads, window=window)

    def forward(self, ops: Ops, captured: Container[int] = ()) -> Rows:
        """Every row is an output. It captures what a `DraftFamily` does."""
        given = ops.hidden_states(self._backbone_width)
        embedded = scaled(ops, ops.embed(self.embedding), self._backbone_width**0.5)
        hidden = ops.linear(ops.join_columns(embedded, given), self._pre_projection)
        for layer, scalar in zip(self.layers, self._scalars, strict=True):
            hidden = ops.scale(layer(ops, hidden, lambda rows: rows), scalar)
        normed = self.final_norm(ops, hidden)
        ops.capture_layer(normed)
        ops.capture_layer(ops.linear(normed, self._post_projection))
        return ops.logits(normed, self.head)
