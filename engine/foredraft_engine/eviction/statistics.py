"""Where each head's queries lie before RoPE, and the file that holds this."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from foredraft.errors import SetupError
from foredraft_common.model_files import read_weight_map
from foredraft_engine.config import ModelConfig

_FORMAT = "foredraft-kv-statistics"
_VERSION = "1"
_TENSORS = ("mean_real", "mean_imag", "mean_magnitude")
# These two are part of the format.
_PIECES = 16
_PIECE_BYTES = 16 << 10


def identify_weights(folder: Path) -> str:
    """A hash of every tensor of a checkpoint: of all its bytes, or of evenly spread pieces of a large one.

    Unlike the fingerprint it is the same on every rank and back end, and it reads little of a large model.
    """
    hashes: dict[str, str] = {}
    for file_name in set(read_weight_map(folder).values()) or {"model.safetensors"}:
        try:
            with safe_open(folder / file_name, "pt") as file:
                names = file.keys()
                hashes |= {name: _hash_pieces(file.get_tensor(name)) for name in names}
        except (OSError, SafetensorError) as error:
            raise SetupError(f"cannot read the weights in {folder / file_name}: {error}") from error
    return hashlib.sha256(" ".join(f"{name} {hashes[name]}" for name in sorted(hashes)).encode()).hexdigest()


def _hash_pieces(tensor: torch.Tensor) -> str:
    digest = hashlib.sha256(str(list(tensor.shape)).encode())
    if tensor.numel():
        for part in tensor.flatten().view(torch.uint8).tensor_split(_PIECES):
            digest.update(part[:_PIECE_BYTES].numpy().tobytes())
    return digest.hexdigest()


@dataclass(frozen=True, eq=False)
class QueryStatistics:
    """Means over a text, each float32 `[layer, query head, band]`.

    A band is a pair of dimensions that RoPE turns together, read as one complex number.

    Attributes:
        weights: From `identify_weights`.
        tokens: The length of the text.
    """

    mean_real: torch.Tensor
    mean_imag: torch.Tensor
    mean_magnitude: torch.Tensor
    weights: str
    tokens: int

    @property
    def digest(self) -> str:
        numbers = torch.stack([self.mean_real, self.mean_imag, self.mean_magnitude])
        return hashlib.sha256(numbers.numpy().tobytes()).hexdigest()

    def to_bytes(self) -> bytes:
        about = {"format": _FORMAT, "version": _VERSION, "weights": self.weights, "tokens": str(self.tokens)}
        return save({name: getattr(self, name).contiguous() for name in _TENSORS}, about)

    @classmethod
    def read(cls, path: Path, folder: Path, config: ModelConfig) -> Self:
        """Refuses a file that was not made for the model in `folder`."""
        try:
            with safe_open(path, "pt") as file:
                about = file.metadata() or {}
                if about.get("format") != _FORMAT:
                    raise SetupError(f"{path} holds no KV statistics: make them with `foredraft calibrate`")
                if about.get("version") != _VERSION:
                    raise SetupError(
                        f"the KV statistics in {path} have version {about.get('version')}, and this release "
                        f"reads version {_VERSION}"
                    )
                real, imag, magnitude = (
                    file.get_tensor(name).to(torch.float32, copy=True) for name in _TENSORS
                )
                statistics = cls(real, imag, magnitude, about["weights"], int(about["tokens"]))
        except (OSError, SafetensorError, KeyError, ValueError) as error:
            raise SetupError(f"cannot read the KV statistics in {path}: {error}") from error
        spec = config.attention[0]
        shape, tensors = (config.layers, spec.heads, spec.head_dim // 2), (real, imag, magnitude)
        other_shape = any(one.shape != shape for one in tensors)
        if other_shape or statistics.weights != identify_weights(folder):
            raise SetupError(
                f"the KV statistics in {path} were made for another model, with other "
                f"{'layers or heads' if other_shape else 'weights'} than {folder}: run `foredraft calibrate`"
            )
        if not all(one.isfinite().all() for one in tensors):
            raise SetupError(f"the KV statistics in {path} are damaged: not all of their numbers are finite")
        return statistics
