"""Turns one step's tokens into chunks."""

from collections.abc import Iterable, Iterator, Sequence

from foredraft_proto.internal import verifier_pb2
from foredraft_proto.v1 import generation_pb2
from foredraft_router.outputs.parser import Delta
from foredraft_router.outputs.sequence_output import SequenceOutput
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


def add_spellings(positions: Iterable[generation_pb2.TokenLogprobs], spelling: TokenText) -> None:
    for position in positions:
        for entry in (position.chosen, *position.top):
            entry.text, entry.utf8 = spelling.label(entry.token_id), spelling.bytes_of(entry.token_id)


def make_chunks(
    index: int,
    answer: SequenceOutput,
    step: verifier_pb2.DecodeResponse,
    deltas: Sequence[Delta],
    spelling: TokenText,
) -> Iterator[generation_pb2.Chunk]:
    """`deltas` is what the step's tokens added to the answer, up to its end."""
    for run in _runs(deltas):
        part, is_last = deltas[run], run.stop == len(deltas)
        chunk = generation_pb2.Chunk(
            index=index,
            token_offset=len(answer.token_ids) - len(deltas) + run.start,
            token_ids=step.token_ids[run],
            text="".join([delta.text for delta in part]),
            reasoning="".join([delta.reasoning for delta in part]),
            logprobs=step.logprobs[run],
            accepted=max(0, min(step.accepted, run.stop) - run.start),
        )
        if is_last:
            chunk.finish_reason, chunk.stop_string = answer.finish_reason, answer.stop_string
        for piece in (piece for delta in part for piece in delta.tool_calls):
            if chunk.tool_calls and chunk.tool_calls[-1].index == piece.index:
                chunk.tool_calls[-1].arguments += piece.arguments
            else:
                chunk.tool_calls.append(piece)
        add_spellings(chunk.logprobs, spelling)
        yield chunk
