"""Reads request traces: Mooncake's JSON lines, and Azure's CSV."""

import csv
import json
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from foredraft.errors import SetupError

TRACE_BLOCK_TOKENS = 512
_AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_MOONCAKE_FIELDS = ("timestamp", "input_length", "output_length")
_MOST_TOKENS = 2**31 - 1
_LONGEST_DAYS = 31
_KEY_MASK = 2**64 - 1


@dataclass(frozen=True, slots=True)
class Arrival:
    """One request. `blocks` names the leading blocks of its prompt that a cache could supply."""

    at: float
    prompt_tokens: int
    output_tokens: int
    blocks: tuple[int, ...] = ()


def read_trace(path: Path) -> list[Arrival]:
    """In order of time, from 0. The first line tells the format."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"cannot read the trace {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise SetupError(f"the trace {path} is not UTF-8 text") from error
    lines = [(number, line) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    parse = (
        _parse_mooncake
        if not lines or lines[0][1].lstrip().startswith("{")
        else _azure_parser(path, lines.pop(0)[1])
    )
    arrivals = []
    for number, line in lines:
        try:
            arrivals.append(parse(line))
        except (ValueError, OverflowError, RecursionError, csv.Error) as error:
            raise SetupError(f"{path}, line {number}: {str(error)[:200]}") from error
    if not arrivals:
        raise SetupError(f"the trace {path} holds no requests")
    arrivals.sort(key=lambda arrival: arrival.at)
    start = arrivals[0].at
    if arrivals[-1].at - start > _LONGEST_DAYS * 86400:
        raise SetupError(f"the trace {path} spans more than {_LONGEST_DAYS} days: check its timestamps")
    return [replace(arrival, at=arrival.at - start) for arrival in arrivals]


def multiply(trace: Sequence[Arrival], copies: int) -> list[Arrival]:
    """The trace and its copies, each with prompts of its own, and each request up to a second later."""
    delay = random.Random(0).random
    more = [
        replace(one, at=one.at + delay(), blocks=tuple(hash((copy, key)) & _KEY_MASK for key in one.blocks))
        for copy in range(1, copies)
        for one in trace
    ]
    return sorted([*trace, *more], key=lambda arrival: arrival.at)


def _count(name: str, value: object) -> int:
    if isinstance(value, str) and value.strip().isdecimal():
        value = int(value)
    if type(value) is not int or not 0 <= value <= _MOST_TOKENS:
        raise ValueError(f"{name} must be a number of tokens, not {value!r}")
    # Some published traces have empty prompts or answers. The engine computes a token for them.
    return max(1, value)


def _parse_mooncake(line: str) -> Arrival:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error.msg})") from error
    if not isinstance(record, dict):
        raise ValueError("it is not a JSON object")
    if missing := [name for name in _MOONCAKE_FIELDS if name not in record]:
        raise ValueError(f"it has no {missing[0]}")
    at, ids = record["timestamp"], record.get("hash_ids", [])
    if type(at) not in (int, float) or not math.isfinite(at):
        raise ValueError(f"timestamp must be a number of milliseconds, not {at!r}")
    if not isinstance(ids, list) or any(type(one) is not int for one in ids):
        raise ValueError("hash_ids must be a list of integers")
    prompt, output = (_count(name, record[name]) for name in _MOONCAKE_FIELDS[1:])
    # A cache never supplies the last token.
    reusable = ids[: (prompt - 1) // TRACE_BLOCK_TOKENS]
    return Arrival(at / 1000, prompt, output, tuple(one & _KEY_MASK for one in reusable))


def _azure_parser(path: Path, header: str) -> Callable[[str], Arrival]:
    names = [name.strip().strip('"') for name in header.split(",")]
    if missing := [name for name in _AZURE_COLUMNS if name not in names]:
        raise SetupError(
            f"the trace {path} is neither JSON lines with {', '.join(_MOONCAKE_FIELDS)}, nor CSV with the "
            f"columns {', '.join(_AZURE_COLUMNS)}: its first line lacks {missing[0]}"
        )

    def parse(line: str) -> Arrival:
        cells = next(csv.reader([line]))
        if len(cells) != len(names):
            raise ValueError(f"it has {len(cells)} columns, not {len(names)}")
        row = dict(zip(names, cells, strict=True))
        try:
            at = datetime.fromisoformat(row["TIMESTAMP"].strip())
        except ValueError:
            raise ValueError(f"TIMESTAMP must be a date and time, not {row['TIMESTAMP']!r}") from None
        prompt, output = (_count(name, row[name]) for name in _AZURE_COLUMNS[1:])
        return Arrival(at.replace(tzinfo=at.tzinfo or UTC).timestamp(), prompt, output)

    return parse
