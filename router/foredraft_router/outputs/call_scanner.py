"""Reads one tool call, a JSON object, a character at a time."""

import json
from contextlib import suppress
from typing import ClassVar

from foredraft_router.outputs.formats import ReplyStyle

_ARGUMENT_KEYS = ("arguments", "parameters")


def _string(literal: str) -> str | None:
    with suppress(ValueError):
        value = json.loads(literal, strict=False)
        # An escape can spell half a character.
        return value.encode(errors="replace").decode() if isinstance(value, str) else None
    return None


class CallScanner:
    """It follows only strings and nesting, so arguments stream as they come, valid or not."""

    lead: ClassVar[str] = "{"

    def __init__(self, style: ReplyStyle) -> None:
        self.name: str | None = None
        self.closed = False
        self._raw = [self.lead]
        self._depth = 1
        self._in_string = self._escaped = False
        # The member under way: its key once that is whole, and the rest.
        self._key: str | None = None
        self._member: list[str] = []
        self._streaming = self._has_arguments = False
        self._arguments: list[str] = []

    @property
    def raw(self) -> str:
        return "".join(self._raw)

    @property
    def has_other_key(self) -> bool:
        """Whether the member under way has a key that no call has."""
        return self._key not in (None, "name", "type", *_ARGUMENT_KEYS)

    def take_arguments(self) -> str:
        """Returns what has come of them since the last call."""
        taken, self._arguments = "".join(self._arguments), []
        return taken

    def feed(self, character: str) -> None:
        self._raw.append(character)
        if self._in_string:
            self._in_string = self._escaped or character != '"'
            self._escaped = not self._escaped and character == "\\"
        elif character in "{[":
            self._depth += 1
            if self._depth == 2 and self._key in _ARGUMENT_KEYS and not self._has_arguments:
                self._streaming = self._has_arguments = True
        elif self._depth == 1 and character in ",}]":
            self._end_member()
            self.closed = character != ","
            if self.closed and not self._has_arguments:
                self._arguments.append("{}")
            return
        elif self._depth == 1 and character == ":" and self._key is None:
            self._key, self._member = _string("".join(self._member)) or "", []
            return
        else:
            self._depth -= character in "}]"
            self._in_string = character == '"'
        (self._arguments if self._streaming else self._member).append(character)
        self._streaming &= self._depth > 1

    def _end_member(self) -> None:
        value = _string("".join(self._member))
        if self._key == "name" and self.name is None:
            self.name = value or None
        elif self._key in _ARGUMENT_KEYS and value and not self._has_arguments:
            # Some models put the object in a string.
            self._has_arguments = True
            self._arguments.append(value)
        self._key, self._member = None, []
