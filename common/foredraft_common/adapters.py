"""Finds a LoRA adapter as PEFT saves it, checks it against the base model, and names it by its content."""

import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from safetensors import SafetensorError, safe_open

from foredraft.errors import SetupError
from foredraft_common.adapter_config import AdapterConfig
from foredraft_common.model_files import complete_config, download, find_folder, read_json

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_TENSOR_NAME = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
# Each type as integers, with the bits that are all set in a NaN or an infinity.
_DTYPES: dict[str, tuple[np.dtype, int]] = {
    "BF16": (np.dtype("<u2"), 0x7F80),
    "F16": (np.dtype("<u2"), 0x7C00),
    "F32": (np.dtype("<u4"), 0x7F800000),
}
_NAMES_SHOWN = 3
_DENSE_TYPES = ("llama", "mistral", "qwen2", "qwen3", "gemma3_text")
_EXPERT_TYPES = ("mixtral", "qwen3_moe", "granitemoe", "gpt_oss")


@dataclass(frozen=True)
class BaseShape:
    """The sizes of a base model that an adapter must fit. `queries` and `keys` span all heads.

    Experts take no adapters, so a model that has them has no `inner`.
    """

    layers: int
    hidden: int
    inner: int
    queries: int
    keys: int

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Takes the base model's folder."""
        path = folder / "config.json"
        given = {name: value for name, value in read_json(path).items() if name != "quantization_config"}
        return cls.of(complete_config(given, str(path), folder))

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        """Takes a config that transformers has completed."""
        if (kind := config["model_type"]) not in (*_DENSE_TYPES, *_EXPERT_TYPES):
            raise SetupError(
                f"a {kind} model takes no LoRA adapters; these do: "
                f"{', '.join((*_DENSE_TYPES, *_EXPERT_TYPES))}",
                reason="UNSUPPORTED_OPTION",
            )
        inner = config["intermediate_size"] if kind in _DENSE_TYPES else 0
        hidden, heads = config["hidden_size"], config["num_attention_heads"]
        head_dim = config.get("head_dim") or hidden // heads
        sizes = (inner, heads * head_dim, config["num_key_value_heads"] * head_dim)
        return cls(config["num_hidden_layers"], hidden, *sizes)

    def modules(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each module that can be adapted."""
        layer = {
            "self_attn.q_proj": (self.queries, self.hidden),
            "self_attn.k_proj": (self.keys, self.hidden),
            "self_attn.v_proj": (self.keys, self.hidden),
            "self_attn.o_proj": (self.hidden, self.queries),
            "mlp.gate_proj": (self.inner, self.hidden),
            "mlp.up_proj": (self.inner, self.hidden),
            "mlp.down_proj": (self.hidden, self.inner),
        }
        return {
            f"model.layers.{at}.{name}": layer[name]
            for at in range(self.layers)
            for name in layer
            if all(layer[name])
        }


@dataclass(frozen=True)
class Adapter:
    """One version of an adapter.

    Attributes:
        source: How any pod finds the same files: an absolute path, or `NAME@COMMIT` on Hugging Face.
        digest: Of the weights and their scales, wherever and however the files were written.
        rank: The largest of any module.
    """

    source: str
    digest: str
    rank: int


class StoredTensor(NamedTuple):
    """A module's A or B. `dtype` is safetensors' name, and `scale` is the factor of their product."""

    module: str
    half: str
    dtype: str
    shape: tuple[int, ...]
    scale: float


def locate_adapter(name: str) -> tuple[Path, str]:
    """Returns the folder and the `source` of a folder, or of `NAME` or `NAME@REVISION` on Hugging Face."""
    if folder := find_folder(name, "adapter"):
        folder = folder.resolve()
        return folder, str(folder)
    repository, _, revision = name.partition("@")
    folder = download(repository, revision or None, [CONFIG, WEIGHTS], "adapter")
    # A snapshot's folder is named after its commit.
    return folder, f"{repository}@{folder.name}"


def read_adapter(
    name: str,
    base: BaseShape,
    max_rank: int | None = None,
    keep: Callable[[StoredTensor, np.ndarray], None] | None = None,
) -> Adapter:
    """Blocks while it downloads and reads the files, and raises `SetupError` if they cannot be served.

    `keep` is given each tensor's bits, the very ones that the digest covers.
    """
    folder, source = locate_adapter(name)
    if not (folder / CONFIG).exists():
        raise SetupError(f"{name!r} is no PEFT adapter: it has no {CONFIG}", reason="ADAPTER_NOT_FOUND")
    config, path = AdapterConfig(folder / CONFIG), folder / WEIGHTS
    if not path.exists():
        raise SetupError(
            f"the adapter {name!r} has no {WEIGHTS}. A pickled adapter_model.bin is not read: convert it "
            "with PEFT, by AutoPeftModelForCausalLM.from_pretrained(ADAPTER).save_pretrained(FOLDER)",
            reason="BAD_ADAPTER",
        )
    try:
        tensors = _list_tensors(path, config, base)
        rank = max(one.shape[0] for one in tensors if one.half == "A")
        if max_rank is not None and rank > max_rank:
            raise SetupError(
                f"the adapter {name!r} has rank {rank}, and --max-lora-rank is {max_rank}",
                reason="ADAPTER_RANK_TOO_HIGH",
            )
        return Adapter(source, _read_tensors(path, tensors, keep), rank)
    except (OSError, ValueError, SafetensorError) as error:
        raise SetupError(f"cannot read the weights in {path}: {error}", reason="BAD_ADAPTER") from error


def _list_tensors(path: Path, config: AdapterConfig, base: BaseShape) -> list[StoredTensor]:
    """In the order in which they lie in the file."""
    with safe_open(path, "np") as file:
        slices = {name: file.get_slice(name) for name in file.offset_keys()}
        header = {name: (one.get_dtype(), tuple(one.get_shape())) for name, one in slices.items()}
    modules, tensors, unused = base.modules(), [], []
    for name, (dtype, shape) in header.items():
        module = match[1] if (match := _TENSOR_NAME.fullmatch(name)) else ""
        if module not in modules or not config.targets(module):
            unused.append(name)
            continue
        (outputs, inputs), rank, half = modules[module], config.rank(module), name.removesuffix(".weight")[-1]
        wanted, other = ((rank, inputs), "B") if half == "A" else ((outputs, rank), "A")
        if shape != wanted:
            raise ValueError(
                f"{name} has shape {shape}, but this base model and rank {rank} need {wanted}. Was the "
                "adapter trained on another model?"
            )
        if dtype not in _DTYPES:
            raise ValueError(f"{name} has the type {dtype}, and only {', '.join(_DTYPES)} are read")
        if name.replace(f"lora_{half}", f"lora_{other}") not in header:
            raise ValueError(f"{name} has no lora_{other} beside it")
        tensors.append(StoredTensor(module, half, dtype, shape, config.scale(module)))
    if unused:
        more = f" and {len(unused) - _NAMES_SHOWN} more" if len(unused) > _NAMES_SHOWN else ""
        raise SetupError(
            f"{path} holds {', '.join(sorted(unused)[:_NAMES_SHOWN])}{more}, which would not be applied: "
            f"only the {'q, k, v, o, gate, up and down' if base.inner else 'q, k, v and o'} projections of "
            f"this model's {base.layers} layers can be adapted, and only those that {CONFIG} targets",
            reason="UNSUPPORTED_OPTION",
        )
    if not tensors:
        raise ValueError("it holds no tensors")
    return tensors


def _read_tensors(
    path: Path, tensors: list[StoredTensor], keep: Callable[[StoredTensor, np.ndarray], None] | None
) -> str:
    """Not through a mapping, with which a file that is being overwritten would end the process."""
    sizes = [math.prod(one.shape) * _DTYPES[one.dtype][0].itemsize for one in tensors]
    hashes = []
    with path.open("rb") as file:
        # The format allows no gaps.
        file.seek(-sum(sizes), os.SEEK_END)
        for tensor, size in zip(tensors, sizes, strict=True):
            integers, exponent = _DTYPES[tensor.dtype]
            bits = np.empty(tensor.shape, integers)
            if file.readinto(bits.data) != size:
                raise ValueError("it changed while it was read")
            if (bits & exponent == exponent).any():
                raise ValueError(f"lora_{tensor.half} of {tensor.module} holds NaN or infinity")
            hashes.append((tensor, hashlib.sha256(bits.data).hexdigest()))
            if keep:
                keep(tensor, bits)
    return hashlib.sha256(json.dumps(["foredraft adapter 1", sorted(hashes)]).encode()).hexdigest()[:32]
