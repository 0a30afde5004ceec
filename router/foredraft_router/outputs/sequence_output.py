"""Detokenizes one sequence and finds its end. It goes a token at a time, so step sizes cannot matter."""

import codecs
import functools
from collections.abc import Iterable, Mapping

from foredraft_proto.v1 import generation_pb2
from foredraft_router.inputs.validation import ValidatedRequest
from foredraft_router.outputs.formats import PLAIN
from foredraft_router.outputs.harmony import HarmonyParser
from foredraft_router.outputs.parser import Delta, ReplyParser
from foredraft_router.outputs.token_text import TokenText

# A UTF-8 character has at most this many bytes before its last.
_CONTEXT_TOKENS = 3
# While stop strings are matched, a control token that one of them spells is a lone surrogate from here on.
_FIRST_PLACEHOLDER = 0xD810


@functools.lru_cache(64)
def _with_placeholders(
    stops: tuple[str, ...], token_text: TokenText
) -> tuple[Mapping[str, str], Mapping[str, str]]:
    """Returns each such token's placeholder, and the stop string for each text that is looked for."""
    placeholders: dict[str, str] = {}
    patterns = {stop: stop for stop in stops}
    for stop in stops:
        pattern = stop
        for spelling in token_text.control_spellings:
            if spelling in pattern:
                placeholder = placeholders.setdefault(spelling, chr(_FIRST_PLACEHOLDER + len(placeholders)))
                pattern = pattern.replace(spelling, placeholder)
        patterns[pattern] = stop
    return placeholders, patterns


class SequenceOutput:
    def __init__(self, request: ValidatedRequest, token_text: TokenText, index: int = 0) -> None:
        self.token_ids: list[int] = []
        self.max_tokens = request.max_tokens
        self.finish_reason = generation_pb2.FINISH_REASON_UNSPECIFIED
        self.stop_string = ""
        self.reasoning_tokens = 0
        self._request = request
        self._token_text = token_text
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # The prompt may end inside a character, but a grammar starts afresh.
        if not request.grammar:
            self._decoder.decode(b"".join(map(token_text.bytes_of, request.prompt[-_CONTEXT_TOKENS:])))
        self._held = ""
        id_source = f"{request.params_of(index).seed} {len(request.prompt)} ".encode()
        parser = HarmonyParser if request.style.thinking == "harmony" else ReplyParser
        self._parser = None if request.style == PLAIN else parser(request.style, id_source)
        # Control tokens add no text, but some mean something to the parser.
        self._markers = self._parser.markers if self._parser else {}
        self._placeholders, self._stops = _with_placeholders(tuple(request.stop), token_text)
        self._without_placeholders = {
            ord(placeholder): self._control_text(spelling)
            for spelling, placeholder in self._placeholders.items()
        }

    def extend(self, tokens: Iterable[int], deltas: list[Delta]) -> int:
        """Takes tokens up to the sequence's end, appends a delta for each, and returns how many."""
        before = len(deltas)
        for token in tokens:
            deltas.append(self.add(token))
            if self.finish_reason:
                break
        return len(deltas) - before

    def add(self, token: int) -> Delta:
        """Takes the next token, and returns what is now certain."""
        text = self._add_text(token)
        if self._placeholders:
            text = text.translate(self._without_placeholders)
        if not self._parser:
            return Delta(text)
        delta = self._parser.feed(text, final=bool(self.finish_reason))
        self.reasoning_tokens += self._parser.is_reasoning
        ended = self.finish_reason == generation_pb2.FINISH_REASON_STOP and not self.stop_string
        if self._parser.is_full or (ended and self._parser.calls):
            self.finish_reason = (
                generation_pb2.FINISH_REASON_TOOL_CALLS
                if self._parser.calls
                else generation_pb2.FINISH_REASON_STOP
            )
        return delta

    def _control_text(self, spelling: str) -> str:
        return self._markers.get(spelling, "" if self._request.skip_special_tokens else spelling)

    def _add_text(self, token: int) -> str:
        request = self._request
        self.token_ids.append(token)
        is_end_token = token in request.params.end_token_ids
        if is_end_token:
            self.finish_reason = generation_pb2.FINISH_REASON_STOP
        elif len(self.token_ids) == self.max_tokens:
            self.finish_reason = generation_pb2.FINISH_REASON_LENGTH
        added = b"" if is_end_token else self._token_text.bytes_of(token)
        text = self._held + self._decoder.decode(added, final=bool(self.finish_reason))
        if not added and not is_end_token and (spelling := self._token_text.label(token)):
            text += self._placeholders.get(spelling) or self._control_text(spelling)

        if self._parser and self._parser.awaits_text:
            # Stop strings are meant for the answer, not for the reasoning.
            self._held = ""
            return text
        if not self._stops:
            return text
        if len(self.token_ids) > request.params.min_tokens and (found := self._find_stop(text)):
            end, start = found
            self.finish_reason, self.stop_string = (
                generation_pb2.FINISH_REASON_STOP,
                self._stops[text[start:end]],
            )
            return text[:start] + (self.stop_string if request.include_stop_string else "")
        certain = len(text) if self.finish_reason else self._find_unfinished_stop(text)
        self._held = text[certain:]
        return text[:certain]

    def _find_stop(self, text: str) -> tuple[int, int] | None:
        """Returns the end and the start of the stop string that ends first in the new text."""
        matches = [
            (start + len(stop), start)
            for stop in self._stops
            if (start := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        return min(matches, default=None)

    def _find_unfinished_stop(self, text: str) -> int:
        for start in range(len(text)):
            tail = text[start:]
            if any(len(stop) > len(tail) and stop.startswith(tail) for stop in self._stops):
                return start
        return len(text)
