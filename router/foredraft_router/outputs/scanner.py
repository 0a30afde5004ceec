"""What the parser needs of the reader of one call, and a base for calls that are not JSON."""

import json
from collections.abc import Generator
from typing import ClassVar, Protocol, TypeVar

from foredraft_router.outputs.formats import ReplyStyle

_Result = TypeVar("_Result")
# Each `yield` takes the next character.
Reader = Generator[None, str, _Result]


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


class Scanner(Protocol):
    """It is fed what follows `lead`, and gives the arguments as JSON."""

    lead: ClassVar[str]
    name: str | None
    closed: bool

    def __init__(self, style: ReplyStyle) -> None: ...

    @property
    def raw(self) -> str: ...

    @property
    def has_other_key(self) -> bool: ...

    def take_arguments(self) -> str: ...

    def feed(self, character: str) -> None: ...


class TranslatingScanner:
    """A subclass's `_read` sets `name`, and passes the arguments to `_write` as it translates them."""

    lead: ClassVar[str]
    has_other_key = False

    def __init__(self, style: ReplyStyle) -> None:
        self.name: str | None = None
        self.closed = False
        self._style = style
        self._raw = [self.lead]
        self._arguments: list[str] = []
        self._write = self._arguments.append
        self._reader = self._read()
        next(self._reader)

    @property
    def raw(self) -> str:
        return "".join(self._raw)

    def take_arguments(self) -> str:
        taken = "".join(self._arguments)
        self._arguments.clear()
        return taken

    def feed(self, character: str) -> None:
        self._raw.append(character)
        try:
            self._reader.send(character)
        except StopIteration:
            self.closed = True

    def _read(self) -> Reader[None]:
        raise NotImplementedError

    def _read_name(self, end: str) -> Reader[None]:
        """Leaves `name` unset if this is no call after all."""
        name = ""
        while (character := (yield)).isalnum() or character in "_.-:":
            name += character
        self.name = name if name and character == end else None

    def _copy_json_string(self) -> Reader[None]:
        """After its opening quote."""
        self._write('"')
        escaped = False
        while (character := (yield)) != '"' or escaped:
            self._write(character if not "\ud800" <= character <= "\udfff" else "")
            escaped = not escaped and character == "\\"
        self._write('"')
