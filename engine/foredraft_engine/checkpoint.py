"""Reads tensors from safetensors files, one at a time."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from foredraft.errors import SetupError
from foredraft.model_files import read_json

# Called with the bytes read so far and the bytes in all.
Progress = Callable[[int, int], None]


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

    def read(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self._paths:
            raise SetupError(f"the weights in {self._folder} lack {name}")
        # Opened afresh each time: a mapping that lived on would keep every page read in this process.
        with safe_open(self._paths[name], "pt") as file:
            tensor: torch.Tensor = file.get_tensor(name)
        if tensor.shape != shape or not tensor.is_floating_point():
            raise SetupError(
                f"{name} in {self._folder} is {tensor.dtype} of shape {tuple(tensor.shape)}, and config.json "
                f"calls for floats of shape {shape}"
            )
        self._hash.update(f"{name} {tensor.dtype} {shape}".encode())
        self._hash.update(tensor.view(torch.uint8).numpy().data)
        self._bytes_read += tensor.nbytes
        if self._progress:
            self._progress(self._bytes_read, self._total_bytes)
        return tensor

    @property
    def digest(self) -> str:
        """A hash of every tensor read so far."""
        return self._hash.hexdigest()
