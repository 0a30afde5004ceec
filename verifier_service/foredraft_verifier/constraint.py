"""A request's place in its grammar, and the tokens allowed after any draft of what follows."""

from __future__ import annotations

from typing import TYPE_CHECKING

from foredraft.errors import InvalidRequestError, grammar_error
from foredraft_engine.sampling import Transcript

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Uncommitted tokens after the transcript.
Path = tuple[int, ...]


def allows(mask: bytes, token: int) -> bool:
    return bool(mask[token >> 3] >> (token & 7) & 1)


def only_token(mask: bytes) -> int | None:
    """The token that a mask forces, if it allows just one."""
    rest = mask.lstrip(b"\0")
    if not rest or rest[0].bit_count() > 1 or rest.count(0) < len(rest) - 1:
        return None
    return (len(mask) - len(rest)) * 8 + rest[0].bit_length() - 1


class Constraint:
    """It follows the transcript, so only committed tokens advance it.

    Each path gets a copy of its parent's matcher. Rolling one matcher back would be cheaper, but llguidance
    can then answer with the mask of the branch that it left.
    """

    def __init__(self, matcher: LLMatcher, transcript: Transcript) -> None:
        matcher.consume_tokens(transcript.tokens[transcript.prompt_length :])
        if matcher.is_error():
            raise InvalidRequestError("resume holds tokens that the output format forbids", field="resume")
        self._transcript = transcript
        self._committed = len(transcript.tokens)
        self._places: dict[Path, tuple[LLMatcher, bytes]] = {(): _masked(matcher)}
        self.check()

    def check(self) -> None:
        """Raises if there is no next token, because the grammar is too costly or leads nowhere."""
        if not self.mask(()):
            raise grammar_error(self._places[()][0].get_error() or "it allows no token here", None)

    def mask(self, path: Path) -> bytes:
        """The tokens allowed after a path of allowed tokens. Empty if that cannot be worked out."""
        tokens = self._transcript.tokens
        if len(tokens) > self._committed:
            self._places = {(): self._place(tuple(tokens[self._committed :]))}
            self._committed = len(tokens)
        return self._place(path)[1]

    def _place(self, path: Path) -> tuple[LLMatcher, bytes]:
        if path not in self._places:
            matcher = self._place(path[:-1])[0].deep_copy()
            matcher.consume_token(path[-1])
            self._places[path] = _masked(matcher)
        return self._places[path]


def _masked(matcher: LLMatcher) -> tuple[LLMatcher, bytes]:
    mask = matcher.compute_bitmask()
    return matcher, b"" if matcher.is_error() or not mask.strip(b"\0") else mask
