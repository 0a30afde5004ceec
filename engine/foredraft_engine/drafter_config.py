"""Reads the config.json of a DFlash or EAGLE-3 drafter, in any of their formats. It needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NoReturn

from foredraft.errors import SetupError
from foredraft_common.model_files import complete_config, read_json
from foredraft_engine.config import ModelConfig
from foredraft_engine.layer_specs import MAX_HEAD_DIM, AttentionSpec
from foredraft_engine.options import Options
from foredraft_engine.rope import ROPE_OPTIONS, Rope, check_rope_form

Kind = Literal["dflash", "eagle3"]
CaptureNorm = Literal["none", "joint", "each"]

# Of the `foredraft` object, which the drafters that we train carry.
RECORD_VERSION = 1

_SPECULATORS: dict[str, Kind] = {"dflash": "dflash", "dflash2": "dflash", "eagle3": "eagle3"}
_SECTIONS: dict[Kind, str] = {"dflash": "dflash_config", "eagle3": "eagle_config"}
_EAGLE_CAPTURED_LAYERS = "eagle_aux_hidden_state_layer_ids"
_EAGLE_NAMES = ("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM", "Eagle3Speculator", "Eagle3DraftModel")
_DFLASH_NAMES = ("DFlashDraftModel", "DFlash2DraftModel", "DFlashSpeculator", "DFlash2Speculator")
# Options that would change the mathematics, with the one value that is implemented.
_ONLY_VALUES: dict[str, Any] = {
    "hidden_act": "silu",
    "mlp_bias": False,
    "quantization_config": None,
    "rope_interleaved": False,
    "is_neox_style": True,
    "use_aux_hidden_state": True,
    "parallel_drafting": False,
    "use_swa": False,
    "swa_window_size": None,
    "attention_sink_bias": False,
    "attention_value_scale": 1,
    "projector_type": None,
    "draft_ffn_type": "dense",
}
_DFLASH2_OPTIONS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
_DFLASH_OPTIONS = {
    *_ONLY_VALUES,
    *_DFLASH2_OPTIONS,
    *("block_size", "mask_token_id", "target_layer_ids", "num_target_layers", "causal", "sample_from_anchor"),
    *("input_embedding_scale", "output_multiplier", "final_logit_softcapping"),
}
_LARGEST_BLOCK = 256


@dataclass(frozen=True)
class DFlash2Config:
    kernel_size: int
    group_size: int
    selector_rank: int
    selector_top_k: int


@dataclass(frozen=True)
class DFlashConfig:
    """With `from_anchor`, a row predicts the next position, and otherwise its own."""

    block_size: int
    mask_token: int
    from_anchor: bool
    embedding_scale: float
    logit_scale: float
    logit_cap: float | None
    dflash2: DFlash2Config | None

    @property
    def reach(self) -> int:
        """How many tokens a block predicts. Its last rows do."""
        return self.block_size - (not self.from_anchor)


@dataclass(frozen=True)
class EagleConfig:
    norm_before_residual: bool
    norm_output: bool


@dataclass(frozen=True)
class TrainingRecord:
    target: str
    embedding_sha256: str
    shortlist: tuple[int, ...]


@dataclass(frozen=True)
class DrafterConfig:
    """`captured_layers` and `capture_norm` are a `HiddenStateSpec`'s `layers` and `norm`.

    `attention` has one entry for each layer.
    """

    method: DFlashConfig | EagleConfig
    captured_layers: tuple[int, ...]
    capture_norm: CaptureNorm
    vocab_size: int
    draft_vocab_size: int
    hidden_size: int
    intermediate_size: int
    head_norms: bool
    attention_bias: bool
    norm_epsilon: float
    attention: tuple[AttentionSpec, ...]
    record: TrainingRecord | None


def recognise(raw: Mapping[str, Any], source: str) -> Kind | None:
    """None stands for an ordinary model."""
    if speculator := raw.get("speculators_model_type"):
        if str(speculator) not in _SPECULATORS:
            _unsupported(f"speculators_model_type {speculator!r} in {source}", ", ".join(_SPECULATORS))
        return _SPECULATORS[speculator]
    names = raw.get("architectures") or []
    name = str(names[0] if names and isinstance(names, list) else names or "")
    if "DFlash" in name or "dflash_config" in raw:
        if name and name not in _DFLASH_NAMES:
            _unsupported(f"architecture {name} in {source}", ", ".join(_DFLASH_NAMES[:2]))
        return "dflash"
    if name in _EAGLE_NAMES or raw.keys() & {"draft_vocab_size", "eagle_config", "target_hidden_size"}:
        # Related methods share those keys, and may have all of EAGLE-3's tensors.
        if name and "Eagle3" not in name and not name.endswith("ForCausalLM"):
            _unsupported(f"architecture {name} in {source}", ", ".join(_EAGLE_NAMES))
        return "eagle3"
    return None


def read_drafter_config(folder: Path, target: ModelConfig) -> DrafterConfig | None:
    """Refuses a drafter that cannot serve `target`. An ordinary model gives None."""
    source = str(folder / "config.json")
    raw = read_json(folder / "config.json")
    kind = recognise(raw, source)
    if kind is None:
        return None
    top = Options(raw, source)
    # Those ids mean other layers at the top level, so they stay in their section.
    own = {
        name: one
        for name, one in top.section(_SECTIONS[kind]).values.items()
        if name != _EAGLE_CAPTURED_LAYERS
    }
    options = Options(top.values | top.section("transformer_layer_config").values | own, source)
    for option, value in _ONLY_VALUES.items():
        options.only(option, value)
    _check_target(options, target)
    hidden_size, heads = options.integer("hidden_size"), options.integer("num_attention_heads")
    kv_heads = options.integer("num_key_value_heads", heads)
    head_dim = options.integer("head_dim", hidden_size // heads)
    if heads % kv_heads or head_dim % 2 or head_dim > MAX_HEAD_DIM:
        raise SetupError(
            f"in {source}, num_key_value_heads must divide num_attention_heads, and head_dim must be even "
            f"and at most {MAX_HEAD_DIM}"
        )
    draft_vocab_size = options.integer("draft_vocab_size", target.vocab_size)
    if draft_vocab_size > target.vocab_size:
        _mismatch(options, f"draft_vocab_size is {draft_vocab_size}, of {target.vocab_size} tokens")
    is_dflash = kind == "dflash"
    spec = AttentionSpec(heads, kv_heads, head_dim, _rope(options, target, head_dim), head_dim**-0.5)
    return DrafterConfig(
        method=_dflash(options, target, draft_vocab_size) if is_dflash else _eagle(options),
        captured_layers=_dflash_captured_layers(options, target)
        if is_dflash
        else _eagle_captured_layers(options, target),
        capture_norm=_capture_norm(options),
        vocab_size=target.vocab_size,
        draft_vocab_size=draft_vocab_size,
        hidden_size=hidden_size,
        intermediate_size=options.integer("intermediate_size"),
        head_norms=is_dflash or options.only("model_type", "llama", "qwen3") == "qwen3",
        attention_bias=options.flag("attention_bias"),
        norm_epsilon=options.number("rms_norm_eps", 1e-6),
        attention=_attention(options, spec, always_causal=not is_dflash),
        record=_record(top.section("foredraft"), target) if "foredraft" in top.values else None,
    )


def _rope(options: Options, target: ModelConfig, head_dim: int) -> Rope:
    """transformers does not know these drafters, but they spell RoPE as Llama does."""
    check_rope_form(options)
    given = {name: options.values[name] for name in ROPE_OPTIONS if name in options.values}
    values = {"model_type": "llama", "max_position_embeddings": target.context_length} | given
    return Rope.read(Options(complete_config(values, options.source), options.source), head_dim)


def _unsupported(what: str, supported: str) -> NoReturn:
    raise SetupError(f"unsupported {what}; supported: {supported}", reason="UNSUPPORTED_ARCHITECTURE")


def _mismatch(options: Options, what: str) -> NoReturn:
    raise SetupError(
        f"the drafter in {options.source} was made for another target: {what}", reason="DRAFTER_MISMATCH"
    )


def _check_target(options: Options, target: ModelConfig) -> None:
    width = "target_hidden_size" if "target_hidden_size" in options.values else "hidden_size"
    needed = {width: target.hidden_size, "vocab_size": target.vocab_size, "num_target_layers": target.layers}
    for name, value in needed.items():
        if (given := options.integer(name, value)) != value:
            _mismatch(options, f"{name} is {given}, and this target needs {value}")


def _dflash(options: Options, target: ModelConfig, draft_vocab_size: int) -> DFlashConfig:
    if unknown := options.section("dflash_config").values.keys() - _DFLASH_OPTIONS:
        options.refuse(f"dflash_config.{min(unknown)} is not implemented")
    mask_token = options.integer("mask_token_id", least=0)
    if mask_token >= target.vocab_size:
        _mismatch(options, f"mask_token_id is {mask_token}, and this target has {target.vocab_size} tokens")
    block_size = options.integer("block_size", 16, least=2)
    if block_size > _LARGEST_BLOCK:
        options.refuse(f"block_size is {block_size}, and at most {_LARGEST_BLOCK} is implemented")
    dflash2 = None
    if options.values.keys() & _DFLASH2_OPTIONS or "DFlash2" in str(options.values.get("architectures")):
        dflash2 = DFlash2Config(*map(options.integer, _DFLASH2_OPTIONS))
        if options.integer("hidden_size") % dflash2.group_size:
            raise SetupError(f"conv_group_size in {options.source} must divide hidden_size")
        if dflash2.selector_top_k > draft_vocab_size:
            raise SetupError(f"selector_top_k in {options.source} must be at most {draft_vocab_size}")
    cap = "final_logit_softcapping"
    return DFlashConfig(
        block_size,
        mask_token,
        options.flag("sample_from_anchor"),
        options.number("input_embedding_scale", 1.0),
        options.number("output_multiplier", 1.0),
        options.number(cap) if options.values.get(cap) else None,
        dflash2,
    )


def _eagle(options: Options) -> EagleConfig:
    return EagleConfig(options.flag("norm_before_residual"), options.flag("norm_output"))


def _capture_norm(options: Options) -> CaptureNorm:
    joint, each = options.flag("norm_before_fc"), options.flag("fc_norm")
    if joint and each:
        options.refuse("norm_before_fc and fc_norm exclude each other")
    return "joint" if joint else "each" if each else "none"


def _captured_layers(
    options: Options, name: str, ids: list[int], shift: int, target: ModelConfig
) -> tuple[int, ...]:
    """`shift` is 1 where an id names a layer's output, and 0 where it names its input."""
    if not all(0 <= one <= target.layers - shift for one in ids):
        _mismatch(options, f"{name} is {ids}, and this target has {target.layers} layers")
    return tuple(one + shift for one in ids)


def _dflash_captured_layers(options: Options, target: ModelConfig) -> tuple[int, ...]:
    for name, shift in (("aux_hidden_state_layer_ids", 0), ("target_layer_ids", 1)):
        if ids := options.integers(name):
            return _captured_layers(options, name, ids, shift, target)
    count = options.integer("num_hidden_layers")
    spread = [round(1 + index * (target.layers - 4) / (count - 1)) for index in range(count) if count > 1]
    return _captured_layers(
        options, "the default of target_layer_ids", spread or [target.layers // 2], 1, target
    )


def _eagle_captured_layers(options: Options, target: ModelConfig) -> tuple[int, ...]:
    name = _EAGLE_CAPTURED_LAYERS
    for section, shift in ((options, 0), (options.section("eagle_config"), 1)):
        if ids := section.integers(name):
            return _captured_layers(options, name, ids, shift, target)
    return _captured_layers(
        options, f"the default of {name}", [2, target.layers // 2, target.layers - 3], 0, target
    )


def _attention(options: Options, spec: AttentionSpec, *, always_causal: bool) -> tuple[AttentionSpec, ...]:
    count = options.integer("num_hidden_layers")
    full, sliding = "full_attention", "sliding_attention"
    first_sliding = count
    if options.flag("use_sliding_window"):
        first_sliding = options.integer("max_window_layers", count, least=0)
    kinds = options.values.get("layer_types") or [
        full if at < first_sliding else sliding for at in range(count)
    ]
    if not isinstance(kinds, list) or len(kinds) != count or any(one not in (full, sliding) for one in kinds):
        options.refuse(f"layer_types is {kinds!r}, and each of {count} layers must be {full} or {sliding}")
    window = None
    if sliding in kinds and options.flag("use_sliding_window", True):
        window = options.integer("sliding_window")

    bidirectional = options.flag(
        "sliding_window_non_causal", options.values.get("speculators_model_type") == "dflash2"
    )

    def is_causal(kind: str) -> bool:
        usual = kind == sliding and not bidirectional
        return always_causal or options.flag("is_causal", options.flag("causal", usual))

    return tuple(
        replace(spec, window=window if kind == sliding else None, causal=is_causal(kind)) for kind in kinds
    )


def _record(record: Options, target: ModelConfig) -> TrainingRecord:
    if (version := record.values.get("version")) != RECORD_VERSION:
        record.refuse(f"foredraft.version is {version!r}, and only {RECORD_VERSION} is implemented")
    shortlist = tuple(dict.fromkeys(record.integers("shortlist")))
    if not all(0 <= token < target.vocab_size for token in shortlist):
        _mismatch(record, f"foredraft.shortlist holds ids outside this target's {target.vocab_size} tokens")
    return TrainingRecord(record.text("target"), record.text("target_embedding_sha256"), shortlist)
