"""Reads tensors from a checkpoint's files, one at a time."""

import hashlib
import mmap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open

from foredraft.errors import SetupError
from foredraft_common.model_files import (
    TORCH_WEIGHTS,
    WEIGHTS,
    needs_torch_weights,
    read_json,
    read_weight_map,
    text_name,
)
from foredraft_engine.tying import EMBEDDING_WEIGHT, HEAD_WEIGHT, read_header

# Called with the bytes of the tensors visited so far, and the bytes in all.
Progress = Callable[[int, int], None]

FLOATS = ("BF16", "F16", "F32")
# What safetensors calls the types.
_DTYPE_NAMES = {
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.bool: "BOOL",
}
_DTYPES = {name: dtype for dtype, name in _DTYPE_NAMES.items()}


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def describe(self, name: str) -> tuple[str, tuple[int, ...]]:
        """Returns a tensor's type, as safetensors names it, and its shape."""

    def read(
        self,
        name: str,
        *shape: int,
        rows: range | None = None,
        columns: range | None = None,
        dtypes: tuple[str, ...] = FLOATS,
        index: int | None = None,
    ) -> torch.Tensor:
        """Returns a tensor that is stored with this shape, or those of the rows and columns that it has.

        With an `index`, the rows and columns are those of that one of its stacked matrices.
        """

    @property
    def digest(self) -> str:
        """Stands for everything read so far."""


def _list_safetensors(path: Path) -> dict[str, tuple[str, tuple[int, ...]]]:
    try:
        with safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            return {name: (one.get_dtype(), tuple(one.get_shape())) for name, one in slices.items()}
    except (OSError, SafetensorError) as error:
        raise SetupError(f"cannot read the weights in {path}: {error}") from error


def _list_spans(path: Path) -> dict[str, range]:
    """Where in a valid file each tensor's bytes lie."""
    header, data = read_header(path)
    header.pop("__metadata__", None)
    return {name: range(*(data + at for at in one["data_offsets"])) for name, one in header.items()}


def _map_bytes(path: Path, span: range) -> torch.Tensor:
    lead = span.start % mmap.ALLOCATIONGRANULARITY
    with path.open("rb") as file:
        pages = mmap.mmap(file.fileno(), lead + len(span), offset=span.start - lead, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=torch.uint8, offset=lead)


def _load_torch_file(path: Path) -> dict[str, torch.Tensor]:
    """`weights_only` builds tensors and plain containers, and refuses a file that calls anything else."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # Torch raises the unpickler's, the archive's and built-in errors.
        raise SetupError(
            f"cannot read the weights in {path} as a torch archive of plain tensors ({type(error).__name__})"
        ) from error
    if not isinstance(content, dict):
        raise SetupError(f"cannot read the weights in {path}: it holds no tensors by name")
    return {name: one.detach() for name, one in content.items() if isinstance(one, torch.Tensor)}


def _single_file(folder: Path) -> Path:
    if (folder / WEIGHTS).exists():
        return folder / WEIGHTS
    if any(folder.glob("*.safetensors")):
        raise SetupError(f"{folder} has neither {WEIGHTS} nor {WEIGHTS}.index.json, which lists the shards")
    raise SetupError(
        f"{folder} has no {WEIGHTS}. Weights in other formats, such as {TORCH_WEIGHTS} or GGUF, are not "
        "read: convert them to safetensors with transformers, by "
        "AutoModelForCausalLM.from_pretrained(MODEL).save_pretrained(FOLDER), and keep the tokenizer's files"
    )


def _renamed(name: str, renames: Mapping[str, str]) -> str:
    for stored, ours in renames.items():
        name = name.replace(stored, ours)
    return name


class Checkpoint:
    """A shard that was not downloaded is missed only when one of its tensors is read.

    Tensors go by the names that they would have in a text-only checkpoint, after the `renames`.
    """

    def __init__(
        self, folder: Path, progress: Progress | None = None, renames: Mapping[str, str] | None = None
    ) -> None:
        self.folder = folder
        self._forms: dict[str, tuple[str, tuple[int, ...]]] = {}
        self._spans: dict[str, range] = {}
        self._mapped: dict[str, torch.Tensor] = {}
        if needs_torch_weights(folder):
            paths = [folder / TORCH_WEIGHTS]
            self._mapped = _load_torch_file(paths[0])
            self._paths = dict.fromkeys(self._mapped, paths[0])
            for name, tensor in self._mapped.items():
                self._forms[name] = _DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype)), tuple(tensor.shape)
        else:
            self._paths = {name: folder / file for name, file in read_weight_map(folder).items()}
            shards = sorted(set(self._paths.values()))
            paths = [path for path in shards if path.exists()] if shards else [_single_file(folder)]
            self._paths = {name: path for name, path in self._paths.items() if path not in paths}
            for path in paths:
                self._forms |= (forms := _list_safetensors(path))
                self._paths |= dict.fromkeys(forms, path)
                self._spans |= _list_spans(path)
        self._stored_as = {_renamed(text_name(name), renames or {}): name for name in self._paths}
        self._unread = set(self._paths)
        # Of two tied tensors, a file may hold either.
        only_head, config = HEAD_WEIGHT in self and EMBEDDING_WEIGHT not in self, folder / "config.json"
        if only_head and config.exists() and read_json(config).get("tie_word_embeddings"):
            self._stored_as[EMBEDDING_WEIGHT] = self._stored_as[HEAD_WEIGHT]
        self._progress = progress
        self._bytes_read = 0
        self._counted: set[tuple[str, int | None]] = set()
        self._total_bytes = sum(path.stat().st_size for path in paths)
        self._hash = hashlib.sha256()

    def __contains__(self, name: str) -> bool:
        return name in self._stored_as

    @property
    def unread(self) -> dict[str, str]:
        """The tensors of which no part has been read, each with the name that it is stored under."""
        return {name: stored for name, stored in sorted(self._stored_as.items()) if stored in self._unread}

    def describe(self, name: str) -> tuple[str, tuple[int, ...]]:
        if name not in self:
            raise SetupError(f"the weights in {self.folder} lack {name}")
        if (stored := self._stored_as[name]) not in self._forms:
            file = self._paths[stored].name
            raise SetupError(f"the weights in {self.folder} lack the file {file}, which holds {stored}")
        return self._forms[stored]

    def read(
        self,
        name: str,
        *shape: int,
        rows: range | None = None,
        columns: range | None = None,
        dtypes: tuple[str, ...] = FLOATS,
        index: int | None = None,
    ) -> torch.Tensor:
        stored_dtype, stored_shape = self.describe(name)
        if stored_shape != shape or stored_dtype not in dtypes:
            raise SetupError(
                f"{self._stored_as[name]} in {self.folder} is {stored_dtype} of shape {stored_shape}, "
                f"and config.json calls for {' or '.join(dtypes)} of shape {shape}"
            )
        stored_name = self._stored_as[name]
        self._unread.discard(stored_name)
        whole = self._map(stored_name) if index is None else self._map(stored_name)[index]
        tensor = whole if rows is None else whole[rows.start : rows.stop : rows.step]
        tensor = (
            tensor if columns is None else tensor[:, columns.start : columns.stop : columns.step]
        ).contiguous()
        self._hash.update(f"{name} {tensor.dtype} {shape}".encode())
        if tensor.numel():
            self._hash.update(tensor.flatten().view(torch.uint8).numpy().data)
        # A fused tensor is read a part at a time.
        self._bytes_read += whole.nbytes * ((stored_name, index) not in self._counted)
        self._counted.add((stored_name, index))
        if self._progress:
            self._progress(min(self._bytes_read, self._total_bytes), self._total_bytes)
        return tensor

    def _map(self, name: str) -> torch.Tensor:
        """Only the part that is used gets read."""
        if name in self._mapped:
            return self._mapped[name]
        # Mapped afresh each time: a mapping that lived on would keep every page read in this process.
        (kind, shape), span = self._forms[name], self._spans[name]
        if (dtype := _DTYPES.get(kind)) and span and span.start % dtype.itemsize == 0:
            return _map_bytes(self._paths[name], span).view(dtype).view(shape)
        # Only for the odd tensor: this parses the whole header, which may list thousands of experts.
        with safe_open(self._paths[name], "pt") as file:
            whole: torch.Tensor = file.get_tensor(name)
        return whole

    @property
    def digest(self) -> str:
        """A hash of everything read so far."""
        return self._hash.hexdigest()
