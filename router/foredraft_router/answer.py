"""One choice's text and ending, worked out a token at a time so that step sizes cannot matter."""

import codecs

from foredraft_proto.v1 import generation_pb2
from foredraft_router.job import Job
from foredraft_router.token_text import TokenText

# A UTF-8 character has at most this many bytes before its last.
_CONTEXT_TOKENS = 3


class Answer:
    def __init__(self, job: Job, token_text: TokenText) -> None:
        self.token_ids: list[int] = []
        self.max_tokens = job.max_tokens
        self.finish_reason = generation_pb2.FINISH_REASON_UNSPECIFIED
        self._job = job
        self._token_text = token_text
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # The prompt may end inside a character.
        self._decoder.decode(b"".join(map(token_text.bytes_of, job.prompt[-_CONTEXT_TOKENS:])))
        self._held = ""

    def add(self, token: int) -> str:
        """Takes the next token, and returns the text that is now certain."""
        job = self._job
        self.token_ids.append(token)
        is_end_token = token in job.rules.end_token_ids
        if is_end_token:
            self.finish_reason = generation_pb2.FINISH_REASON_STOP
        elif len(self.token_ids) == self.max_tokens:
            self.finish_reason = generation_pb2.FINISH_REASON_LENGTH
        added = b"" if is_end_token else self._token_text.bytes_of(token)
        text = self._held + self._decoder.decode(added, final=bool(self.finish_reason))

        if len(self.token_ids) > job.rules.min_tokens and (start := self._find_stop(text)) is not None:
            self.finish_reason = generation_pb2.FINISH_REASON_STOP
            return text[:start]
        certain = len(text) if self.finish_reason else self._find_unfinished_stop(text)
        self._held = text[certain:]
        return text[:certain]

    def _find_stop(self, text: str) -> int | None:
        """Returns the start of the stop string that ends first in the new text."""
        matches = [
            (start + len(stop), start)
            for stop in self._job.stop
            if (start := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        return min(matches)[1] if matches else None

    def _find_unfinished_stop(self, text: str) -> int:
        for start in range(len(text)):
            tail = text[start:]
            if any(len(stop) > len(tail) and stop.startswith(tail) for stop in self._job.stop):
                return start
        return len(text)
