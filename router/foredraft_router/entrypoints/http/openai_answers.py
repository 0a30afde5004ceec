"""Answers and errors in the shapes of OpenAI's chat and completion routes."""

import asyncio
import json
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Sequence
from copy import copy
from dataclasses import dataclass

from foredraft.errors import ContextLengthError, ForedraftError, InvalidRequestError
from foredraft.results import finish_reason_name
from foredraft_proto.v1 import generation_pb2
from foredraft_router.admission.limits import MAX_PROMPT_LOGPROBS
from foredraft_router.entrypoints.http.custom_tools import free_text
from foredraft_router.entrypoints.http.dialect import Json, Shape, event, http_status
from foredraft_router.entrypoints.http.logprobs import (
    TextCursor,
    chat_logprobs,
    completion_logprobs,
    prompt_logprobs,
)
from foredraft_router.execution.generation import Generation
from foredraft_router.outputs.chunking import UnsentTokens

_Piece = generation_pb2.Chunk | generation_pb2.Choice
_Call = generation_pb2.ToolCall | generation_pb2.ToolCallDelta


def _overflow_message(error: ContextLengthError) -> str:
    """In OpenAI's words, which agents look for before they shorten their history."""
    if error.max_tokens is None:
        excess = f"your messages resulted in {error.prompt_tokens} tokens"
    else:
        excess = (
            f"you requested {error.prompt_tokens + error.max_tokens} tokens "
            f"({error.prompt_tokens} in the messages, {error.max_tokens} in the completion)"
        )
    return (
        f"This model's maximum context length is {error.context_length} tokens. However, {excess}. ({error})"
    )


def error_body(error: ForedraftError) -> Json:
    status, message, code = http_status(error), str(error), error.reason.lower()
    kind = (
        "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    )
    if isinstance(error, ContextLengthError):
        message = _overflow_message(error)
    if isinstance(error, ContextLengthError) or error.reason == "PROMPT_TOO_LONG":
        code = "context_length_exceeded"
    return {"error": {"message": message, "type": kind, "param": error.field, "code": code}}


def _usage(usage: generation_pb2.Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def _totals(end: generation_pb2.StreamEnd | generation_pb2.GenerateResponse) -> Json:
    speculation = {name: getattr(end.speculation, name) for name in ("steps", "drafted", "accepted")}
    return {"usage": _usage(end.usage), "speculation": speculation}


def _is_first(piece: _Piece) -> bool:
    return isinstance(piece, generation_pb2.Choice) or not piece.token_offset


@dataclass(frozen=True, kw_only=True)
class Extras:
    """What a client wants beside the text, on either route."""

    usage: bool
    continuous_usage: bool
    prompt_logprobs: int | None
    token_ids: bool
    prompt_token_ids: bool
    ids_as_labels: bool


class _OpenAiShape(Shape):
    _ID_PREFIX: str
    _WHOLE: str
    _STREAMED: str

    def __init__(self, run: Generation, extras: Extras) -> None:
        self._run = run
        self._extras = extras
        # Whether an answer tells of its prompt, which can be far longer than any chunk.
        self._has_prompt = extras.prompt_token_ids or extras.prompt_logprobs is not None
        # Whether a chunk depends on more of the earlier ones than that there were some.
        self._follows_every_token = False
        self._templates: dict[int, tuple[str, str]] = {}
        self._head = {
            "id": f"{self._ID_PREFIX}-{run.start.request_id}",
            "created": int(time.time()),
            "model": run.start.model,
            "system_fingerprint": run.start.fingerprint,
            "seed": run.start.seed,
        }

    def whole(self, response: generation_pb2.GenerateResponse) -> Json:
        return self._envelope(self._WHOLE, response.choices) | _totals(response)

    async def stream(self, run: Generation) -> AsyncIterator[str]:
        extras, sent = self._extras, 0
        is_plain = not (extras.token_ids or extras.continuous_usage or self._follows_every_token)
        try:
            async for one in run.outputs():
                if not isinstance(one, UnsentTokens):
                    if one.HasField("end") and extras.usage:
                        yield event(self._envelope(self._STREAMED, []) | _totals(one.end))
                elif is_plain and one.index in self._templates and (text := one.plain_text()) is not None:
                    yield json.dumps(text).join(self._templates[one.index])
                else:
                    for chunk in one.chunks(run.token_text):
                        sent += len(chunk.token_ids)
                        more = {"usage": self._usage_after(sent)} if extras.continuous_usage else {}
                        if self._has_prompt and _is_first(chunk):
                            yield await asyncio.to_thread(self._frame, chunk, more)
                        else:
                            yield self._frame(chunk, more)
                    if is_plain and one.index not in self._templates:
                        self._templates[one.index] = self._template(one.index)
        except ForedraftError as error:
            yield event(error_body(error))
        yield "data: [DONE]\n\n"

    def _frame(self, chunk: generation_pb2.Chunk, more: Json) -> str:
        return event(self._envelope(self._STREAMED, [chunk]) | more)

    def _template(self, index: int) -> tuple[str, str]:
        """What surrounds the text in a chunk that holds nothing else. Most chunks are such."""
        frame = self._frame(generation_pb2.Chunk(index=index, token_offset=1, text="?"), {})
        before, _, after = frame.rpartition('"?"')
        return before, after

    def _usage_after(self, sent: int) -> Json:
        """The run's own count includes chunks that are still to be sent."""
        usage = self._run.usage
        usage.completion_tokens, usage.reasoning_tokens = sent, min(sent, usage.reasoning_tokens)
        return _usage(usage)

    def _envelope(self, kind: str, pieces: Sequence[_Piece]) -> Json:
        choices = [
            {"index": piece.index, "finish_reason": finish_reason_name(piece.finish_reason)}
            | ({"token_ids": list(piece.token_ids)} if self._extras.token_ids else {})
            | self._choice(piece)
            for piece in pieces
        ]
        return {**self._head, "object": kind, "choices": choices}

    @abstractmethod
    def _choice(self, piece: _Piece) -> Json: ...

    def _about_prompt(self, index: int) -> Json:
        about: Json = {}
        if self._extras.prompt_token_ids:
            about["prompt_token_ids"] = list(self._run.prompts[index])
        if (alternatives := self._extras.prompt_logprobs) is not None:
            about["prompt_logprobs"] = prompt_logprobs(self._run.prompt_logprobs[index], alternatives)
        return about

    def _check_repeats(self, alternatives: int) -> None:
        """For an answer in which each choice repeats its prompt."""
        repeated = (self._run.choices_per_prompt - 1) * sum(map(len, self._run.prompts)) * (1 + alternatives)
        if repeated > MAX_PROMPT_LOGPROBS:
            raise InvalidRequestError(
                f"n is too large: the choices would repeat {repeated} tokens and alternatives of their "
                f"prompts, and the limit is {MAX_PROMPT_LOGPROBS}",
                field="n",
            )


class CompletionShape(_OpenAiShape):
    _ID_PREFIX = "cmpl"
    _WHOLE = _STREAMED = "text_completion"

    def __init__(
        self,
        run: Generation,
        extras: Extras,
        *,
        echoed: Sequence[str | None] | None,
        alternatives: int | None,
        spells_controls: bool,
    ) -> None:
        """`echoed` has each prompt's text, or None for a prompt that is to be decoded."""
        super().__init__(run, extras)
        self._echoed = echoed
        self._alternatives = alternatives
        self._spells_controls = spells_controls
        self._cursors: dict[int, TextCursor] = defaultdict(lambda: TextCursor(run.token_text))
        self._has_prompt |= bool(echoed)
        self._follows_every_token = alternatives is not None
        if self._has_prompt:
            self._check_repeats(max(extras.prompt_logprobs or 0, (alternatives or 0) if echoed else 0))

    def _choice(self, piece: _Piece) -> Json:
        index, cursor = piece.index // self._run.choices_per_prompt, self._cursors[piece.index]
        choice: Json = {"text": piece.text, "logprobs": None}
        positions = list(piece.logprobs)
        offsets: list[int] = []
        if _is_first(piece):
            choice |= self._about_prompt(index)
        if echoes := self._echoed and _is_first(piece):
            text, offsets = cursor.read_prompt(self._run.prompts[index], self._echoed[index])
            choice["text"] = text + piece.text
        if self._alternatives is None:
            return choice
        if echoes:
            positions = [self._first_position(index), *self._run.prompt_logprobs[index], *positions]
        logprobs = completion_logprobs(positions, self._alternatives, self._extras.ids_as_labels)
        if echoes:
            logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        offsets += cursor.read_answer(piece.token_ids, controls=self._spells_controls)
        return choice | {"logprobs": logprobs | {"text_offset": offsets}}

    def _first_position(self, index: int) -> generation_pb2.TokenLogprobs:
        """Nothing comes before it, so it has no probability."""
        token, spelling = self._run.prompts[index][0], self._run.token_text
        chosen = generation_pb2.Logprob(
            token_id=token, text=spelling.label(token), utf8=spelling.bytes_of(token)
        )
        return generation_pb2.TokenLogprobs(chosen=chosen)


def _function(call: _Call) -> Json:
    return ({"name": call.name} if call.id else {}) | {"arguments": call.arguments}


class ChatShape(_OpenAiShape):
    _ID_PREFIX = "chatcmpl"
    _WHOLE, _STREAMED = "chat.completion", "chat.completion.chunk"

    def __init__(
        self,
        run: Generation,
        extras: Extras,
        *,
        echoed: str,
        prompt_text: bool,
        reasoning: bool,
        custom_tools: Collection[str],
        as_function_call: bool,
    ) -> None:
        super().__init__(run, extras)
        self._echoed = echoed
        self._prompt_text = prompt_text
        self._reasoning = reasoning
        self._custom_tools = custom_tools
        self._as_function_call = as_function_call
        self._has_prompt |= prompt_text
        self._follows_every_token = bool(custom_tools)
        self._told_of_prompt = False
        # By choice, the call of a custom tool that is being written. Its text lies escaped in the arguments.
        self._held: dict[int, generation_pb2.ToolCallDelta] = {}
        if echoed or extras.prompt_token_ids:
            self._check_repeats(0)

    def _envelope(self, kind: str, pieces: Sequence[_Piece]) -> Json:
        envelope = super()._envelope(kind, pieces)
        if not self._told_of_prompt:
            self._told_of_prompt = True
            envelope |= self._about_prompt(0)
            if self._prompt_text:
                envelope["prompt_text"] = "".join(
                    TextCursor(self._run.token_text).spell(self._run.prompts[0])
                )
        return envelope

    def _choice(self, piece: _Piece) -> Json:
        first, is_whole = _is_first(piece), isinstance(piece, generation_pb2.Choice)
        text = self._echoed + piece.text if first else piece.text
        message: Json = ({"role": "assistant"} if first else {}) | {"content": text}
        if piece.reasoning and self._reasoning:
            message["reasoning_content"] = piece.reasoning
        if self._as_function_call and piece.tool_calls:
            message |= {"content": text or None, "function_call": _function(piece.tool_calls[0])}
        elif calls := self._ready_calls(piece):
            message |= {"content": text or None, "tool_calls": list(map(self._call, calls))}
        logprobs = chat_logprobs(piece.logprobs, self._extras.ids_as_labels)
        choice: Json = {
            "message" if is_whole else "delta": message,
            "logprobs": {"content": logprobs} if logprobs else None,
        }
        if self._as_function_call and piece.finish_reason == generation_pb2.FINISH_REASON_TOOL_CALLS:
            choice["finish_reason"] = "function_call"
        # Where SGLang's clients look for the ids.
        if is_whole and self._extras.prompt_token_ids:
            choice["prompt_token_ids"] = list(self._run.prompts[0])
        if is_whole and self._extras.token_ids:
            choice["response_token_ids"] = list(piece.token_ids)
        return choice

    def _ready_calls(self, piece: _Piece) -> Sequence[_Call]:
        if isinstance(piece, generation_pb2.Choice):
            return piece.tool_calls
        ready, held = [], self._held.pop(piece.index, None)
        for call in piece.tool_calls:
            if held and held.index == call.index:
                held.arguments += call.arguments
                continue
            ready += [held] if held else []
            held = copy(call) if call.name in self._custom_tools else None
            ready += [] if held else [call]
        if held and piece.finish_reason:
            ready.append(held)
        elif held:
            self._held[piece.index] = held
        return ready

    def _call(self, call: _Call) -> Json:
        place = {"index": call.index} if isinstance(call, generation_pb2.ToolCallDelta) else {}
        if call.name in self._custom_tools:
            custom = {"name": call.name, "input": free_text(call.arguments)}
            return place | {"id": call.id, "type": "custom", "custom": custom}
        return (
            place | ({"id": call.id, "type": "function"} if call.id else {}) | {"function": _function(call)}
        )
