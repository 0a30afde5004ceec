"""Gathers the tokens that a client has yet to be sent, and turns them into chunks."""

from collections.abc import Iterable, Iterator, Sequence

from foredraft_proto.v1 import generation_pb2
from foredraft_router.outputs.parser import Delta
from foredraft_router.outputs.token_text import TokenText


def _runs(deltas: Sequence[Delta]) -> Iterator[slice]:
    """A chunk's text comes before its calls, so text after a call starts a new chunk."""
    start, has_calls = 0, False
    for at, delta in enumerate(deltas):
        if delta.text and has_calls:
            yield slice(start, at)
            start, has_calls = at, False
        has_calls |= bool(delta.tool_calls)
    yield slice(start, len(deltas))


def add_token_text(positions: Iterable[generation_pb2.TokenLogprobs], token_text: TokenText) -> None:
    for position in positions:
        for entry in (position.chosen, *position.top):
            entry.text, entry.utf8 = token_text.label(entry.token_id), token_text.bytes_of(entry.token_id)


class UnsentTokens:
    """Consecutive tokens of one sequence. The first `accepted` of them were drafts."""

    __slots__ = (
        "accepted",
        "deltas",
        "finish_reason",
        "index",
        "logprobs",
        "offset",
        "stop_string",
        "token_ids",
    )

    def __init__(self, index: int, offset: int) -> None:
        self.index = index
        self.offset = offset
        self.token_ids: list[int] = []
        self.deltas: list[Delta] = []
        self.logprobs: list[generation_pb2.TokenLogprobs] = []
        self.accepted = 0
        self.finish_reason = generation_pb2.FINISH_REASON_UNSPECIFIED
        self.stop_string = ""

    def plain_text(self) -> str | None:
        """The text, if this is neither the first nor the last chunk, and would hold nothing else."""
        if not self.offset or self.finish_reason or self.logprobs:
            return None
        text = ""
        for delta in self.deltas:
            if delta.reasoning or delta.tool_calls:
                return None
            text += delta.text
        return text

    def chunks(self, token_text: TokenText) -> Iterator[generation_pb2.Chunk]:
        for run in _runs(self.deltas):
            part = self.deltas[run]
            chunk = generation_pb2.Chunk(
                index=self.index,
                token_offset=self.offset + run.start,
                token_ids=self.token_ids[run],
                text="".join([delta.text for delta in part]),
                reasoning="".join([delta.reasoning for delta in part]),
                accepted=max(0, min(self.accepted, run.stop) - run.start),
            )
            if self.finish_reason and run.stop == len(self.deltas):
                chunk.finish_reason, chunk.stop_string = self.finish_reason, self.stop_string
            for piece in [piece for delta in part for piece in delta.tool_calls]:
                if chunk.tool_calls and chunk.tool_calls[-1].index == piece.index:
                    chunk.tool_calls[-1].arguments += piece.arguments
                else:
                    chunk.tool_calls.append(piece)
            if self.logprobs:
                chunk.logprobs.extend(self.logprobs[run])
                add_token_text(chunk.logprobs, token_text)
            yield chunk
