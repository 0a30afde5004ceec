"""The files from which a run resumes: safetensors, with a version and what they were made for."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from foredraft.errors import SetupError

_VERSION = 1
_KEY = "foredraft"


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor], metadata: dict[str, str]) -> None:
    """Whenever the process dies, the file is the old one or the new one, whole."""
    partial = path.with_suffix(".partial")
    try:
        save_file({name: one.detach().cpu().contiguous() for name, one in tensors.items()}, partial, metadata)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        raise SetupError(f"cannot write {path}: {error}") from error


def write_record(
    path: Path, tensors: Mapping[str, torch.Tensor], made_for: Mapping[str, Any], notes: Mapping[str, Any]
) -> None:
    header = {"version": _VERSION, "made_for": made_for, "notes": notes}
    write_tensors(path, tensors, {_KEY: json.dumps(header)})


def read_notes(path: Path, made_for: Mapping[str, Any], remedy: str) -> dict[str, Any]:
    """Refuses a file that is damaged, or was written for something else."""
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[_KEY])
        if (version := header["version"]) != _VERSION:
            raise SetupError(f"{path} has version {version}, and this release reads {_VERSION}: {remedy}")
        stored, notes = dict(header["made_for"]), dict(header["notes"])
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise SetupError(f"cannot read {path} ({error}): delete it") from error
    for name, value in json.loads(json.dumps(made_for)).items():
        if stored.get(name) != value:
            raise SetupError(f"{path} was made for {name} {stored.get(name)}, not {value}: {remedy}")
    return notes
