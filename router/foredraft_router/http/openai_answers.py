"""Answers and errors in the shapes of OpenAI's chat and completion routes."""

import time
from collections.abc import AsyncIterator, Iterable, Sequence

from foredraft.errors import ForedraftError
from foredraft.results import finish_reason_name
from foredraft_proto.v1 import generation_pb2
from foredraft_router.generation import Generation
from foredraft_router.http.dialect import Json, Shape, event, http_status

_Piece = generation_pb2.Chunk | generation_pb2.Choice


def error_body(error: ForedraftError) -> Json:
    status = http_status(error)
    kind = (
        "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    )
    return {
        "error": {"message": str(error), "type": kind, "param": error.field, "code": error.reason.lower()}
    }


def _label(token: generation_pb2.Logprob) -> str:
    """Parts of characters are spelled in bytes, so that no two look alike."""
    if token.utf8 in (b"", token.text.encode()):
        return token.text
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.utf8)


def _totals(end: generation_pb2.StreamEnd | generation_pb2.GenerateResponse) -> Json:
    usage, speculation = end.usage, end.speculation
    return {
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        },
        "speculation": {name: getattr(speculation, name) for name in ("steps", "drafted", "accepted")},
    }


class CompletionShape(Shape):
    _ID_PREFIX = "cmpl"
    _WHOLE = _STREAMED = "text_completion"

    def __init__(self, start: generation_pb2.StreamStart, include_usage: bool) -> None:
        self._include_usage = include_usage
        self._head = {
            "id": f"{self._ID_PREFIX}-{start.request_id}",
            "created": int(time.time()),
            "model": start.model,
            "system_fingerprint": start.fingerprint,
            "seed": start.seed,
        }

    def whole(self, response: generation_pb2.GenerateResponse) -> Json:
        return self._envelope(self._WHOLE, response.choices) | _totals(response)

    async def stream(self, run: Generation) -> AsyncIterator[str]:
        try:
            async for one in run.events():
                if one.HasField("chunk"):
                    yield event(self._envelope(self._STREAMED, [one.chunk]))
                elif one.HasField("end") and self._include_usage:
                    yield event(self._envelope(self._STREAMED, []) | _totals(one.end))
        except ForedraftError as error:
            yield event(error_body(error))
        yield "data: [DONE]\n\n"

    def _envelope(self, kind: str, pieces: Iterable[_Piece]) -> Json:
        choices = [
            {
                "index": piece.index,
                **self._text(piece),
                "logprobs": self._logprobs(piece.logprobs) if piece.logprobs else None,
                "finish_reason": finish_reason_name(piece.finish_reason),
            }
            for piece in pieces
        ]
        return {**self._head, "object": kind, "choices": choices}

    def _text(self, piece: _Piece) -> Json:
        return {"text": piece.text}

    def _logprobs(self, positions: Sequence[generation_pb2.TokenLogprobs]) -> Json:
        return {
            "tokens": [_label(position.chosen) for position in positions],
            "token_logprobs": [position.chosen.logprob for position in positions],
            "top_logprobs": [{_label(one): one.logprob for one in position.top} for position in positions],
        }


def _call(call: generation_pb2.ToolCall | generation_pb2.ToolCallDelta) -> Json:
    place = {"index": call.index} if isinstance(call, generation_pb2.ToolCallDelta) else {}
    if not call.id:
        return place | {"function": {"arguments": call.arguments}}
    return place | {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": call.arguments},
    }


class ChatShape(CompletionShape):
    _ID_PREFIX = "chatcmpl"
    _WHOLE, _STREAMED = "chat.completion", "chat.completion.chunk"

    def _text(self, piece: _Piece) -> Json:
        message: Json = {"content": piece.text} | (
            {"reasoning_content": piece.reasoning} if piece.reasoning else {}
        )
        if piece.tool_calls:
            message |= {
                "content": piece.text or None,
                "tool_calls": [_call(call) for call in piece.tool_calls],
            }
        if isinstance(piece, generation_pb2.Choice):
            return {"message": {"role": "assistant"} | message}
        return {"delta": ({} if piece.token_offset else {"role": "assistant"}) | message}

    def _logprobs(self, positions: Sequence[generation_pb2.TokenLogprobs]) -> Json:
        def entry(one: generation_pb2.Logprob) -> Json:
            return {"token": _label(one), "logprob": one.logprob, "bytes": list(one.utf8)}

        return {
            "content": [entry(at.chosen) | {"top_logprobs": list(map(entry, at.top))} for at in positions]
        }
