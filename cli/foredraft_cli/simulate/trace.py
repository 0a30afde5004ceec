"""Reads request traces: Mooncake's JSON lines, and Azure's CSV."""

import csv
import io
import json
import math
import random
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import charset_normalizer

from foredraft.errors import SetupError
from foredraft_cli.simulate.trace_values import Dates, read_number, read_tokens

TRACE_BLOCK_TOKENS = 512
_AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_MOONCAKE_FIELDS = ("timestamp", "input_length", "output_length")
_DELIMITERS = ",;\t|"
_JSON_KEY = re.compile(r'"(timestamp|input_length|output_length|hash_ids)"\s*:')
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
    """In order of time, from 0."""
    try:
        text = charset_normalizer.from_path(path).best()
    except OSError as error:
        raise SetupError(f"cannot read the trace {path}: {error.strerror}") from error
    if text is None:
        raise SetupError(f"the trace {path} is not text: export it as CSV")
    lines = io.StringIO(str(text), newline=None).readlines()
    try:
        arrivals = _read_lines(lines)
    except _BadLineError as error:
        raise SetupError(f"{path}, {error}") from error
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


class _BadLineError(Exception):
    def __init__(self, number: int, cause: object) -> None:
        super().__init__(f"line {number}: {str(cause)[:300]}")


@contextmanager
def _on_line(number: int) -> Iterator[None]:
    try:
        yield
    except (ValueError, OverflowError, RecursionError, csv.Error) as error:
        raise _BadLineError(number, error) from error


def _plain(name: str) -> str:
    """Without what varies in a column's name: letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name).casefold()


def _read_lines(lines: list[str]) -> list[Arrival]:
    """Lines above the first JSON object or the header are a title."""
    nearest = (0, 0, _AZURE_COLUMNS[0])
    for index, line in enumerate(lines):
        # A record that was cut short must not pass for a title.
        if line.lstrip().startswith(("{", "[{")) or _JSON_KEY.search(line):
            return list(_read_mooncake(lines, index))
        missing = [name for name in _AZURE_COLUMNS if _plain(name) not in _plain(line)]
        if not missing and any(mark in line for mark in _DELIMITERS):
            return list(_read_azure(lines, index))
        if line.strip() and (found := len(_AZURE_COLUMNS) - len(missing) + 1) > nearest[0]:
            nearest = (found, index + 1, missing[0] if missing else "commas, semicolons or tabs")
    if nearest[0]:
        raise _BadLineError(
            nearest[1],
            f"it lacks {nearest[2]}. A trace is CSV with the columns {', '.join(_AZURE_COLUMNS)}, "
            f"or JSON lines with {', '.join(_MOONCAKE_FIELDS)}",
        )
    return []


def _read_mooncake(lines: list[str], start: int) -> Iterator[Arrival]:
    for number, line in enumerate(lines[start:], start + 1):
        if line.strip():
            with _on_line(number):
                yield _parse_mooncake(line)


def _hash_id(value: object) -> int:
    # A larger float has lost the digits that tell blocks apart.
    if type(value) is float and value.is_integer() and abs(value) < 2**53:
        return int(value)
    if type(value) is int or (isinstance(value, str) and value.isdecimal()):
        return int(value)
    raise ValueError(f"hash_ids must be a list of integers, and holds {value!r}")


def _parse_mooncake(line: str) -> Arrival:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error.msg}): write one whole request on each line") from error
    if not isinstance(record, dict):
        raise ValueError("it is not a JSON object: write one request on each line")
    fields = {_plain(name): value for name, value in record.items()}
    if missing := [name for name in _MOONCAKE_FIELDS if _plain(name) not in fields]:
        raise ValueError(f"it has no {missing[0]}")
    at = float(read_number("timestamp", fields["timestamp"], "a number of milliseconds"))
    if not math.isfinite(at):
        raise ValueError(f"timestamp {fields['timestamp']!r} is too large")
    if not isinstance(ids := fields.get(_plain("hash_ids"), []), list):
        raise ValueError(f"hash_ids must be a list of integers, not {ids!r}")
    prompt, output = (read_tokens(name, fields[_plain(name)]) for name in _MOONCAKE_FIELDS[1:])
    blocks = tuple(_hash_id(one) & _KEY_MASK for one in ids)
    # A cache never supplies the last token.
    return Arrival(at / 1000, prompt, output, blocks[: (prompt - 1) // TRACE_BLOCK_TOKENS])


def _rows(lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the number of its first line."""
    # Strict, or an open quote would swallow the rows after it.
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        with _on_line(number := start + reader.line_num + 1):
            row = next(reader, None)
        if row is None:
            return
        if any(cells := [cell.strip() for cell in row]):
            yield number, cells


def _read_azure(lines: list[str], start: int) -> Iterator[Arrival]:
    with _on_line(start + 1):
        delimiter = csv.Sniffer().sniff(lines[start].replace('"', ""), _DELIMITERS).delimiter
        (_, header), *rows = _rows(lines, start, delimiter)
        names = [_plain(name) for name in header]
        for name in _AZURE_COLUMNS:
            if (count := names.count(_plain(name))) != 1:
                raise ValueError(f"the header must have one column named {name}, and has {count}")
    when, prompt, output = (names.index(_plain(name)) for name in _AZURE_COLUMNS)
    # Sorting a sheet can move its header down among the requests.
    for number, line in enumerate(lines[:start], 1):
        cells = [cell.strip(' "\n') for cell in line.split(delimiter)]
        if len(cells) == len(names) and cells[prompt][:1].isdecimal() and cells[output][:1].isdecimal():
            raise _BadLineError(number, f"it is a request above the header: move line {start + 1} to the top")
    dates = Dates(_AZURE_COLUMNS[0], (cells[when] for _, cells in rows if len(cells) == len(names)))
    for number, cells in rows:
        # Files that were joined repeat the header.
        if cells == header:
            continue
        with _on_line(number):
            if len(cells) != len(names):
                raise ValueError(f"it has {len(cells)} columns, not {len(names)}")
            yield Arrival(
                dates.seconds(cells[when]),
                read_tokens(_AZURE_COLUMNS[1], cells[prompt]),
                read_tokens(_AZURE_COLUMNS[2], cells[output]),
            )
