"""Reads the router's flags that have more than one form."""

import json
import os
import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path

import typer

from foredraft.credentials import is_sendable
from foredraft.errors import SetupError

# Not the clients' FOREDRAFT_API_KEY, which a user may have set for another cluster.
API_KEY_VARIABLE = "FOREDRAFT_SERVER_API_KEY"
_MULTIPLIERS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


def parse_length(text: str) -> int | None:
    """None is `auto`."""
    if text.lower() in ("auto", "-1"):
        return None
    found = re.fullmatch(r"([0-9]{1,10}(?:\.[0-9]{1,10})?)([kKmM]?)", text)
    tokens = Decimal(found[1]) * _MULTIPLIERS[found[2]] if found else 0
    if tokens < 2 or tokens % 1:
        raise typer.BadParameter(
            f"{text!r} is not auto or a whole number of tokens above 1, such as 8192, 32k (32,000) or "
            "32K (32,768)"
        )
    return int(tokens)


def flatten_lists(values: list[str] | None) -> list[str]:
    """Each value is one item, or a JSON list of them as vLLM takes it."""
    items: list[str] = []
    for value in values or ():
        try:
            listed = json.loads(value) if value.lstrip().startswith("[") else [value]
        except ValueError as error:
            raise typer.BadParameter(f"{value!r} is not a JSON list: {error}") from None
        if not listed or not all(isinstance(item, str) for item in listed):
            raise typer.BadParameter(f"{value!r} must list one or more strings")
        items += listed
    return items


def read_loras(given: Sequence[str]) -> dict[str, str]:
    """The paths of --lora, by name."""
    paths: dict[str, str] = {}
    for one in given:
        name, _, path = one.partition("=")
        if not name or not path:
            raise SetupError(f"--lora takes NAME=PATH, got {one!r}")
        if paths.setdefault(name, path) != path:
            raise SetupError(f"--lora gives {name!r} two paths: {paths[name]} and {path}")
    return paths


def read_api_keys(given: Sequence[str], file: Path | None) -> list[str]:
    """The keys of --api-key. The environment supplies them only if no flag sets up keys."""
    if file:
        if given:
            raise SetupError("--api-key and --api-keys exclude each other: list the key in the file")
        return []
    keys = given or os.environ.get(API_KEY_VARIABLE, "").split() or os.environ.get("VLLM_API_KEY", "").split()
    if not all(map(is_sendable, keys)):
        raise SetupError("an API key needs one or more printable ASCII characters, and no spaces")
    return list(keys)


def read_chat_template(given: str) -> str:
    """Takes a file's path, or the template itself."""
    if re.search(r"\{[{%]", given) and not os.path.exists(given):
        return given
    try:
        raw = Path(given).expanduser().read_bytes()
        return raw.decode(json.detect_encoding(raw))
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot read --chat-template {given}: {error}") from None
