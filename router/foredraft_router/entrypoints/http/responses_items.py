"""The items and tools of OpenAI's Responses bodies, as messages."""

import json
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field, model_validator

from foredraft.errors import InvalidRequestError
from foredraft_router.entrypoints.http.content import PARAGRAPH, Part, text_of
from foredraft_router.entrypoints.http.dialect import CallId, Fields, Items, Json, unsupported

# The traces of tools that OpenAI ran, which are skipped like those tools.
_HOSTED = (
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_call", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
    *("program", "program_output", "reasoning_deadline"),
)
# Calls of tools that OpenAI describes and the client runs, each with the key of its arguments.
_BUILT_IN_CALLS = {
    "local_shell_call": "action",
    "shell_call": "action",
    "apply_patch_call": "operation",
    "tool_search_call": "arguments",
}
_BUILT_IN_OUTPUTS = ("local_shell_call_output", "shell_call_output", "apply_patch_call_output")


def flat_name(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class Tool(Fields):
    """A tool, a namespace of them, or the choice of one."""

    type: str
    namespace: str = ""
    name: str = ""
    description: str = ""
    parameters: Json = Field(default_factory=dict)
    tools: "Items[Tool]" = Field(default_factory=list)


class Item(Fields):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | Items[Part] = ""
    call_id: CallId = ""
    namespace: str = ""
    name: str = ""
    arguments: str | Json = ""
    input: str = ""
    output: str | Items[Part] = ""
    tools: Items[Tool] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _as_plain_item(cls, data: Any) -> Any:
        """Other kinds of item use the same keys for other shapes."""
        if not isinstance(data, dict) or not isinstance(kind := data.get("type") or "", str):
            return data
        call = {"call_id": data.get("call_id") or data.get("id") or ""}
        if kind in _BUILT_IN_CALLS:
            arguments = data.get(_BUILT_IN_CALLS[kind]) or ""
            return call | {
                "type": "function_call",
                "name": kind.removesuffix("_call"),
                "arguments": arguments,
            }
        if kind in _BUILT_IN_OUTPUTS:
            output = data.get("output") or data.get("status") or ""
            text = output if isinstance(output, str) else json.dumps(output, ensure_ascii=False)
            return call | {"type": "function_call_output", "output": text}
        if kind == "tool_search_output":
            return data | call
        if kind == "current_time_reminder":
            return {"role": "system", "content": f"The time is {data.get('current_time')}."}
        if not kind and data.keys() - {"type"} == {"id"}:
            return {"type": "item_reference"}
        is_read = kind in ("", "message", "reasoning", "additional_tools") or kind.startswith(
            ("function_", "custom_")
        )
        return data if is_read else {"type": kind}


def to_messages(instructions: str, items: Sequence[Item]) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []

    def assistant() -> Json:
        """One turn's reasoning, text and calls come as separate items."""
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "tool_calls": []})
        return messages[-1]

    for index, item in enumerate(items):
        place = f"input.{index}"
        if item.type == "message" and item.role == "assistant":
            assistant()["content"].append(text_of(item.content, f"{place}.content"))
        elif item.type == "message":
            role = "user" if item.role == "user" else "system"
            messages.append({"role": role, "content": text_of(item.content, f"{place}.content", PARAGRAPH)})
        elif item.type == "reasoning":
            parts = [] if isinstance(item.content, str) else item.content
            assistant()["reasoning"] = "".join(part.text or "" for part in parts)
        elif item.type in ("function_call", "custom_tool_call"):
            arguments = item.arguments if item.type == "function_call" else {"input": item.input}
            call = {"id": item.call_id, "name": flat_name(item.namespace, item.name), "arguments": arguments}
            assistant()["tool_calls"].append(call)
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            result = text_of(item.output, f"{place}.output", PARAGRAPH)
            messages.append({"role": "tool", "content": result, "tool_call_id": item.call_id})
        elif item.type == "tool_search_output":
            found = [Part(type="tool_reference", name=tool.name) for tool in item.tools]
            messages.append(
                {"role": "tool", "content": text_of(found, place, PARAGRAPH), "tool_call_id": item.call_id}
            )
        elif item.type not in (*_HOSTED, "additional_tools"):
            raise unsupported(f"{place}.type", item.type)
    if not messages:
        raise InvalidRequestError("input is empty", reason="EMPTY_PROMPT", field="input")
    return [one | {"content": "".join(one["content"])} if "tool_calls" in one else one for one in messages]
