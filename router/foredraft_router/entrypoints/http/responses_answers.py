"""Answers in the shapes of OpenAI's Responses route."""

import itertools
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import NamedTuple

from foredraft.errors import ForedraftError
from foredraft_proto.v1 import generation_pb2
from foredraft_router.entrypoints.http.blocks import Block, Blocks, Change, blocks_of
from foredraft_router.entrypoints.http.custom_tools import free_text
from foredraft_router.entrypoints.http.dialect import Json, Shape, event
from foredraft_router.entrypoints.http.logprobs import chat_logprobs
from foredraft_router.entrypoints.http.openai_answers import error_body
from foredraft_router.execution.generation import Generation


class ClientTool(NamedTuple):
    """A tool as the client named it. A custom one takes free text."""

    namespace: str
    name: str
    custom: bool


class ResponseShape(Shape):
    def __init__(
        self, start: generation_pb2.StreamStart, tools: Mapping[str, ClientTool], echoed: Json
    ) -> None:
        self._id = start.request_id
        self._tools = tools
        # Of all tokens, as in chat completions. They go with the first text, and `_sent` have gone in deltas.
        self._logprobs: list[Json] = []
        self._sent = 0
        self._first_text: int | None = None
        self._head: Json = echoed | {
            "id": f"resp_{start.request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": start.model,
            "store": False,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
        }

    def whole(self, response: generation_pb2.GenerateResponse) -> Json:
        choice = response.choices[0]
        self._logprobs = chat_logprobs(choice.logprobs)
        return self._finished(blocks_of(choice), choice.finish_reason, response.usage)

    async def stream(self, run: Generation) -> AsyncIterator[str]:
        numbers = itertools.count()
        async for content in self._events(run):
            yield event(content | {"sequence_number": next(numbers)}, named=True)

    async def _events(self, run: Generation) -> AsyncIterator[Json]:
        yield {"type": "response.created", "response": self._head}
        yield {"type": "response.in_progress", "response": self._head}
        blocks = Blocks()
        try:
            async for one in run.events():
                self._logprobs += chat_logprobs(one.chunk.logprobs)
                for change in blocks.take(one.chunk):
                    for content in self._change(change):
                        yield content
                if one.chunk.finish_reason:
                    response = self._finished(blocks.all, one.chunk.finish_reason, run.usage)
                    yield {"type": f"response.{response['status']}", "response": response}
        except ForedraftError as error:
            details = error_body(error)["error"]
            # The SDK raises for a nested `error`, and Codex waits for `response.failed`.
            yield details | {"type": "error", "error": details}
            failure = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
            yield {"type": "response.failed", "response": self._head | failure}

    def _finished(self, blocks: Sequence[Block], reason: int, usage: generation_pb2.Usage) -> Json:
        cut = reason == generation_pb2.FINISH_REASON_LENGTH
        return self._head | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(block, done=True) for block in blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def _part(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.content}
        if self._first_text is None:
            self._first_text = block.index
        logprobs = self._logprobs if block.content and block.index == self._first_text else []
        return {"type": "output_text", "text": block.content, "annotations": [], "logprobs": logprobs}

    def _item(self, block: Block, *, done: bool) -> Json:
        item: Json = {
            "id": f"item_{self._id}_{block.index}",
            "status": "completed" if done else "in_progress",
        }
        if block.kind != "call":
            own = (
                {"type": "reasoning", "summary": []}
                if block.kind == "reasoning"
                else {"type": "message", "role": "assistant"}
            )
            return item | own | {"content": [self._part(block)] if done else []}
        tool = self._tools.get(block.name, ClientTool("", block.name, False))
        item |= {"call_id": f"call_{block.call_id}", "name": tool.name}
        item |= {"namespace": tool.namespace} if tool.namespace else {}
        if tool.custom:
            return item | {"type": "custom_tool_call", "input": free_text(block.content) if done else ""}
        return item | {"type": "function_call", "arguments": block.content if done else ""}

    def _change(self, change: Change) -> Iterator[Json]:
        what, block, text = change
        item = self._item(block, done=what == "close")
        place: Json = {"output_index": block.index, "item_id": item["id"]}
        if what == "open":
            yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield from self._text_change(change, place | {"content_index": 0})
        elif item["type"] == "function_call" and what == "grow":
            yield place | {"type": "response.function_call_arguments.delta", "delta": text}
        elif item["type"] == "function_call" and what == "close":
            yield place | {
                "type": "response.function_call_arguments.done",
                "name": item["name"],
                "arguments": block.content,
            }
        elif what == "close":
            # Its text lies escaped inside the arguments, so it comes whole.
            yield place | {"type": "response.custom_tool_call_input.delta", "delta": item["input"]}
            yield place | {"type": "response.custom_tool_call_input.done", "input": item["input"]}
        if what == "close":
            yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _text_change(self, change: Change, place: Json) -> Iterator[Json]:
        what, block, text = change
        stem = "response.reasoning_text" if block.kind == "reasoning" else "response.output_text"
        if what == "open":
            yield place | {"type": "response.content_part.added", "part": self._part(block)}
        elif what == "grow":
            logprobs = self._logprobs[self._sent :] if block.kind == "text" else []
            self._sent += len(logprobs)
            yield place | {"type": f"{stem}.delta", "delta": text, "logprobs": logprobs}
        else:
            part = self._part(block)
            yield place | {
                "type": f"{stem}.done",
                "text": block.content,
                "logprobs": part.get("logprobs", []),
            }
            yield place | {"type": "response.content_part.done", "part": part}
