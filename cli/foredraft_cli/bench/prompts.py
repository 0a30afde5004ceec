"""Reads prompt files."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foredraft.errors import SetupError

BUILT_IN = Path(__file__).with_name("prompts.jsonl")


@dataclass(frozen=True)
class Prompt:
    suite: str
    # Raw text, or chat messages.
    content: str | list[dict[str, str]]


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _parse(line: str) -> Prompt:
    entry = json.loads(line)
    if not isinstance(entry, dict) or ("messages" in entry) == ("prompt" in entry):
        raise ValueError('it must be an object with either "messages" or "prompt"')
    suite, text, messages = entry.get("suite", "default"), entry.get("prompt"), entry.get("messages")
    if not isinstance(suite, str):
        raise ValueError('"suite" must be a string')
    if isinstance(text, str):
        return Prompt(suite, text)
    if not isinstance(messages, list) or not all(map(_is_message, messages)):
        raise ValueError(
            '"prompt" must be a string, or "messages" a list of objects with "role" and "content"'
        )
    return Prompt(suite, [{"role": one["role"], "content": one["content"]} for one in messages])


def read_prompts(path: Path, suites: Sequence[str], limit: int | None) -> list[Prompt]:
    """Returns up to `limit` prompts of each suite, the suites taking turns."""
    try:
        raw = path.read_bytes()
        text = raw.decode(json.detect_encoding(raw))
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot read {path}: {error}") from None
    by_suite: dict[str, list[Prompt]] = {}
    # Not `splitlines`, which also splits at separators that JSON strings may hold.
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), start=1):
        if line.strip():
            try:
                prompt = _parse(line)
            except (ValueError, RecursionError) as error:
                raise SetupError(f"line {number} of {path} is no prompt: {error}") from None
            by_suite.setdefault(prompt.suite, []).append(prompt)
    if not by_suite:
        raise SetupError(f"{path} holds no prompts")
    if unknown := set(suites) - by_suite.keys():
        raise SetupError(f"{path} has no suite {min(unknown)!r}; it has {', '.join(by_suite)}")
    chosen = [prompts[:limit] for suite, prompts in by_suite.items() if not suites or suite in suites]
    return [prompt for turn in itertools.zip_longest(*chosen) for prompt in turn if prompt]
