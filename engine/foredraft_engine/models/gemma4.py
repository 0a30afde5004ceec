"""Gemma 4: Gemma 3 with wider full layers, and optional shared KV, experts and per-layer embeddings."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from foredraft_engine.layer_specs import AttentionSpec, ExpertsSpec
from foredraft_engine.models.blocks import Attention, Norm, Rows, Select
from foredraft_engine.models.builder import Builder, Slice, StoredExperts
from foredraft_engine.models.decoder import FULL
from foredraft_engine.models.gemma3 import Gemma3
from foredraft_engine.options import Options
from foredraft_engine.rope import Rope

if TYPE_CHECKING:
    from foredraft_engine.models.blocks import Ops


class _PerLayerEmbeddings:
    """Every layer gets a narrow input of its own, from the token and from its ordinary embedding."""

    def __init__(self, model: Gemma4, width: int) -> None:
        build, names, self._width = model.build, [f"model.layers.{at}" for at in range(model.depth)], width
        hidden, tokens = build.hidden, model.options.integer("vocab_size")
        model.options.only("vocab_size_per_layer_input", tokens)
        self._table = build.table("model.embed_tokens_per_layer", tokens, model.depth * width)
        self._projection = build.matrix(
            Slice("model.per_layer_model_projection", model.depth * width, hidden)
        )
        # The larger epsilon stands for dividing the projection by the root of the hidden size.
        self._norm = Norm(
            model.gain("model.per_layer_projection_norm", width, 0.5**0.5), build.epsilon * hidden
        )
        self._gates = [build.matrix(Slice(f"{name}.per_layer_input_gate", width, hidden)) for name in names]
        self._outs = [build.matrix(Slice(f"{name}.per_layer_projection", hidden, width)) for name in names]
        self._out_norms = [model.norm(f"{name}.post_per_layer_input_norm") for name in names]

    def embed(self, ops: Ops, embedded: Rows) -> tuple[Rows, Rows]:
        return ops.scale(ops.embed(self._table), (self._width / 2) ** 0.5), ops.linear(
            embedded, self._projection
        )

    def add_to(self, ops: Ops, hidden: Rows, inputs: tuple[Rows, Rows], index: int, select: Select) -> Rows:
        own, projected = (
            select(ops.columns(one, index * self._width, (index + 1) * self._width)) for one in inputs
        )
        gated = ops.gate(
            ops.linear(hidden, self._gates[index]), ops.add(own, self._norm(ops, projected)), "gelu_tanh"
        )
        return ops.add(hidden, self._out_norms[index](ops, ops.linear(gated, self._outs[index])))


class Gemma4(Gemma3):
    architectures = {
        "gemma4_text": "Gemma4ForCausalLM",
        "gemma4": "Gemma4ForConditionalGeneration",
        "gemma4_unified_text": "Gemma4UnifiedForCausalLM",
        "gemma4_unified": "Gemma4UnifiedForConditionalGeneration",
    }
    only_values = {"hidden_activation": "gelu_pytorch_tanh"}
    gain_offset = 0.0

    def __init__(self, build: Builder) -> None:
        options = build.options
        options.only("use_bidirectional_attention", None, "vision")
        self._storing = options.integer("num_hidden_layers") - options.integer(
            "num_kv_shared_layers", least=0
        )
        super().__init__(build)
        self._scalars = [build.scalar(f"model.layers.{at}.layer_scalar") for at in range(self.depth)]
        width = options.integer("hidden_size_per_layer_input", 0, least=0)
        self._per_layer = _PerLayerEmbeddings(self, width) if width else None
        # Published checkpoints keep these for the layers that read another's KV.
        self.harmless_tensors += tuple(
            f"model.layers.{at}.self_attn.[kv]_*" for at in range(self._storing, self.depth)
        )

    def forward(self, ops: Ops, captured: Container[int] = ()) -> Rows:
        embedded, per_layer = self.embed(ops), self._per_layer
        inputs = per_layer and per_layer.embed(ops, embedded)

        def layer(index: int, ops: Ops, hidden: Rows, select: Select) -> Rows:
            hidden = self.layers[index](ops, hidden, select)
            if per_layer and inputs:
                hidden = per_layer.add_to(ops, hidden, inputs, index, select)
            return ops.scale(hidden, self._scalars[index])

        return self.run_layers(ops, embedded, [partial(layer, at) for at in range(self.depth)], captured)

    def attention(self, name: str, index: int, norm: Norm) -> Attention:
        build, kind, biased = self.build, self.layer_type(index), self.options.flag("attention_bias")
        read_rope = partial(Rope.read, layer_type=kind)
        spec = self.attention_spec(
            self.layer_window(index), 1, options=self._own_options(index), read_rope=read_rope
        )
        query, key, value = self.gain(f"{name}.q_norm", spec.head_dim), None, None
        if index < self._storing:
            key, value = self.gain(f"{name}.k_norm", spec.head_dim), build.vector(None, spec.head_dim)
        else:
            spec = self.share_kv(spec, kind)
        values = "k_proj" if kind == FULL and self.options.flag("attention_k_eq_v") else "v_proj"
        return Attention(
            *(build, name, norm, spec),
            projections=("q_proj", "k_proj", values),
            qkv_bias=biased,
            output_bias=biased,
            head_norms=build.head_norms(query, key, build.epsilon, value),
        )

    def share_kv(self, spec: AttentionSpec, kind: str) -> AttentionSpec:
        """For a layer of this type that stores no keys."""
        storing = [at for at in range(self._storing) if self.layer_type(at) == kind]
        if not storing:
            self.options.refuse(f"num_kv_shared_layers leaves no {kind} layer with keys of its own")
        return replace(spec, kv_layer=storing[-1])

    def _own_options(self, index: int) -> Options:
        by_layer = {int(at): own for at, own in self.options.section("per_layer_config").values.items()}
        own, first = (
            by_layer.get(at, {})
            for at in (index, self.options.values["layer_types"].index(self.layer_type(index)))
        )
        if own != first or own.keys() - {"head_dim", "num_key_value_heads"}:
            self.options.refuse(
                "per_layer_config may only set head_dim and num_key_value_heads, alike for each layer type"
            )
        return Options(self.options.values | own, self.options.source)

    def inner_width(self, index: int) -> int:
        return super().inner_width(index) * (
            1 + (index >= self._storing and self.options.flag("use_double_wide_mlp"))
        )

    def feed_forward(self, name: str, index: int, norm: Norm) -> Callable[[Ops, Rows], Rows]:
        build, dense = self.build, super().feed_forward(name, index, norm)
        if not self.options.flag("enable_moe_block"):
            return dense
        count, top_k, inner = map(
            self.options.integer, ("num_experts", "top_k_experts", "moe_intermediate_size")
        )
        mixture = self.mixture(
            f"{name}.router.proj",
            self.norm(f"{name}.pre_feedforward_layernorm_2"),
            StoredExperts(f"{name}.experts", ExpertsSpec(count, top_k, build.hidden, inner, "gelu_tanh")),
            router_norm=Norm(
                build.vector(f"{name}.router.scale", build.hidden, times=build.hidden**-0.5), build.epsilon
            ),
            scales=build.vector(f"{name}.router.per_expert_scale", count),
        )
        dense_norm, mixed_norm = (self.norm(f"{name}.post_feedforward_layernorm_{at}") for at in (1, 2))
        return lambda ops, hidden: ops.add(
            dense_norm(ops, dense(ops, hidden)), mixed_norm(ops, ops.sum_ranks(mixture(ops, hidden)))
        )
