"""Reads a checkpoint's config.json, and refuses what the engine does not implement. It needs no torch."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from foredraft.errors import SetupError
from foredraft_common.adapters import BaseShape
from foredraft_common.model_files import complete_config, multimodal_names, read_json
from foredraft_engine.cache_layout import CacheGroup, CacheLayout
from foredraft_engine.layer_specs import AttentionSpec, ExpertsSpec, RecurrentSpec
from foredraft_engine.models import FAMILIES
from foredraft_engine.models.builder import Builder, Slice
from foredraft_engine.models.decoder import Decoder
from foredraft_engine.options import Options
from foredraft_engine.shard import Shard
from foredraft_engine.tying import stores_own_head
from foredraft_engine.weight_scheme import SMALLEST_GROUP, WeightScheme, read_weight_scheme

_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
# What says nothing about the mathematics, and so stays out of the fingerprint.
_INCIDENTAL = (
    "transformers_version",
    "_name_or_path",
    "architectures",
    "auto_map",
    "dtype",
    "use_cache",
    "tie_word_embeddings",
)
_BFLOAT16_BYTES = 2
_SCALE_BYTES = 4
_FAMILY_OF_TYPE = {model_type: family for family in FAMILIES for model_type in family.architectures}
ARCHITECTURES = tuple(name for family in FAMILIES for name in family.architectures.values())


@dataclass(frozen=True)
class ModelConfig:
    """Of a multimodal model, this describes the text model.

    Attributes:
        values: The text model's options as transformers completes them, in JSON.
        attention: For each layer that has any. So are `recurrent` and `experts`.
    """

    model_type: str
    multimodal: bool
    values: str = field(compare=False, repr=False)
    vocab_size: int
    hidden_size: int
    layers: int
    norm_epsilon: float
    tied_embeddings: bool
    attention: tuple[AttentionSpec, ...]
    recurrent: tuple[RecurrentSpec, ...]
    experts: tuple[ExpertsSpec, ...]
    cache: CacheLayout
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
        model_type, given = _find_type(raw, source), Options(raw, source)
        family, multimodal = _FAMILY_OF_TYPE[model_type], f"{model_type}_text" in _FAMILY_OF_TYPE
        family.check(given.section("text_config") if multimodal else given)
        # transformers would fill these in from some published model, which only a text_config relies on.
        for option in (
            () if multimodal else _SIZES if "moe_intermediate_size" in raw else (*_SIZES, "intermediate_size")
        ):
            given.integer(option)
        values = {**raw, "model_type": model_type}
        values.pop("quantization_config", None)
        whole = Options(complete_config(values, source, folder), source)
        options = whole.section("text_config") if multimodal else whole
        tied = whole.flag("tie_word_embeddings") and not (folder and stores_own_head(folder))
        built = Builder(options, Shard(), tied=tied)
        family(built)
        specs = tuple(built.attention_specs)
        context = min(spec.rope.context_length for spec in specs)
        cache = CacheLayout.of(specs, keeps_all=all((spec.window or context) >= context for spec in specs))
        stacks = [*((table,) for table in built.tables), *built.matrices]
        stacks += [(part,) for mixture in built.mixtures for part in mixture.slices(Shard(), 0)]
        return ModelConfig(
            model_type=model_type,
            multimodal=multimodal,
            values=json.dumps(
                {k: v for k, v in options.values.items() if k not in _INCIDENTAL}, sort_keys=True, default=str
            ),
            vocab_size=options.integer("vocab_size"),
            hidden_size=built.hidden,
            layers=options.integer("num_hidden_layers"),
            norm_epsilon=built.epsilon,
            tied_embeddings=tied,
            attention=specs,
            recurrent=tuple(built.recurrent_specs),
            experts=tuple(mixture.spec for mixture in built.mixtures),
            cache=cache.with_state(built.recurrent_specs),
            quantisation=read_weight_scheme(
                given,
                [[part.module for part in stack] for stack in stacks],
                partial(_spellings, family, multimodal),
            ),
        )

    @property
    def family(self) -> type[Decoder]:
        return _FAMILY_OF_TYPE[self.model_type]

    @property
    def architecture(self) -> str:
        return self.family.architectures[self.model_type]

    @property
    def options(self) -> Options:
        return Options(json.loads(self.values), "config.json")

    @property
    def context_length(self) -> int:
        return min(spec.rope.context_length for spec in self.attention)

    @property
    def base_shape(self) -> BaseShape:
        """Of the whole model. It refuses a family that takes no adapters."""
        return BaseShape.of(self.options.values | {"model_type": self.model_type})

    @property
    def kv_bytes_per_token(self) -> int:
        return self.cache.token_bytes()

    def with_full_cache(self) -> Self:
        """For a drafter that reads hidden states, which are kept in the full group's blocks."""
        return (
            self if self.cache.full else replace(self, cache=CacheLayout.of(self.attention, keeps_all=True))
        )

    def with_int8_cache(self) -> Self:
        """Its blocks are smaller, so a recurrent state takes more of them."""
        return replace(self, cache=self.cache.with_state(self.recurrent, int8=True))

    def outline(self, shard: Shard) -> Builder:
        """Everything that one rank holds, without its weights."""
        built = Builder(self.options, shard, tied=self.tied_embeddings)
        self.family(built)
        return built

    def weight_count(self, ranks: int = 1) -> int:
        """Of the matrices that one rank holds."""
        built = self.outline(Shard(ranks - 1, ranks))
        dense = sum(
            rows * columns for rows, columns in (part.shape for part in (*_dense(built), *built.floats))
        )
        return dense + sum(
            3 * one.spec.count * one.spec.hidden * len(one.inner(built.shard)) for one in built.mixtures
        )

    def weight_bytes(self, ranks: int = 1, *, int8: bool = False, expert_cache: float | None = None) -> int:
        """Of the matrices that one rank holds. Unquantised ones are held in bfloat16, or in `int8`."""
        built = self.outline(Shard(ranks - 1, ranks))
        floats = sum(part.outputs * part.inputs * _BFLOAT16_BYTES for part in built.floats)
        # An expert cache may need room for two layers, whatever its share.
        share = 1 if expert_cache is None else min(1, max(expert_cache, 2 / (len(self.experts) or 1)))
        return self._bytes(_dense(built), int8) + floats + int(share * self.expert_bytes(ranks, int8=int8))

    def expert_bytes(self, ranks: int = 1, *, int8: bool = False) -> int:
        """The part of `weight_bytes` that an expert cache can do without."""
        built = self.outline(Shard(ranks - 1, ranks))
        return sum(one.spec.count * self._bytes(one.slices(built.shard, 0), int8) for one in built.mixtures)

    def _bytes(self, parts: Iterable[Slice], int8: bool) -> int:
        scheme, total = self.quantisation, 0
        for part in parts:
            outputs, inputs = part.shape
            if scheme and part.module not in scheme.floats:
                total += scheme.matrix_bytes(outputs, inputs)
            else:
                total += outputs * (inputs + _SCALE_BYTES if int8 else inputs * _BFLOAT16_BYTES)
        return total

    def check_ranks(self, size: int) -> None:
        if size == 1:
            return
        summed = _summed(self.outline(Shard()))
        heads = {(spec.heads, spec.kv_heads) for spec in self.attention}
        sizes = [
            one
            for one in range(1, min(part.inputs for part in summed) + 1)
            if all(count % one == 0 and (kv % one == 0 or one % kv == 0) for count, kv in heads)
            and all(spec.key_heads % one == 0 for spec in self.recurrent)
        ]
        if size not in sizes:
            raise SetupError(
                f"--tp {size} cannot shard this model's {max(heads)[0]} attention heads and "
                f"{max(heads)[1]} KV heads; the sizes that can are {', '.join(map(str, sizes))}"
            )
        if not self._keeps_groups(size):
            raise SetupError(
                f"--tp {size} cannot shard this model's quantised weights: it cuts their groups at inputs "
                f"that are no multiple of {SMALLEST_GROUP}; the sizes that can are "
                f"{', '.join(map(str, filter(self._keeps_groups, sizes)))}"
            )

    def _keeps_groups(self, size: int) -> bool:
        scheme, parts = self.quantisation, (_summed(self.outline(Shard(rank, size))) for rank in range(size))
        return scheme is None or all(
            part.module in scheme.floats or scheme.group_within(part.columns or range(part.inputs))
            for ours in parts
            for part in ours
        )

    def shard(self, rank: int = 0, size: int = 1) -> Shard:
        self.check_ranks(size)
        return Shard(rank, size)

    def narrowed(self, shard: Shard) -> Self:
        """What one rank's back end is given: its own heads and experts' width, and the whole vocabulary."""

        def narrow(group: CacheGroup | None) -> CacheGroup | None:
            return group and replace(group, kv_heads=len(shard.of(group.kv_heads)))

        built = self.outline(shard)
        return replace(
            self,
            attention=tuple(built.attention_specs),
            recurrent=tuple(built.recurrent_specs),
            experts=tuple(replace(one.spec, inner=len(one.inner(shard))) for one in built.mixtures),
            cache=replace(self.cache, full=narrow(self.cache.full), window=narrow(self.cache.window)),
        )


def _spellings(family: type[Decoder], multimodal: bool, module: str) -> list[str]:
    """What a checkpoint may call a module."""
    name = f"{module}."
    for stored, ours in family.renames.items():
        name = name.replace(ours, stored)
    name = name.removesuffix(".")
    return [name, *(multimodal_names(name) if multimodal else ())]


def _dense(built: Builder) -> list[Slice]:
    return [*built.tables, *(part for parts in built.matrices for part in parts)]


def _summed(built: Builder) -> list[Slice]:
    """The matrices that are sharded by their inputs."""
    experts = (one.slices(built.shard, 0)[-1] for one in built.mixtures)
    return [part for part in (*_dense(built), *experts) if part.columns]


def _find_type(raw: Mapping[str, Any], source: str) -> str:
    named = raw.get("architectures") or raw.get("model_type")
    name = named[0] if isinstance(named, list) else named
    for model_type, family in _FAMILY_OF_TYPE.items():
        if name in (family.architectures[model_type], model_type):
            # Where the two disagree, transformers goes by the type.
            return next((one for one in _FAMILY_OF_TYPE if one == raw.get("model_type")), model_type)
    raise SetupError(
        f"unsupported architecture {name} in {source}; supported: {', '.join(ARCHITECTURES)}",
        reason="UNSUPPORTED_ARCHITECTURE",
    )
