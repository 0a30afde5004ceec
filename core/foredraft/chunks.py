"""Joins a choice's chunks. Internal."""

from collections.abc import Sequence

from foredraft_proto.v1 import generation_pb2


def join_chunks(index: int, chunks: Sequence[generation_pb2.Chunk]) -> generation_pb2.Choice:
    pieces: dict[int, list[generation_pb2.ToolCallDelta]] = {}
    for chunk in chunks:
        for piece in chunk.tool_calls:
            pieces.setdefault(piece.index, []).append(piece)
    calls = (
        generation_pb2.ToolCall(
            id=call[0].id, name=call[0].name, arguments="".join(one.arguments for one in call)
        )
        for call in pieces.values()
    )
    last = chunks[-1] if chunks else generation_pb2.Chunk()
    return generation_pb2.Choice(
        index=index,
        text="".join(chunk.text for chunk in chunks),
        reasoning="".join(chunk.reasoning for chunk in chunks),
        token_ids=[token for chunk in chunks for token in chunk.token_ids],
        logprobs=[position for chunk in chunks for position in chunk.logprobs],
        tool_calls=calls,
        finish_reason=last.finish_reason,
        stop_string=last.stop_string,
    )
