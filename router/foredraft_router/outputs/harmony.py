"""Takes apart an answer in Harmony, gpt-oss's format: messages whose headers name a channel or a tool."""

import re

from foredraft_proto.v1 import generation_pb2
from foredraft_router.outputs.formats import Reasoning, ReplyStyle
from foredraft_router.outputs.parser import Delta, add_arguments, call_id

CONTROLS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>")
_MARKERS = {spelling: chr(0xD803 + index) for index, spelling in enumerate(CONTROLS)}
_START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END, _CALL, _RETURN = _MARKERS.values()
_RECIPIENT = re.compile(r"\bto=(functions\.)?(\S+)")


class HarmonyParser:
    """The prompt ends inside the first header, unless it continues a message."""

    markers = _MARKERS

    def __init__(self, style: ReplyStyle, id_source: bytes) -> None:
        self.calls = 0
        self.is_full = False
        self._style = style
        self._id_source = id_source
        self._part = "text" if style.reasoning == Reasoning.NONE else "header"
        self._header: list[str] = []
        self._written: set[str] = set()
        self._gap = ""

    @property
    def is_reasoning(self) -> bool:
        return self._part == "reasoning"

    @property
    def awaits_text(self) -> bool:
        return self._part in ("header", "reasoning")

    def feed(self, text: str, *, final: bool = False) -> Delta:
        delta = Delta()
        for character in text:
            if not self.is_full:
                self._take(character, delta)
        if final and self._part == "call" and "call" not in self._written:
            self._add("{}", delta)
        return delta

    def _take(self, character: str, delta: Delta) -> None:
        if character in (_CALL, _RETURN) or (character == _END and self._part == "call"):
            if self._part == "call" and "call" not in self._written:
                self._add("{}", delta)
            self.is_full = True
        elif character in (_START, _END) or (character == _CHANNEL and self._part != "header"):
            self.is_full = self._part == "call"
            self._part, self._header = "header", []
        elif self._part != "header":
            self._add("" if character in _MARKERS.values() else character, delta)
        elif character == _MESSAGE:
            self._begin_message("".join(self._header), delta)
        else:
            self._header.append(" " if character in (_CHANNEL, _CONSTRAIN) else character)

    def _begin_message(self, header: str, delta: Delta) -> None:
        recipient = _RECIPIENT.search(header)
        if recipient and self._style.tools and (recipient[1] or recipient[2] in self._style.tool_names):
            self._part, self.calls = "call", 1
            call = generation_pb2.ToolCallDelta(index=0, id=call_id(self._id_source, 0), name=recipient[2])
            delta.tool_calls.append(call)
        else:
            # A message for a tool that nobody offered is not meant for the user either.
            self._part = "reasoning" if recipient or "analysis" in header.split() else "text"
        self._gap = "\n" if self._part in self._written else ""

    def _add(self, text: str, delta: Delta) -> None:
        if not text:
            return
        text, self._gap = self._gap + text, ""
        self._written.add(self._part)
        if self._part == "call":
            add_arguments(delta, 0, text)
        elif self._part == "reasoning":
            delta.reasoning += text
        else:
            delta.text += text
