"""Answers and errors in Anthropic's shapes."""

from collections.abc import AsyncIterator
from contextlib import suppress

from foredraft.errors import ContextLengthError, ForedraftError, InvalidRequestError
from foredraft_proto.v1 import generation_pb2
from foredraft_router.admission.limits import MAX_BODY_BYTES, read_json_text
from foredraft_router.entrypoints.http.blocks import Block, Blocks, Change, blocks_of
from foredraft_router.entrypoints.http.dialect import Json, Shape, event, http_status
from foredraft_router.execution.generation import Generation

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    504: "timeout_error",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def error_body(error: ForedraftError) -> Json:
    message = str(error)
    if isinstance(error, ContextLengthError):
        # In Anthropic's words, which its agents look for.
        most = min(error.context_length - (error.max_tokens or 0), error.prompt_tokens - 1)
        message = f"prompt is too long: {error.prompt_tokens} tokens > {most} maximum"
    return {
        "type": "error",
        "error": {"type": _ERROR_TYPES.get(http_status(error), "api_error"), "message": message},
    }


def _usage(usage: generation_pb2.Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


def _ending(last: generation_pb2.Chunk | generation_pb2.Choice) -> Json:
    reasons = {
        generation_pb2.FINISH_REASON_LENGTH: "max_tokens",
        generation_pb2.FINISH_REASON_TOOL_CALLS: "tool_use",
    }
    reason = reasons.get(last.finish_reason, "stop_sequence" if last.stop_string else "end_turn")
    return {"stop_reason": reason, "stop_sequence": last.stop_string or None}


def _input(arguments: str) -> Json:
    """It has to be an object, even when the model's arguments were cut short or are no JSON."""
    with suppress(InvalidRequestError):
        if isinstance(parsed := read_json_text("input", arguments or "{}", MAX_BODY_BYTES), dict):
            return parsed
    return {"malformed_arguments": arguments}


def _content(block: Block) -> Json:
    if block.kind == "call":
        return {
            "type": "tool_use",
            "id": f"toolu_{block.call_id}",
            "name": block.name,
            "input": _input(block.content),
        }
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.content, "signature": ""}
    return {"type": "text", "text": block.content}


def _change(change: Change) -> Json:
    what, block, text = change
    if what == "open":
        return {"type": "content_block_start", "index": block.index, "content_block": _content(block)}
    if what == "close":
        return {"type": "content_block_stop", "index": block.index}
    kind, key = _DELTAS[block.kind]
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}


class MessageShape(Shape):
    def __init__(self, start: generation_pb2.StreamStart) -> None:
        self._head = {
            "id": f"msg_{start.request_id}",
            "type": "message",
            "role": "assistant",
            "model": start.model,
        }

    def whole(self, response: generation_pb2.GenerateResponse) -> Json:
        choice = response.choices[0]
        content = [_content(block) for block in blocks_of(choice)]
        return self._head | {"content": content, **_ending(choice), "usage": _usage(response.usage)}

    async def stream(self, run: Generation) -> AsyncIterator[str]:
        try:
            async for content in self._events(run):
                yield event(content, named=True)
        except ForedraftError as error:
            yield event(error_body(error), named=True)

    async def _events(self, run: Generation) -> AsyncIterator[Json]:
        blocks = Blocks()
        async for one in run.events():
            if not one.HasField("chunk"):
                continue
            chunk = one.chunk
            # With the first token, because only then is it known how much of the prompt was cached.
            if not chunk.token_offset:
                empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
                usage = _usage(run.usage) | {"output_tokens": len(chunk.token_ids)}
                yield {"type": "message_start", "message": self._head | empty | {"usage": usage}}
            for change in blocks.take(chunk):
                yield _change(change)
            if chunk.finish_reason:
                yield {"type": "message_delta", "delta": _ending(chunk), "usage": _usage(run.usage)}
                yield {"type": "message_stop"}
