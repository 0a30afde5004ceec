"""Answers and errors in OpenAI's shapes."""

import time
from collections.abc import Iterable, Sequence
from typing import Any

import grpc

from foredraft.errors import ForedraftError
from foredraft.results import finish_reason_name
from foredraft_proto.v1 import generation_pb2

Json = dict[str, Any]
_Piece = generation_pb2.Chunk | generation_pb2.Choice

_HTTP_STATUS = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.ABORTED: 503,
    grpc.StatusCode.UNAVAILABLE: 503,
    grpc.StatusCode.DEADLINE_EXCEEDED: 504,
}


def http_status(error: ForedraftError) -> int:
    return _HTTP_STATUS.get(error.code, 500)


def error_body(error: ForedraftError) -> Json:
    kind = "invalid_request_error" if http_status(error) < 500 else "server_error"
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
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        },
        "speculation": {name: getattr(speculation, name) for name in ("steps", "drafted", "accepted")},
    }


class CompletionShape:
    _ID_PREFIX = "cmpl"
    _WHOLE = _STREAMED = "text_completion"

    def __init__(self, start: generation_pb2.StreamStart) -> None:
        self._head = {
            "id": f"{self._ID_PREFIX}-{start.request_id}",
            "created": int(time.time()),
            "model": start.model,
            "system_fingerprint": start.fingerprint,
            "seed": start.seed,
        }

    def whole(self, response: generation_pb2.GenerateResponse) -> Json:
        return self._envelope(self._WHOLE, response.choices) | _totals(response)

    def chunk(self, chunk: generation_pb2.Chunk) -> Json:
        return self._envelope(self._STREAMED, [chunk])

    def end(self, end: generation_pb2.StreamEnd) -> Json:
        return self._envelope(self._STREAMED, []) | _totals(end)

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


class ChatShape(CompletionShape):
    _ID_PREFIX = "chatcmpl"
    _WHOLE, _STREAMED = "chat.completion", "chat.completion.chunk"

    def _text(self, piece: _Piece) -> Json:
        if isinstance(piece, generation_pb2.Choice):
            return {"message": {"role": "assistant", "content": piece.text}}
        return {"delta": ({} if piece.token_offset else {"role": "assistant"}) | {"content": piece.text}}

    def _logprobs(self, positions: Sequence[generation_pb2.TokenLogprobs]) -> Json:
        def entry(one: generation_pb2.Logprob) -> Json:
            return {"token": _label(one), "logprob": one.logprob, "bytes": list(one.utf8)}

        return {
            "content": [entry(at.chosen) | {"top_logprobs": list(map(entry, at.top))} for at in positions]
        }
