"""A request's place in its grammar, and the tokens allowed after any draft of what follows."""

from collections.abc import Callable, Sequence

from llguidance import LLMatcher

from foredraft.errors import InvalidRequestError
from foredraft.grammars import grammar_error
from foredraft_engine.sampling import Transcript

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
    """It follows the transcript, so only committed tokens advance it. Drafts are rolled back."""

    def __init__(self, make_matcher: Callable[[], LLMatcher], transcript: Transcript) -> None:
        self._make_matcher = make_matcher
        self._transcript = transcript
        self._masks: dict[Path, bytes] = {}
        self._restart()
        if self._matcher.is_error():
            raise InvalidRequestError("resume holds tokens that the output format forbids", field="resume")
        self.check()

    def check(self) -> None:
        """Raises if there is no next token, because the grammar is too costly or leads nowhere."""
        if not self._mask(()):
            raise grammar_error(self._matcher.get_error() or "it allows no token here", None)

    def mask(self, path: Path) -> bytes:
        """The tokens allowed after a path of allowed tokens. Empty if that cannot be worked out."""
        mask = self._mask(path)
        if self._matcher.is_error():
            # An error is final, and one in a mere draft must not end the request.
            self._restart()
        return mask

    def _restart(self) -> None:
        transcript = self._transcript
        self._matcher = self._make_matcher()
        self._matcher.consume_tokens(transcript.tokens[transcript.prompt_length :])
        # The matcher has consumed this many of the transcript's tokens, and then these.
        self._committed, self._ahead = len(transcript.tokens), list[int]()

    def _mask(self, path: Path) -> bytes:
        tokens = self._transcript.tokens
        if len(tokens) > self._committed:
            self._move_to(tokens[self._committed :])
            self._committed, self._ahead, self._masks = len(tokens), [], {}
        if path not in self._masks:
            self._move_to(path)
            mask = self._matcher.compute_bitmask()
            self._masks[path] = b"" if self._matcher.is_error() or not mask.strip(b"\0") else mask
        return self._masks[path]

    def _move_to(self, path: Sequence[int]) -> None:
        pairs = enumerate(zip(self._ahead, path, strict=False))
        shared = next((at for at, (one, other) in pairs if one != other), min(len(self._ahead), len(path)))
        if shared < len(self._ahead):
            self._matcher.rollback(len(self._ahead) - shared)
        if shared < len(path):
            self._matcher.consume_tokens(list(path[shared:]))
        self._ahead = list(path)
