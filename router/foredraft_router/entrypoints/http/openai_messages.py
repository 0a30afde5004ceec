"""Messages and tools in OpenAI's chat bodies. Unknown keys are ignored, as clients replay all they stored."""

from itertools import groupby
from typing import Any, Literal

from pydantic import Field, model_validator

from foredraft.errors import InvalidRequestError
from foredraft_router.entrypoints.http.content import Part
from foredraft_router.entrypoints.http.custom_tools import TEXT_INPUT
from foredraft_router.entrypoints.http.dialect import CallId, Fields, Items, Json, unsupported

_ROLES = {"developer": "system", "latest_reminder": "system", "function": "tool"}


class Function(Fields):
    """A function or a custom tool, or a call of one."""

    name: str
    description: str = ""
    parameters: Json = Field(default_factory=dict)
    arguments: str | Json = ""
    input: str = ""


class Tool(Fields):
    """A tool, a call of one, or the choice of one."""

    type: str = "function"
    id: CallId = ""
    function: Function | None = None
    custom: Function | None = None

    def details(self, place: str) -> Function:
        if self.type not in ("function", "custom"):
            raise unsupported(f"{place}.type", self.type)
        if not (details := self.custom if self.type == "custom" else self.function):
            raise InvalidRequestError(f"{place}.{self.type} is missing", field=place.partition(".")[0])
        return details

    def to_tool(self, place: str) -> Json:
        details = self.details(place)
        parameters = TEXT_INPUT if self.type == "custom" else details.parameters
        return {"name": details.name, "description": details.description, "parameters": parameters}

    def to_call(self, place: str) -> Json:
        details = self.details(place)
        arguments = {"input": details.input} if self.type == "custom" else details.arguments
        return {"id": self.id, "name": details.name, "arguments": arguments}


class _AllowedTools(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[Tool]


class ToolChoice(Tool):
    allowed_tools: _AllowedTools | None = None


class Message(Fields):
    role: Literal["system", "developer", "latest_reminder", "user", "assistant", "tool", "function"]
    content: str | Items[Part] = ""
    refusal: str = ""
    tool_calls: Items[Tool] = Field(default_factory=list)
    function_call: Function | None = None
    tool_call_id: CallId = ""
    reasoning_content: str = ""
    reasoning: str = ""
    # SGLang lets a system message offer more tools.
    tools: Items[Tool] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _as_stored(cls, data: Any) -> Any:
        """Stores fill a message's unused keys with empty values of any type."""
        if not isinstance(data, dict):
            return data
        kept = {key: value for key, value in data.items() if value not in ("", [], {}) and value is not False}
        if isinstance(role := kept.get("role"), str):
            kept["role"] = role.lower()
        if kept.get("role") not in ("system", "developer"):
            kept.pop("tools", None)
        if isinstance(call := kept.get("function_call"), dict) and not call.get("name"):
            del kept["function_call"]
        if not isinstance(kept.get("reasoning", ""), str):
            del kept["reasoning"]
        if isinstance(content := kept.get("content"), list):
            # vLLM takes bare strings as parts. Joined, they stay within the limit on objects.
            runs = groupby(content, lambda part: isinstance(part, str))
            kept["content"] = [
                part for bare, run in runs for part in ([{"text": "".join(run)}] if bare else run)
            ]
        return kept

    def to_message(self, place: str) -> Json:
        texts, thoughts = [], []
        parts = [Part(text=self.content)] if isinstance(self.content, str) else self.content
        for index, part in enumerate(parts):
            if part.type in ("thinking", "reasoning", "redacted_thinking"):
                thoughts.append(part.thinking or part.text or "")
            else:
                texts.append(part.to_text(f"{place}.content.{index}"))
        calls = self.tool_calls or ([Tool(function=self.function_call)] if self.function_call else [])
        return {
            "role": _ROLES.get(self.role, self.role),
            "content": "".join(texts) or self.refusal,
            "tool_calls": [call.to_call(f"{place}.tool_calls.{at}") for at, call in enumerate(calls)],
            "tool_call_id": self.tool_call_id,
            "reasoning": self.reasoning_content or self.reasoning or "".join(thoughts),
        }
