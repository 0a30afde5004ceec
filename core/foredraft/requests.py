"""Builds gRPC requests from Python values."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, Literal, TypedDict

from foredraft.errors import InvalidRequestError
from foredraft.results import ToolCall
from foredraft_proto.v1 import generation_pb2

# Raw text, chat messages, or token ids. A message has a `role` and a `content`, and may have `tool_calls`,
# a `tool_call_id` or `reasoning`.
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
SpeculationMode = Literal["auto", "off", "lookup"]
PriorityName = Literal["interactive", "batch"]

_PRIORITIES = {"interactive": generation_pb2.PRIORITY_INTERACTIVE, "batch": generation_pb2.PRIORITY_BATCH}
_SPECULATION = {
    "auto": generation_pb2.SPECULATION_AUTO,
    "off": generation_pb2.SPECULATION_OFF,
    "lookup": generation_pb2.SPECULATION_LOOKUP,
}
_TOOL_MODES = {
    "auto": generation_pb2.TOOL_MODE_AUTO,
    "none": generation_pb2.TOOL_MODE_NONE,
    "required": generation_pb2.TOOL_MODE_REQUIRED,
}
_ENUMS: dict[str, Mapping[str, int]] = {"speculation": _SPECULATION, "priority": _PRIORITIES}
_FORMATS = ("json_schema", "json_object", "regex", "choice")
_CHAT_OPTIONS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "thinking",
    "continue_last",
    "add_generation_prompt",
    "chat_template_kwargs",
)


class Options(TypedDict, total=False):
    """The settings of a request, named as in `foredraft.v1`. None means the server's default."""

    model: str | None
    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    include_stop_string: bool | None
    n: int | None
    logprobs: int | None
    prompt_logprobs: int | None
    skip_special_tokens: bool | None
    add_special_tokens: bool | None
    truncate_prompt_tokens: int | None
    speculation: SpeculationMode | None
    cache_salt: str | None
    priority: PriorityName | None
    # At most one of these four.
    json_schema: Mapping[str, Any] | None
    json_object: bool | None
    regex: str | None
    choice: Sequence[str] | None
    # For chat messages. A tool has a `name`, and may have a `description` and `parameters`.
    tools: Sequence[Mapping[str, Any]] | None
    # Or `{"name": ...}`.
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, str] | None
    parallel_tool_calls: bool | None
    thinking: bool | None
    continue_last: bool | None
    add_generation_prompt: bool | None
    chat_template_kwargs: Mapping[str, Any] | None


def _json_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, allow_nan=False, ensure_ascii=False)


def _message_fields(message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not message.keys() >= {"role", "content"}:
        raise TypeError("each message must have a role and a content")
    calls = (asdict(call) if isinstance(call, ToolCall) else call for call in message.get("tool_calls") or ())
    return {
        **message,
        "content": [{"text": "" if message["content"] is None else message["content"]}],
        "tool_calls": [{**call, "arguments": _json_text(call.get("arguments", {}))} for call in calls],
    }


def _prompt_field(prompt: Any) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"text": prompt}
    if isinstance(prompt, bytes | Mapping):
        raise TypeError("it must be a string, a list of messages or a list of token ids")
    if not any(isinstance(item, Mapping) for item in prompt):
        return {"token_ids": {"ids": prompt}}
    return {"chat": {"messages": [_message_fields(message) for message in prompt]}}


def _chat_field(name: str, value: Any) -> dict[str, Any]:
    if name == "tools":
        return {name: [{**tool, "parameters": _json_text(tool.get("parameters") or "")} for tool in value]}
    if name == "chat_template_kwargs":
        return {name: _json_text(dict(value))}
    if name != "tool_choice":
        return {name: value}
    if isinstance(value, Mapping) and value.get("name"):
        return {"tool_name": value["name"]}
    if not isinstance(value, str) or value not in _TOOL_MODES:
        raise ValueError(f"it must be one of {', '.join(_TOOL_MODES)}, or name a tool")
    return {"tool_mode": _TOOL_MODES[value]}


def _format_field(name: str, value: Any) -> dict[str, Any]:
    if name == "choice" and isinstance(value, str):
        raise TypeError("it must be a list of strings")
    return {
        name: _json_text(value) if name == "json_schema" else {"texts": value} if name == "choice" else value
    }


def _option_field(name: str, value: Any) -> dict[str, Any]:
    if name in _CHAT_OPTIONS:
        return {"chat": _chat_field(name, value)}
    if name in _FORMATS:
        return {} if value is False else {"output_format": _format_field(name, value)}
    if name == "stop" and isinstance(value, str):
        value = [value]
    if names := _ENUMS.get(name):
        if value not in names:
            raise ValueError(f"it must be one of {', '.join(names)}")
        value = names[value]
    if name in generation_pb2.Sampling.DESCRIPTOR.fields_by_name:
        return {"sampling": {name: value}}
    if name in generation_pb2.Stopping.DESCRIPTOR.fields_by_name:
        return {"stopping": {name: value}}
    return {name: value}


def build_request(prompt: Prompt, options: Options) -> generation_pb2.GenerateRequest:
    """Checks only that each value fits its field. The router checks the rest."""
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"unknown option {min(unknown)!r}")
    if len(formats := [name for name in _FORMATS if options.get(name) not in (None, False)]) > 1:
        raise InvalidRequestError(f"{' and '.join(formats)} exclude each other", field=formats[1])
    request = generation_pb2.GenerateRequest()
    for name, value in (("prompt", prompt), *options.items()):
        if value is None:
            continue
        if name in _CHAT_OPTIONS and not request.HasField("chat"):
            if not prompt:
                continue
            raise InvalidRequestError(f"{name} needs chat messages for a prompt", field=name)
        try:
            fields = _prompt_field(value) if name == "prompt" else _option_field(name, value)
            request.MergeFrom(generation_pb2.GenerateRequest(**fields))
        except (TypeError, ValueError, OverflowError, AttributeError) as error:
            raise InvalidRequestError(f"{name} cannot be sent: {error}", field=name) from None
    return request
