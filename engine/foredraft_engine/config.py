"""Reads a checkpoint's config.json, and refuses what the engine does not implement. It needs no torch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from foredraft.errors import SetupError
from foredraft_common.adapters import BaseShape
from foredraft_common.model_files import complete_config, read_json
from foredraft_engine.models import FAMILIES
from foredraft_engine.models.family import Attention, Family
from foredraft_engine.options import Options
from foredraft_engine.rope import Rope, check_rope_form
from foredraft_engine.tying import stores_own_head
from foredraft_engine.weight_scheme import (
    ATTENTION_OUT,
    DOWN,
    EMBEDDING,
    GATE_UP,
    HEAD,
    QKV,
    SMALLEST_GROUP,
    WeightScheme,
    read_weight_scheme,
)

# Options that would change the mathematics of any family, with the one value that is implemented.
_ONLY_VALUES: dict[str, Any] = {
    "hidden_act": "silu",
    "mlp_bias": False,
    "rope_interleaved": False,
    "is_causal": True,
    "dual_chunk_attention_config": None,
    "per_layer_config": None,
}
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_MAX_HEAD_DIM = 256
_BFLOAT16_BYTES = 2
_SCALE_BYTES = 4
ARCHITECTURES = tuple(FAMILIES)


@dataclass(frozen=True)
class Shard:
    """Which part of a model one of `size` tensor-parallel ranks holds.

    Attributes:
        kv_heads: Several ranks hold the same one if there are fewer than ranks.
        inner: Its part of the MLP's width.
        tokens: Its rows of the embedding and the head. Every rank has as many, so the last ones may lie
            beyond the vocabulary. Those are zero.
    """

    rank: int
    size: int
    heads: range
    kv_heads: range
    inner: range
    tokens: range


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_epsilon: float
    tied_embeddings: bool
    rope: Rope
    attention: Attention
    quantisation: WeightScheme | None = None

    @classmethod
    def read(cls, folder: Path) -> "ModelConfig":
        path = folder / "config.json"
        return cls.parse(read_json(path), str(path), folder)

    @classmethod
    def parse(
        cls, raw: Mapping[str, Any], source: str = "config.json", folder: Path | None = None
    ) -> "ModelConfig":
        """With a `folder`, its weights decide whether the head is tied to the embedding."""
        family, given = _find_family(raw, source), Options(raw, source)
        for option, value in _ONLY_VALUES.items():
            given.only(option, value)
        # transformers would fill these in with the sizes of some published model.
        for option in _SIZES:
            given.integer(option)
        check_rope_form(given)
        values = {**raw, "model_type": family.model_type}
        values.pop("quantization_config", None)
        options = Options(complete_config(values, source, folder), source)
        tied = options.flag("tie_word_embeddings") and not (folder and stores_own_head(folder))
        hidden_size, heads = options.integer("hidden_size"), options.integer("num_attention_heads")
        kv_heads = options.integer("num_key_value_heads")
        head_dim = options.integer("head_dim", hidden_size // heads)
        if heads % kv_heads:
            raise SetupError(f"num_key_value_heads in {source} must divide num_attention_heads")
        if head_dim % 2 or head_dim > _MAX_HEAD_DIM:
            raise SetupError(f"head_dim in {source} must be even and at most {_MAX_HEAD_DIM}")
        return ModelConfig(
            architecture=family.architecture,
            vocab_size=options.integer("vocab_size"),
            hidden_size=hidden_size,
            intermediate_size=options.integer("intermediate_size"),
            layers=options.integer("num_hidden_layers"),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            norm_epsilon=options.number("rms_norm_eps"),
            tied_embeddings=tied,
            rope=Rope.read(options, head_dim),
            attention=family.read_attention(options),
            quantisation=read_weight_scheme(given, tied=tied),
        )

    @property
    def context_length(self) -> int:
        return self.rope.context_length

    @property
    def base_shape(self) -> BaseShape:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return BaseShape(self.layers, self.hidden_size, self.intermediate_size, queries, keys)

    @property
    def kv_bytes_per_token(self) -> int:
        return self.layers * self.kv_heads * self.head_dim * 2 * _BFLOAT16_BYTES

    @property
    def int8_kv_bytes_per_token(self) -> int:
        """Each head's key and value has its own scale."""
        return self.layers * self.kv_heads * (self.head_dim + _SCALE_BYTES) * 2

    def _matrices(self, ranks: int) -> Iterator[tuple[str, int, int]]:
        """For each matrix of the last rank: a module in it, its outputs and its inputs."""
        shard, hidden = self.shard(ranks - 1, ranks), self.hidden_size
        queries, keys = len(shard.heads) * self.head_dim, len(shard.kv_heads) * self.head_dim
        for table in (EMBEDDING,) if self.tied_embeddings else (EMBEDDING, HEAD):
            yield table, len(shard.tokens), hidden
        for layer in range(self.layers):
            yield f"model.layers.{layer}.{QKV[0]}", queries + 2 * keys, hidden
            yield f"model.layers.{layer}.{ATTENTION_OUT[0]}", hidden, queries
            yield f"model.layers.{layer}.{GATE_UP[0]}", 2 * len(shard.inner), hidden
            yield f"model.layers.{layer}.{DOWN[0]}", hidden, len(shard.inner)

    def weight_count(self, ranks: int = 1) -> int:
        """Of the matrices that one rank holds. Call it on the whole model's config."""
        return sum(outputs * inputs for _, outputs, inputs in self._matrices(ranks))

    def weight_bytes(self, ranks: int = 1, *, int8: bool = False) -> int:
        """Of the matrices that one rank holds. Unquantised ones are held in bfloat16, or in `int8`."""
        scheme, total = self.quantisation, 0
        for module, outputs, inputs in self._matrices(ranks):
            if scheme and module not in scheme.floats:
                total += scheme.matrix_bytes(outputs, inputs)
            else:
                total += outputs * (inputs + _SCALE_BYTES if int8 else inputs * _BFLOAT16_BYTES)
        return total

    def window(self, layer: int) -> int | None:
        """How many keys a row sees at most in this layer, its own included."""
        return self.attention.windows[layer] if self.attention.windows else None

    def check_ranks(self, size: int) -> None:
        sizes = [
            one
            for one in range(1, min(self.heads, self.intermediate_size) + 1)
            if self.heads % one == 0 and (self.kv_heads % one == 0 or one % self.kv_heads == 0)
        ]
        if size not in sizes:
            raise SetupError(
                f"--tp {size} cannot shard this model's {self.heads} attention heads and {self.kv_heads} KV "
                f"heads; the sizes that can are {', '.join(map(str, sizes))}"
            )
        if not self._keeps_groups(size):
            raise SetupError(
                f"--tp {size} cannot shard this model's quantised weights: it cuts their groups at inputs "
                f"that are no multiple of {SMALLEST_GROUP}; the sizes that can are "
                f"{', '.join(map(str, filter(self._keeps_groups, sizes)))}"
            )

    def _keeps_groups(self, size: int) -> bool:
        """The row-parallel matrices, o_proj and down_proj, are sharded by their inputs."""
        widths = (self.heads * self.head_dim, self.intermediate_size)
        scheme, shares = (
            self.quantisation,
            (_share(width, rank, size) for width in widths for rank in range(size)),
        )
        return scheme is None or all(map(scheme.group_within, shares))

    def shard(self, rank: int = 0, size: int = 1) -> Shard:
        self.check_ranks(size)
        heads, kv_heads, inner = (
            _share(total, rank, size) for total in (self.heads, self.kv_heads, self.intermediate_size)
        )
        rows = -(-self.vocab_size // size)
        return Shard(rank, size, heads, kv_heads, inner, range(rank * rows, (rank + 1) * rows))

    def narrowed(self, shard: Shard) -> Self:
        """What one rank's back end is given: its own heads and MLP width, and the whole vocabulary."""
        return replace(
            self, heads=len(shard.heads), kv_heads=len(shard.kv_heads), intermediate_size=len(shard.inner)
        )


def _share(total: int, rank: int, size: int) -> range:
    first = total * rank // size
    return range(first, max(first + 1, total * (rank + 1) // size))


def _find_family(raw: Mapping[str, Any], source: str) -> Family:
    named = raw.get("architectures") or raw.get("model_type")
    name = named[0] if isinstance(named, list) else named
    for family in FAMILIES.values():
        if name in (family.architecture, family.model_type):
            # Where the two disagree, transformers goes by the type.
            return next((one for one in FAMILIES.values() if one.model_type == raw.get("model_type")), family)
    raise SetupError(
        f"unsupported architecture {name} in {source}; supported: {', '.join(ARCHITECTURES)}",
        reason="UNSUPPORTED_ARCHITECTURE",
    )
