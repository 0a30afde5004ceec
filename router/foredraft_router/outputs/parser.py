"""Takes an answer apart. It goes a character at a time, so that how the text is cut cannot matter."""

import hashlib
import string
from collections.abc import Callable
from dataclasses import dataclass, field

from foredraft_proto.v1 import generation_pb2
from foredraft_router.outputs.call_scanner import CallScanner
from foredraft_router.outputs.formats import CLOSER, OPENER, QUOTE, THINKING, Reasoning, ReplyStyle
from foredraft_router.outputs.function_tags import FunctionTagScanner
from foredraft_router.outputs.gemma_calls import GemmaScanner
from foredraft_router.outputs.scanner import Scanner

_SCANNERS: dict[str, type[Scanner]] = {
    "json": CallScanner,
    "function_tags": FunctionTagScanner,
    "gemma": GemmaScanner,
}
_WITHOUT_MARKERS = dict.fromkeys(map(ord, (OPENER, CLOSER, QUOTE)))
_BETWEEN_CALLS = "[],;"
_ID_LETTERS = string.ascii_letters + string.digits


def short_id(source: bytes) -> str:
    """Nine letters and digits, which is all that Mistral's templates accept."""
    return "".join(_ID_LETTERS[byte % len(_ID_LETTERS)] for byte in hashlib.sha256(source).digest()[:9])


def call_id(source: bytes, index: int) -> str:
    return short_id(source + str(index).encode())


@dataclass(slots=True)
class Delta:
    text: str = ""
    reasoning: str = ""
    tool_calls: list[generation_pb2.ToolCallDelta] = field(default_factory=list)


def add_arguments(delta: Delta, index: int, arguments: str) -> None:
    calls = delta.tool_calls
    if arguments:
        if not calls or calls[-1].index != index:
            calls.append(generation_pb2.ToolCallDelta(index=index))
        calls[-1].arguments += arguments


class ReplyParser:
    """Each state is a method that takes the next character."""

    def __init__(self, style: ReplyStyle, id_source: bytes) -> None:
        """Calls get their ids from `id_source`, so that a resumed answer has the same ones."""
        self.calls = 0
        # Whether the answer has all the calls that it may have.
        self.is_full = False
        self._style = style
        self._id_source = id_source
        self._delta = Delta()
        # What may be the start of a marker, and the white space before it.
        self._held = self._space = ""
        # What may be the start of a call, or of a marker after one.
        self._lead = ""
        self._thinking = thinking = THINKING[style.thinking]
        self._scanner = _SCANNERS[style.tools.syntax if style.tools else "json"](style)
        # What to feed for each control token that means something here.
        self.markers: dict[str, str] = {}
        if style.reasoning != Reasoning.NONE:
            self.markers |= {thinking.opener: thinking.opener, thinking.closer: thinking.closer}
        if tools := style.tools:
            self.markers |= {tools.opener: OPENER, tools.closer: CLOSER, tools.quote: QUOTE}
        self._announced = self._marked = self._has_reasoning = False
        self._state: Callable[[str], None] = {
            Reasoning.NONE: self._at_start,
            Reasoning.POSSIBLE: self._before_reasoning,
            Reasoning.BEGUN: self._in_reasoning,
        }[style.reasoning]

    @property
    def is_reasoning(self) -> bool:
        return self._state == self._in_reasoning

    @property
    def awaits_text(self) -> bool:
        return self._state in (self._in_reasoning, self._after_reasoning)

    def feed(self, text: str, *, final: bool = False) -> Delta:
        self._replay(text)
        if final:
            self._finish()
        delta, self._delta = self._delta, Delta()
        return delta

    def _replay(self, text: str) -> None:
        for character in text:
            if not self.is_full:
                self._state(character)

    def _go(self, state: Callable[[str], None], *, again: str = "") -> None:
        """Drops what is held, and reads `again` in the new state."""
        self._state, self._held, self._space, self._lead = state, "", "", ""
        self._replay(again)

    def _finish(self) -> None:
        if self._state == self._before_reasoning:
            self._go(self._at_start, again=self._held)
        if self._state == self._in_reasoning:
            self._delta.reasoning += self._space + self._held if self._held else ""
        elif self._state == self._in_call:
            self._say("" if self._announced else self._space + self._held + self._scanner.raw)
        elif self._state == self._between_calls and self.calls:
            self._say(self._lead)
        elif self._state != self._after_reasoning:
            self._say(self._space + self._held + self._lead)

    def _say(self, text: str) -> None:
        self._delta.text += text.translate(_WITHOUT_MARKERS)

    def _watch_for(self, character: str, *markers: str) -> str | None:
        """Returns None at a marker's end, and otherwise the text that can no longer lead up to one."""
        self._held += character
        passed = ""
        while not any(marker.startswith(self._held) for marker in markers):
            first, self._held = self._held[0], self._held[1:]
            self._space += first
            if not first.isspace():
                passed, self._space = passed + self._space, ""
        return None if self._held in markers else passed

    def _before_reasoning(self, character: str) -> None:
        self._held += character
        opening = self._thinking.opener + self._thinking.label
        if self._held.lstrip() == opening:
            self._go(self._in_reasoning)
        elif not opening.startswith(self._held.lstrip()):
            self._go(self._at_start, again=self._held)

    def _in_reasoning(self, character: str) -> None:
        passed = self._watch_for(character.translate(_WITHOUT_MARKERS), self._thinking.closer)
        if passed is None:
            self._go(self._after_reasoning)
        elif passed:
            self._delta.reasoning += passed if self._has_reasoning else passed.lstrip()
            self._has_reasoning = True

    def _after_reasoning(self, character: str) -> None:
        """Drops the blank line that follows it."""
        if character != "\n":
            self._go(self._at_start, again=character)
        elif self._held:
            self._go(self._at_start)
        else:
            self._held = character

    def _at_start(self, character: str) -> None:
        tools = self._style.tools
        if tools and tools.bare and not tools.listed and character == "{":
            self._begin_call()
        elif tools and tools.bare and tools.listed and character == "[" and not self._style.constrained_text:
            self._state, self._held = self._between_calls, character
        elif tools and character.isspace():
            self._space += character
        else:
            self._state = self._in_text
            self._in_text(character)

    def _in_text(self, character: str) -> None:
        tools = self._style.tools
        if not tools:
            self._say(character)
            return
        openers = (tools.opener, tools.alias or tools.opener)
        passed = None if character == OPENER else self._watch_for(character, *openers)
        if passed is None:
            if character == OPENER and self._held:
                self._say(self._space + self._held)
                self._space = self._held = ""
            self._state, self._marked = self._between_calls, True
        elif passed:
            self._say(passed)
            if self._style.constrained_text and not self.calls:
                self._say(self._space + self._held)
                self._go(self._say)

    def _between_calls(self, character: str) -> None:
        """What it holds is text after all, should no call follow."""
        tools = self._style.tools
        assert tools
        if not self._lead and (character.isspace() or character in _BETWEEN_CALLS + OPENER + CLOSER):
            self._held += "" if self.calls else character
            return
        self._lead += character
        # After a call, markers are dropped, and anything else is text.
        markers = (tools.opener, tools.closer) if self.calls else ()
        if self._lead == self._scanner.lead:
            self._begin_call()
        elif self._lead in markers:
            self._go(self._between_calls)
        elif not any(marker.startswith(self._lead) for marker in (self._scanner.lead, *markers)):
            self._say("" if self.calls else self._space + self._held)
            self._go(self._in_text, again=self._lead)

    def _begin_call(self) -> None:
        self._state, self._scanner, self._announced = self._in_call, type(self._scanner)(self._style), False

    def _in_call(self, character: str) -> None:
        scanner = self._scanner
        if character not in (OPENER, CLOSER):
            scanner.feed(character)
        # Without a marker, only a tool's name tells a call from an answer in JSON.
        named = scanner.name in self._style.tool_names or (scanner.name is not None and self._marked)
        if named and not self._announced:
            self._delta.tool_calls.append(
                generation_pb2.ToolCallDelta(
                    index=self.calls, id=call_id(self._id_source, self.calls), name=scanner.name or ""
                )
            )
            self._announced, self.calls = True, self.calls + 1
        if self._announced:
            add_arguments(self._delta, self.calls - 1, scanner.take_arguments())
            if scanner.closed:
                self._go(self._between_calls)
                self.is_full = self.calls == self._style.max_calls
        elif scanner.closed or scanner.name is not None or (not self._marked and scanner.has_other_key):
            self._say(self._space + self._held + scanner.raw)
            self._go(self._say if self._style.constrained_text else self._in_text)
