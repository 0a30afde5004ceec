"""Checks a chat, and puts it in the form that chat templates take."""

import json
import re
from dataclasses import dataclass

from foredraft.errors import InvalidRequestError
from foredraft_proto.v1 import generation_pb2
from foredraft_router.admission.limits import (
    MAX_MESSAGES,
    MAX_PROMPT_CHARACTERS,
    MAX_SCHEMA_CHARACTERS,
    MAX_TOOLS,
    check_count,
    read_json_text,
)
from foredraft_router.inputs.histories import REWRITERS, Json
from foredraft_router.outputs.formats import HERMES, MISTRAL, ToolFormat
from foredraft_router.outputs.parser import short_id

_ROLES = ("system", "user", "assistant", "tool")
_TOOL_INSTRUCTIONS = """You can call these functions:
{tools}

To call one, write its name and its arguments in this form, and wait for the result:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument": "its value"}}}}
</tool_call>"""


@dataclass(frozen=True)
class Conversation:
    messages: list[Json]
    tools: list[Json] | None


def check_prompt_size(characters: int) -> None:
    if characters > MAX_PROMPT_CHARACTERS:
        raise InvalidRequestError(
            f"the prompt is too long: it has {characters} characters; the limit is {MAX_PROMPT_CHARACTERS}",
            reason="PROMPT_TOO_LONG",
            field="prompt",
        )


def offered_tools(chat: generation_pb2.Chat) -> list[generation_pb2.Tool]:
    return [] if chat.tool_mode == generation_pb2.TOOL_MODE_NONE else list(chat.tools)


def read_conversation(chat: generation_pb2.Chat, form: ToolFormat | None, opener: str) -> Conversation:
    """For a template without a `form` of its own, tools and their calls are written into the messages.

    `opener` stands for the form's own, where that has to be put in a message's text.
    """
    check_count("messages", len(chat.messages), MAX_MESSAGES, "messages")
    _check_tool_choice(chat)
    messages = [_read_message(message, form) for message in chat.messages]
    if not any(one["content"] or "tool_calls" in one for one in messages):
        raise InvalidRequestError(
            "the prompt is empty: no message holds any text", reason="EMPTY_PROMPT", field="prompt"
        )
    check_prompt_size(sum(len(one["content"]) for one in messages))
    if chat.continue_last and (messages[-1]["role"] != "assistant" or not messages[-1]["content"].strip()):
        raise InvalidRequestError("only an assistant's message with text can be continued", field="messages")
    tools = [_read_tool(tool) for tool in offered_tools(chat)]
    if rewrite := REWRITERS.get(form):
        messages = rewrite(messages, opener)
    return Conversation(messages, tools or None) if form else Conversation(_spell_out(messages, tools), None)


def _check_tool_choice(chat: generation_pb2.Chat) -> None:
    check_count("tools", len(chat.tools), MAX_TOOLS, "tools")
    names = [tool.name for tool in offered_tools(chat)]
    if len(set(names)) < len(names):
        raise InvalidRequestError("two tools have the same name", field="tools")
    if chat.tool_mode not in generation_pb2.ToolMode.values():
        raise InvalidRequestError(f"tool_choice has no mode {chat.tool_mode}", field="tool_choice")
    if chat.tool_name and chat.tool_name not in names:
        raise InvalidRequestError(
            f"tool_choice names no tool on offer: {chat.tool_name[:128]!r}", field="tool_choice"
        )
    if chat.tool_mode == generation_pb2.TOOL_MODE_REQUIRED and not names:
        raise InvalidRequestError("tool_choice requires a call, and there are no tools", field="tool_choice")


def _read_tool(tool: generation_pb2.Tool) -> Json:
    if not re.fullmatch(r"[A-Za-z0-9_.-]{1,128}", tool.name):
        raise InvalidRequestError(
            f"a name in tools needs 1 to 128 of the characters A-Z a-z 0-9 . - _: {tool.name[:128]!r}",
            field="tools",
        )
    parameters = read_json_text("tools", tool.parameters or "{}", MAX_SCHEMA_CHARACTERS)
    if not isinstance(parameters, dict):
        raise InvalidRequestError(f"the parameters of {tool.name} in tools are no JSON object", field="tools")
    parameters = parameters or {"type": "object", "properties": {}}
    return {
        "type": "function",
        "function": {"name": tool.name, "description": tool.description, "parameters": parameters},
    }


def _read_message(message: generation_pb2.Message, form: ToolFormat | None) -> Json:
    if message.role not in _ROLES:
        raise InvalidRequestError(
            f"a message's role must be one of {', '.join(_ROLES)}, got {message.role[:40]!r}",
            field="messages",
        )
    if not all(part.HasField("text") for part in message.content):
        raise InvalidRequestError("a message holds a part that is not text", field="messages")
    if message.tool_calls and message.role != "assistant":
        raise InvalidRequestError("only an assistant's message may hold tool_calls", field="messages")

    def fit(call_id: str) -> str:
        return short_id(call_id.encode()) if form == MISTRAL else call_id

    read: Json = {"role": message.role, "content": "".join(part.text for part in message.content)}
    if message.tool_calls:
        read["tool_calls"] = [
            {
                "id": fit(call.id),
                "type": "function",
                "function": {"name": call.name, "arguments": _arguments(call)},
            }
            for call in message.tool_calls
        ]
    if message.role == "tool":
        read["tool_call_id"] = fit(message.tool_call_id)
    if message.reasoning:
        read["reasoning_content"] = message.reasoning
    return read


def _arguments(call: generation_pb2.ToolCall) -> Json:
    """Templates expect a mapping."""
    try:
        arguments = read_json_text("arguments", call.arguments or "{}", MAX_PROMPT_CHARACTERS)
    except InvalidRequestError:
        arguments = None
    # The model itself may have written them so, and its agent has to be able to tell it that.
    return arguments if isinstance(arguments, dict) else {"malformed_arguments": call.arguments}


def _spell_out(messages: list[Json], tools: list[Json]) -> list[Json]:
    def dump(value: Json) -> str:
        return json.dumps(value, ensure_ascii=False)

    spelled: list[Json] = []
    for before, message in zip([None, *messages], messages, strict=False):
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            if before and before["role"] == "tool":
                spelled[-1]["content"] += f"\n{result}"
            else:
                spelled.append({"role": "user", "content": result})
            continue
        calls = [
            f"{HERMES.opener}\n{dump(one['function'])}\n{HERMES.closer}"
            for one in message.pop("tool_calls", ())
        ]
        spelled.append(message | {"content": "\n".join(filter(None, [message["content"], *calls]))})
    if tools:
        instructions = _TOOL_INSTRUCTIONS.format(tools="\n".join(dump(tool["function"]) for tool in tools))
        if spelled[0]["role"] == "system":
            spelled[0]["content"] += f"\n\n{instructions}"
        else:
            spelled.insert(0, {"role": "system", "content": instructions})
    return spelled
