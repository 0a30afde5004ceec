"""Reads `<function=NAME><parameter=KEY>value</parameter></function>`. The tool's schema types the values."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from foredraft_router.outputs.scanner import Reader, TranslatingScanner, as_json

PARAMETER, END_PARAMETER, END_FUNCTION = "<parameter=", "</parameter>", "</function>"
ANNOTATIONS = frozenset(("title", "description", "default", "examples", "$comment", "$schema"))
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
# Templates write these as Python does.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def is_free_text(schema: Any) -> bool:
    """Whether any string fits, and nothing else but perhaps null."""
    if not isinstance(schema, dict):
        return False
    rules = {key: value for key, value in schema.items() if key not in ANNOTATIONS}
    text, null = {"type": "string"}, {"type": "null"}
    return rules in (text, {"type": ["string", "null"]}, {"anyOf": [text, null]})


def text_choices(schema: Any) -> list[str]:
    """The strings of a plain enum, if each can be written without quotes."""
    if not isinstance(schema, dict) or not schema.keys() <= ANNOTATIONS | {"type", "enum"}:
        return []
    choices = schema.get("enum")
    if schema.get("type", "string") != "string" or not isinstance(choices, list):
        return []
    return choices if all(isinstance(one, str) and one.isprintable() for one in choices) else []


def _alternatives(schema: Any, root: Any) -> list[dict[str, Any]]:
    """The schema, and all that it refers to or combines."""
    found: dict[int, dict[str, Any]] = {}
    waiting = [schema]
    while waiting:
        if not isinstance(one := waiting.pop(), dict) or id(one) in found:
            continue
        found[id(one)] = one
        for keyword in ("anyOf", "oneOf", "allOf"):
            waiting += one[keyword] if isinstance(one.get(keyword), list) else []
        if isinstance(one.get("$ref"), str):
            target = root
            for step in unquote(one["$ref"]).split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            waiting.append(target)
    return list(found.values())


def _types(schema: Any, root: Any) -> set[str]:
    """Empty if the schema does not say."""
    types: set[str] = set()
    for one in _alternatives(schema, root):
        named = one.get("type", [])
        types.update(map(str, named if isinstance(named, list) else [named]))
        values = (
            one["enum"] if isinstance(one.get("enum"), list) else [one["const"]] if "const" in one else []
        )
        types.update(_TYPE_NAMES[type(value)] for value in values)
    return types | ({"integer"} if "number" in types else set())


def _typed(text: str, types: set[str]) -> str:
    """A value that is not of the schema's type stays a string, for the caller to judge."""
    spelled = _PYTHON_WORDS.get(text.strip(), text.strip())
    with suppress(ValueError, RecursionError):
        value = json.loads(spelled)
        # Python reads NaN, which is not JSON.
        json.dumps(value, allow_nan=False)
        if not isinstance(value, str) and ("string" not in types or _TYPE_NAMES[type(value)] in types):
            return spelled
    return as_json(text)


class FunctionTagScanner(TranslatingScanner):
    lead = "<function="

    def _read(self) -> Reader[None]:
        yield from self._read_name(">")
        if self.name is None:
            return
        root = json.loads(dict(self._style.schemas).get(self.name) or "{}")
        properties: dict[str, Any] = {}
        for one in _alternatives(root, root):
            properties |= one["properties"] if isinstance(one.get("properties"), dict) else {}
        while (character := (yield)).isspace():
            pass
        if character == "{":
            # How a grammar writes arguments that are not a fixed list of properties.
            self._write(character)
            yield from self._read_until(END_FUNCTION, self._write)
            return
        self._write("{")
        seen, separator = character, ""
        while not seen.endswith(END_FUNCTION):
            seen = seen[-len(END_FUNCTION) :] + (yield)
            if seen.endswith(PARAMETER):
                key = ""
                while (character := (yield)) != ">":
                    key += character
                self._write(f"{separator}{as_json(key)}: ")
                yield from self._read_value(properties.get(key), root)
                seen, separator = "", ", "
        self._write("}")

    def _read_value(self, schema: Any, root: Any) -> Reader[None]:
        types = _types(schema, root)
        if self._style.constrained_calls and not is_free_text(schema) and not text_choices(schema):
            yield from self._read_until(END_PARAMETER, self._write)
        elif types == {"string"}:
            self._write('"')
            yield from self._read_until(END_PARAMETER, lambda text: self._write(as_json(text)[1:-1]))
            self._write('"')
        else:
            parts: list[str] = []
            yield from self._read_until(END_PARAMETER, parts.append)
            self._write(_typed("".join(parts), types))

    def _read_until(self, tag: str, take: Callable[[str], None]) -> Reader[None]:
        """The line breaks that set a value off from its tags are not part of it."""
        # Under a grammar a value may quote the tag, so only one at the start of a line ends it.
        ends = (f"\n{tag}",) if self._style.constrained_calls else (f"\n{tag}", tag)
        held = (yield).removeprefix("\n")
        while True:
            while not any(end.startswith(held) for end in ends):
                take(held[0])
                held = held[1:]
            if held in ends:
                return
            held += yield
