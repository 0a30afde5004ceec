"""Reads tensors from safetensors files, one at a time."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open

from foredraft.errors import SetupError
from foredraft.model_files import read_json

# Called with the bytes of the tensors visited so far, and the bytes in all.
Progress = Callable[[int, int], None]

_DTYPES = ("BF16", "F16", "F32")


class Tensors(Protocol):
    def read(
        self, name: str, *shape: int, rows: range | None = None, columns: range | None = None
    ) -> torch.Tensor:
        """Returns a tensor that is stored with this shape, or those of the rows and columns that it has."""


class Checkpoint:
    def __init__(self, folder: Path, progress: Progress | None = None) -> None:
        index = folder / "model.safetensors.index.json"
        names = read_json(index).get("weight_map", {}).values() if index.exists() else ["model.safetensors"]
        paths = [folder / name for name in sorted(set(names))]
        self._folder = folder
        self._paths: dict[str, Path] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    self._paths |= dict.fromkeys(file.keys(), path)
            except (OSError, SafetensorError) as error:
                raise SetupError(f"cannot read the weights in {path}: {error}") from error
        self._progress = progress
        self._bytes_read = 0
        self._total_bytes = sum(path.stat().st_size for path in paths)
        self._hash = hashlib.sha256()

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    def read(
        self,
        name: str,
        *shape: int,
        rows: range | None = None,
        columns: range | None = None,
        dtypes: tuple[str, ...] = _DTYPES,
    ) -> torch.Tensor:
        if name not in self._paths:
            raise SetupError(f"the weights in {self._folder} lack {name}")
        # Opened afresh each time: a mapping that lived on would keep every page read in this process.
        with safe_open(self._paths[name], "pt") as file:
            stored = file.get_slice(name)
            if tuple(stored.get_shape()) != shape or stored.get_dtype() not in dtypes:
                raise SetupError(
                    f"{name} in {self._folder} is {stored.get_dtype()} of shape {tuple(stored.get_shape())}, "
                    f"and config.json calls for {' or '.join(dtypes)} of shape {shape}"
                )
            # This maps the file, so only the part that is used gets read.
            whole: torch.Tensor = file.get_tensor(name)
        tensor = whole if rows is None else whole[rows.start : rows.stop]
        tensor = tensor if columns is None else tensor[:, columns.start : columns.stop].contiguous()
        self._hash.update(f"{name} {tensor.dtype} {shape}".encode())
        self._hash.update(tensor.view(torch.uint8).numpy().data)
        self._bytes_read += whole.nbytes
        if self._progress:
            self._progress(self._bytes_read, self._total_bytes)
        return tensor

    @property
    def digest(self) -> str:
        """A hash of everything read so far."""
        return self._hash.hexdigest()
