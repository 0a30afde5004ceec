"""Reads a config.json's `quantization_config`, and refuses what is not implemented. It needs no torch."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from foredraft_engine.options import Options

# Every group of inputs that shares a scale is a multiple of this, unless it is the whole row.
SMALLEST_GROUP = 32
EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
# compressed-tensors' formats, each with the types that it may hold.
_STORED_TYPES = {
    "pack-quantized": ("int",),
    "int-quantized": ("int",),
    "float-quantized": ("float",),
    "naive-quantized": ("float", "int"),
}

# Whether a module of this name is stored quantised.
_Selection = Callable[[str], bool]


@dataclass(frozen=True)
class WeightScheme:
    """How a checkpoint stores its quantised matrices.

    Attributes:
        group: The inputs that share a scale, or None for all.
        block_rows: The outputs that share a scale. Without a `group`, 8 bits may have one scale in all.
        symmetric: Whether no zero points are stored.
        floats: The modules that the config leaves unquantised. The first expert of a layer stands for all.
    """

    layout: Literal["fp8", "int8", "packed-int8", "awq", "pack-quantized", "mxfp4"]
    group: int | None
    block_rows: int = 1
    symmetric: bool = True
    floats: tuple[str, ...] = ()

    def matrix_bytes(self, outputs: int, inputs: int) -> int:
        """About what a back end holds, with a float32 for each scale and a byte for each zero point."""
        groups = math.ceil(inputs / (self.group or inputs))
        if self.layout == "mxfp4":
            return outputs * (inputs // 2 + groups)
        nibbles = self.layout in ("awq", "pack-quantized")
        return outputs * (inputs // 2 + 5 * groups if nibbles else inputs + 4 * groups)

    def group_within(self, columns: range) -> int | None:
        """The group of a matrix made of these inputs, or None if they cut the groups too finely.

        Where they begin inside a group, every group is split into equal parts that repeat its scale.
        """
        if self.group is None or columns[0] // self.group == columns[-1] // self.group:
            return len(columns)
        part = math.gcd(self.group, columns.start)
        return None if part % SMALLEST_GROUP else part


def read_weight_scheme(
    config: Options, matrices: Sequence[Sequence[str]], spellings: Callable[[str], list[str]]
) -> WeightScheme | None:
    """`matrices` has the modules that are stacked in each. A config leaves one out by any of its `spellings`.

    What concerns activations or the KV cache is passed over, since it changes no stored weight.
    """
    if not (options := _find_section(config)):
        return None
    if (method := options.values.get("quant_method")) not in tuple(_READERS):
        options.refuse(f"quant_method is {method!r}, and only {', '.join(_READERS)} are implemented")
    scheme, selected = _READERS[method](options)
    if method == "mxfp4" and not any(selected(names[0]) for names in matrices):
        options.refuse("quant_method is 'mxfp4', which is implemented only for experts")
    if scheme.group and scheme.group % SMALLEST_GROUP:
        options.refuse(f"a group_size or block of {scheme.group} inputs is no multiple of {SMALLEST_GROUP}")
    try:
        floats = _list_floats(matrices, options, lambda name: all(map(selected, spellings(name))))
        return replace(scheme, floats=floats)
    except re.error as error:
        options.refuse(f"{error.pattern!r} is no regular expression: {error}")


def _find_section(config: Options) -> Options | None:
    if "quantization_config" in config.values:
        return _section(config, "quantization_config")
    # Early releases of compressed-tensors wrote this key, also for weights that are plain floats.
    early = config.values.get("compression_config")
    if isinstance(early, Mapping) and early.get("format") in tuple(_STORED_TYPES):
        return _section(config, "compression_config")
    return None


def _list_floats(
    matrices: Iterable[Sequence[str]], options: Options, selected: _Selection
) -> tuple[str, ...]:
    if selected(EMBEDDING):
        options.refuse(f"{EMBEDDING} is quantised")
    floats = []
    for names in matrices:
        left = [name for name in names if not selected(name)]
        if left and len(left) < len(names):
            fused = ", ".join(".".join(name.split(".")[-2:]) for name in names)
            options.refuse(f"{left[0]} is left out, but {fused} must be stored alike")
        floats += left
    return tuple(floats)


def _section(options: Options, name: str) -> Options:
    values = options.values.get(name)
    if not isinstance(values, Mapping):
        options.refuse(f"{name} is {values!r}, and must be an object")
    return Options(values, f"{name} of {options.source}")


def _names(options: Options, *keys: str) -> list[str]:
    names: list[str] = []
    for key in keys:
        listed = options.values.get(key, [])
        if not isinstance(listed, list) or not all(isinstance(name, str) for name in listed):
            options.refuse(f"{key} must be a list of names")
        names += listed
    return names


def _block(options: Options, name: str) -> tuple[int, int]:
    block = options.values.get(name)
    if not isinstance(block, list) or len(block) != 2 or any(type(n) is not int or n < 1 for n in block):
        options.refuse(f"{name} is {block!r}, and must be two positive integers")
    return block[0], block[1]


def _read_fp8(options: Options) -> tuple[WeightScheme, _Selection]:
    options.only("activation_scheme", "dynamic", "static")
    options.only("fmt", "e4m3")
    options.only("scale_fmt", "float")
    options.only("modules_to_convert", None, [])
    rows, group = _block(options, "weight_block_size") if "weight_block_size" in options.values else (1, None)
    ignored = _names(options, "ignored_layers", "modules_to_not_convert")

    def selected(name: str) -> bool:
        # As in transformers, an entry is a name's end, or a pattern for the module or one that holds it.
        skipped = any(name.endswith(one) or re.match(rf"(?:{one})(\.|$|(?<=\.))", name) for one in ignored)
        return not name.startswith((EMBEDDING, HEAD)) and not skipped

    return WeightScheme("fp8", group, rows), selected


def _read_awq(options: Options) -> tuple[WeightScheme, _Selection]:
    only: dict[str, Any] = {"bits": 4, "zero_point": True, "desc_act": False, "lm_head": False}
    for name, value in only.items():
        options.only(name, value)
    for name in ("version", "format", "checkpoint_format"):
        options.only(name, "gemm", "GEMM")
    if options.values.get("backend") == "llm-awq":
        options.refuse("backend is 'llm-awq', which packs its weights in another way")
    group = None if options.values.get("group_size") == -1 else options.integer("group_size", 128)
    ignored = _names(options, "modules_to_not_convert")

    def selected(name: str) -> bool:
        return not name.startswith((EMBEDDING, HEAD)) and not any(one in name for one in ignored)

    return WeightScheme("awq", group, symmetric=False), selected


def _read_compressed_tensors(options: Options) -> tuple[WeightScheme, _Selection]:
    options.only("quantization_status", "compressed", "frozen")
    options.only("transform_config", None, {})
    if options.values.get("sparsity_config"):
        _section(options, "sparsity_config").only("format", "dense")
    stored = options.values.get("format")
    if not isinstance(stored, str) or stored not in _STORED_TYPES:
        options.refuse(f"format is {stored!r}, and only {', '.join(_STORED_TYPES)} are implemented")
    section = _section(options, "config_groups")
    groups = [_section(section, name) for name in section.values]
    schemes = {_read_config_group(group, stored) for group in groups}
    if len(schemes) != 1:
        options.refuse(f"config_groups must hold one scheme, and holds {len(schemes)}")
    targets = [name for group in groups for name in _names(group, "targets")]
    ignored = _names(options, "ignore")

    def matches(name: str, entries: list[str]) -> bool:
        kind = "Embedding" if name.startswith(EMBEDDING) else "Linear"
        return any(re.match(one[3:], name) if one[:3] == "re:" else one in (name, kind) for one in entries)

    return schemes.pop(), lambda name: matches(name, targets) and not matches(name, ignored)


def _read_config_group(group: Options, stored: str) -> WeightScheme:
    packed = stored == "pack-quantized"
    group.only("format", stored)
    group.only("output_activations", None)
    weights = _section(group, "weights")
    # The library's defaults.
    weights.values = {"type": "int", "num_bits": 8} | weights.values
    integers = weights.only("type", *_STORED_TYPES[stored]) == "int"
    nibbles = weights.only("num_bits", 8, *((4,) if packed else ())) == 4
    if nibbles:
        group.only("input_activations", None)
    weights.only("dynamic", False)
    # These two only order the calibration, and leave the columns where they were.
    weights.only("actorder", None, False, "weight", "static")
    symmetric = weights.flag("symmetric", True) if nibbles else weights.only("symmetric", True)
    size = weights.values.get("group_size")
    weights.values.setdefault("strategy", "tensor" if size is None else "channel" if size == -1 else "group")
    if integers and not nibbles:
        # The int8 kernels scale whole outputs.
        weights.only("strategy", "channel", "tensor")
        return WeightScheme("packed-int8" if packed else "int8", None)
    strategy = weights.only("strategy", "group", "channel", *(() if packed else ("tensor", "block")))
    if strategy == "block":
        rows, columns = _block(weights, "block_structure")
        return WeightScheme("fp8", columns, rows)
    inputs = weights.integer("group_size") if strategy == "group" else None
    return WeightScheme("pack-quantized" if packed else "fp8", inputs, symmetric=symmetric)


def _read_mxfp4(options: Options) -> tuple[WeightScheme, _Selection]:
    return WeightScheme("mxfp4", SMALLEST_GROUP), lambda name: ".experts." in name


_READERS = {
    "fp8": _read_fp8,
    "fbgemm_fp8": _read_fp8,
    "awq": _read_awq,
    "compressed-tensors": _read_compressed_tensors,
    "mxfp4": _read_mxfp4,
}
