"""What families have in common: a table of tokens, layers over a residual stream, and a head."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from foredraft.errors import SetupError
from foredraft_engine.layer_specs import MAX_HEAD_DIM, AttentionSpec
from foredraft_engine.models.blocks import Layer, Mixture, Norm, Rows
from foredraft_engine.models.builder import Builder, StoredExperts
from foredraft_engine.options import Options
from foredraft_engine.rope import ROPE_TYPES, Rope, check_rope_form
from foredraft_engine.weight_scheme import EMBEDDING, HEAD

if TYPE_CHECKING:
    from foredraft_engine.models.blocks import Ops

FULL, SLIDING = "full_attention", "sliding_attention"


class Decoder:
    """One shard of a model. A family names its types and builds its layers, and overrides what else differs.

    Attributes:
        architectures: By `model_type`.
        only_values: Options that would change the mathematics, with the one value that is implemented.
        renames: Patterns in the names of stored tensors, each with what the family calls it.
        harmless_tensors: Patterns for tensors that a checkpoint may hold, and nothing reads.
        gain_offset: What is added to a norm's stored gains.
        stream_scale: The model's residual stream is this multiple of the one that is computed.
    """

    architectures: ClassVar[Mapping[str, str]]
    only_values: ClassVar[Mapping[str, Any]] = {
        "hidden_act": "silu",
        "mlp_bias": False,
        "rope_interleaved": False,
        "is_causal": True,
        "dual_chunk_attention_config": None,
        "per_layer_config": None,
    }
    renames: ClassVar[Mapping[str, str]] = {}
    # Older releases of transformers saved RoPE's tables, which follow from the config.
    harmless_tensors: tuple[str, ...] = ("*.rotary_emb.inv_freq", "*.rotary_emb.???_cached")
    gain_offset = 0.0
    embedding_scale = stream_scale = logit_scale = 1.0
    logit_cap: float | None = None

    @classmethod
    def check(cls, given: Options) -> None:
        """Takes the file's own values, because transformers' errors would not say what is implemented."""
        for option, value in cls.only_values.items():
            given.only(option, value)
        cls.check_rope(given)

    @classmethod
    def check_rope(cls, given: Options) -> None:
        check_rope_form(given, ROPE_TYPES)

    def __init__(self, build: Builder) -> None:
        self.build, self.options = build, build.options
        self.depth, vocab_size = self.options.integer("num_hidden_layers"), self.options.integer("vocab_size")
        self._mixtures: list[Mixture] = []
        self.embedding, self.head = self.build_tables(vocab_size)
        self.layers = [self.build_layer(f"model.layers.{index}", index) for index in range(self.depth)]
        self.final_norm = self.norm("model.norm", times=self.logit_scale)
        if build.caches_experts:
            for mixture, following in itertools.pairwise(self._mixtures):
                mixture.following = following

    def build_tables(self, vocab_size: int) -> tuple[Any, Any]:
        """Returns the embedding and the head."""
        build = self.build
        embedding = build.table(EMBEDDING, vocab_size, build.hidden)
        return embedding, embedding if build.tied else build.table(HEAD, vocab_size, build.hidden)

    def build_layer(self, name: str, index: int) -> Layer:
        raise NotImplementedError

    def forward(self, ops: Ops, captured: Container[int] = ()) -> Rows:
        """Returns the logits. `captured` are `HiddenStateSpec.layers`."""
        return self.run_layers(ops, self.embed(ops), self.layers, captured)

    def embed(self, ops: Ops) -> Rows:
        return scaled(ops, ops.embed(self.embedding), self.embedding_scale / self.stream_scale)

    def run_layers(self, ops: Ops, hidden: Rows, layers: Sequence[Layer], captured: Container[int]) -> Rows:
        keeps_rows = self.depth in captured or self.depth + 1 in captured
        for index, layer in enumerate(layers):
            if index in captured:
                ops.capture_layer(scaled(ops, hidden, self.stream_scale))
            selects = index + 1 == self.depth and not keeps_rows
            hidden = layer(ops, hidden, ops.select_outputs if selects else lambda rows: rows)
        if self.depth in captured:
            ops.capture_layer(scaled(ops, hidden, self.stream_scale))
        if self.depth + 1 in captured:
            ops.capture_layer(self.final_norm(ops, hidden))
        if keeps_rows:
            hidden = ops.select_outputs(hidden)
        return ops.logits(self.final_norm(ops, hidden), self.head, self.logit_cap)

    def gain(self, module: str, width: int, times: float = 1) -> Any:
        return self.build.vector(f"{module}.weight", width, plus=self.gain_offset, times=times)

    def norm(self, module: str, times: float = 1) -> Norm:
        """Over the width of the stream."""
        return Norm(self.gain(module, self.build.hidden, times), self.build.epsilon / self.stream_scale**2)

    def head_norms(self, name: str, spec: AttentionSpec) -> Any:
        query, key = (self.gain(f"{name}.{part}_norm", spec.head_dim) for part in "qk")
        return self.build.head_norms(query, key, self.build.epsilon)

    def mixture(self, router: str, norm: Norm, stored: StoredExperts, **options: Any) -> Mixture:
        if stored.spec.top_k > stored.spec.count:
            self.options.refuse(f"a token takes {stored.spec.top_k} of only {stored.spec.count} experts")
        self._mixtures.append(Mixture(self.build, router, norm, stored, **options))
        return self._mixtures[-1]

    def attention_spec(
        self,
        window: int | None = None,
        scale: float | None = None,
        *,
        options: Options | None = None,
        read_rope: Callable[[Options, int], Rope] = Rope.read,
    ) -> AttentionSpec:
        """`options` are the layer's own, if it has any."""
        options = options or self.options
        heads, kv_heads = options.integer("num_attention_heads"), options.integer("num_key_value_heads")
        head_dim = options.integer("head_dim", self.build.hidden // heads)
        if heads % kv_heads:
            raise SetupError(f"num_key_value_heads in {options.source} must divide num_attention_heads")
        if head_dim % 2 or head_dim > MAX_HEAD_DIM:
            raise SetupError(f"head_dim in {options.source} must be even and at most {MAX_HEAD_DIM}")
        return AttentionSpec(
            heads, kv_heads, head_dim, read_rope(options, head_dim), scale or head_dim**-0.5, window
        )

    def layer_type(self, index: int, kinds: tuple[str, str] = (FULL, SLIDING)) -> str:
        types = self.options.values.get("layer_types")
        if not isinstance(types, list) or len(types) != self.depth or types[index] not in kinds:
            self.options.refuse(
                f"layer_types must name {' or '.join(kinds)} for each of the {self.depth} layers"
            )
        return str(types[index])

    def layer_window(self, index: int) -> int | None:
        if self.layer_type(index) == FULL:
            return None
        if "sliding_window" not in self.options.values:
            self.options.refuse(
                f"layer_types names {SLIDING} without use_sliding_window and a sliding_window"
            )
        return self.options.integer("sliding_window")

    def common_window(self) -> int | None:
        """For a family whose layers all have the same window, or none."""
        self.options.only("layer_types", None)
        return self.options.integer("sliding_window") if "sliding_window" in self.options.values else None


def scaled(ops: Ops, rows: Rows, factor: float) -> Rows:
    return rows if factor == 1 else ops.scale(rows, factor)
