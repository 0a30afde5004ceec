"""Finds out whether a checkpoint's head is its embedding. It needs no torch."""

import json
import struct
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from foredraft.errors import SetupError
from foredraft_common.model_files import WEIGHTS, read_weight_map, text_name
from foredraft_engine.weight_scheme import EMBEDDING, HEAD

EMBEDDING_WEIGHT, HEAD_WEIGHT = f"{EMBEDDING}.weight", f"{HEAD}.weight"
_LENGTH = struct.Struct("<Q")
# The format's own limit.
_LARGEST_HEADER = 100_000_000
_PIECE_BYTES = 1 << 20


class _Stored(NamedTuple):
    path: Path
    changed_ns: int
    form: str
    start: int
    stop: int


def list_tensors(folder: Path) -> dict[str, str]:
    """Returns each tensor's file. A checkpoint that is not sharded has none until it is downloaded."""
    files, single = read_weight_map(folder), folder / WEIGHTS
    return dict.fromkeys(read_header(single)[0], WEIGHTS) if not files and single.exists() else files


def stores_own_head(folder: Path) -> bool:
    """Whether the weights hold an embedding, and a head that is no copy of it. False while absent."""
    files = list_tensors(folder)
    stored_as = {text_name(name): name for name in files}
    head = {name for name in stored_as if name.startswith(f"{HEAD}.")}
    if not head or EMBEDDING_WEIGHT not in stored_as:
        return False
    if head != {HEAD_WEIGHT}:
        return True
    paths = {name: folder / files[name] for name in (stored_as[EMBEDDING_WEIGHT], stored_as[HEAD_WEIGHT])}
    if not all(path.exists() for path in paths.values()):
        return False
    return not _are_equal(*(_find(path, name) for name, path in paths.items()))


def read_header(path: Path) -> tuple[dict[str, Any], int]:
    """Returns it and its end. Without torch, safetensors itself reads no bfloat16."""
    try:
        with path.open("rb") as file:
            (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
            return dict(json.loads(file.read(min(length, _LARGEST_HEADER)))), file.tell()
    except (OSError, ValueError, TypeError, struct.error) as error:
        raise SetupError(f"cannot read the weights in {path}: {error}") from error


def _find(path: Path, name: str) -> _Stored:
    header, data = read_header(path)
    try:
        entry = header[name]
        start, stop = (data + offset for offset in entry["data_offsets"])
        return _Stored(path, path.stat().st_ctime_ns, f"{entry['dtype']} {entry['shape']}", start, stop)
    except (KeyError, ValueError, TypeError) as error:
        raise SetupError(f"cannot read the weights in {path}: it does not say where {name} lies") from error


@lru_cache(maxsize=8)
def _are_equal(one: _Stored, other: _Stored) -> bool:
    if one.form != other.form:
        return False
    with one.path.open("rb") as first, other.path.open("rb") as second:
        first.seek(one.start)
        second.seek(other.start)
        stop = min(one.stop, one.path.stat().st_size)
        sizes = (min(_PIECE_BYTES, stop - at) for at in range(one.start, stop, _PIECE_BYTES))
        return all(first.read(size) == second.read(size) for size in sizes)
