"""Reads the adapters that flags and admins name. Every function here blocks."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from foredraft.errors import ForedraftError, InvalidRequestError, SetupError
from foredraft_common.adapters import CONFIG, WEIGHTS, BaseShape, read_adapter
from foredraft_router.lora.served import ServedAdapter, check_name

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?", re.ASCII)


def read_flagged(
    paths: Mapping[str, str], model: Path, model_names: Sequence[str], max_rank: int | None = None
) -> list[ServedAdapter]:
    """Takes --lora's paths by name, which may lie anywhere."""
    adapters = []
    for name, path in paths.items():
        try:
            check_name(name, model_names)
            found = read_adapter(path, BaseShape.read(model), max_rank)
        except ForedraftError as error:
            raise SetupError(f"--lora {name}: {error}", reason=error.reason) from error
        adapters.append(ServedAdapter(name, path, found.source, found.digest, found.rank))
    return adapters


def read_requested(name: str, path: str, model: Path, lora_dir: Path | None) -> ServedAdapter:
    """Takes an admin's path, which must lie under `lora_dir` or be a name on Hugging Face."""
    try:
        found = read_adapter(_confine(path, lora_dir), BaseShape.read(model))
    except SetupError as error:
        raise InvalidRequestError(str(error), reason=error.reason, field="path") from error
    return ServedAdapter(name, path, found.source, found.digest, found.rank)


def _confine(path: str, lora_dir: Path | None) -> str:
    if lora_dir and path and path.isprintable():
        root = Path(os.path.realpath(lora_dir))
        folder = Path(os.path.realpath(root / path))
        reached = [folder, *(Path(os.path.realpath(folder / file)) for file in (CONFIG, WEIGHTS))]
        if all(one.is_relative_to(root) for one in reached) and os.path.isdir(folder):
            return str(folder)
    # A name that is also a path from the working folder would be read from there.
    if _HUB_NAME.fullmatch(path) and ".." not in path and not os.path.lexists(path):
        return path
    # One message for every case, so that it tells nothing of the files elsewhere.
    folders = (
        f"a folder under {lora_dir} with its files there too" if lora_dir else "allowed without --lora-dir"
    )
    raise InvalidRequestError(
        f"{path[:200]!r} is not a Hugging Face name such as OWNER/NAME, and not {folders}",
        reason="PATH_NOT_ALLOWED",
        field="path",
    )
