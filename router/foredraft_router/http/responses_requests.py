"""OpenAI's Responses bodies, without state. Unknown fields are ignored, because Codex often adds some."""

import logging
from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar, Literal

from pydantic import Field

from foredraft.errors import ForedraftError, InvalidRequestError
from foredraft.requests import Options, PriorityName, SpeculationMode
from foredraft_proto.v1 import generation_pb2
from foredraft_router.generation import Generation
from foredraft_router.http.dialect import (
    Body,
    Fields,
    Items,
    Json,
    Part,
    Shape,
    checked_request,
    text_of,
    unsupported,
)
from foredraft_router.http.openai_answers import error_body
from foredraft_router.http.openai_requests import Schema
from foredraft_router.http.responses_answers import ClientTool, ResponseShape

_log = logging.getLogger(__name__)
# A custom tool takes free text, which the model passes as this one argument.
_TEXT_INPUT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


def _flat_name(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class _Item(Fields):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | Items[Part] = ""
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: str | Json = ""
    input: str = ""
    output: str | Items[Part] = ""


class _Tool(Fields):
    """A tool, a namespace of them, or the choice of one."""

    type: str
    namespace: str = ""
    name: str = ""
    description: str = ""
    parameters: Json = Field(default_factory=dict)
    tools: "Items[_Tool]" = Field(default_factory=list)


class _Format(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class _Text(Fields):
    format: _Format = _Format.model_validate({})


class _Reasoning(Fields):
    effort: str | None = None


class ResponsesBody(Body):
    CLAMPS: ClassVar[bool] = True
    OWN_NAMES: ClassVar[dict[str, str]] = {"max_tokens": "max_output_tokens"}

    model: str = ""
    input: str | Items[_Item]
    instructions: str = ""
    tools: Items[_Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    speculation: SpeculationMode | None = None
    cache_salt: str | None = None
    priority: PriorityName | None = None
    # These need a server that stores or computes more than this one does.
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: Any = None
    top_logprobs: Any = None

    @staticmethod
    def error_body(error: ForedraftError) -> Json:
        return error_body(error)

    def to_request(self) -> generation_pb2.GenerateRequest:
        for name in ("previous_response_id", "conversation", "prompt", "background", "top_logprobs"):
            if getattr(self, name):
                raise unsupported(name, "this field")
        choice, form, effort = self.tool_choice, self.text.format, self.reasoning.effort
        if not isinstance(choice, str) and choice.type not in ("function", "custom"):
            raise unsupported("tool_choice.type", choice.type)
        tools = [
            {
                "name": _flat_name(namespace, tool.name),
                "description": tool.description,
                "parameters": _TEXT_INPUT if tool.type == "custom" else tool.parameters,
            }
            for namespace, tool in self._client_tools
        ]
        options = Options(
            model=self.model,
            tools=tools,
            tool_choice=choice
            if isinstance(choice, str)
            else {"name": _flat_name(choice.namespace, choice.name)},
            parallel_tool_calls=self.parallel_tool_calls,
            json_schema=form.schema_ if form.type == "json_schema" else None,
            json_object=form.type == "json_object",
            thinking=None if effort is None else effort != "none",
            max_tokens=self.max_output_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            seed=self.seed,
            speculation=self.speculation,
            cache_salt=self.cache_salt,
            priority=self.priority,
        )
        return checked_request(self._messages(), options)

    def shape(self, run: Generation) -> Shape:
        tools = {
            _flat_name(namespace, tool.name): ClientTool(namespace, tool.name, tool.type == "custom")
            for namespace, tool in self._client_tools
        }
        echoed = self.model_dump(
            include={"instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "top_p"}
        )
        echoed |= {"tools": [], "tool_choice": "auto"}
        echoed |= self.model_dump(include={"tools", "tool_choice"}, exclude_unset=True)
        return ResponseShape(run.start, tools, echoed)

    @cached_property
    def _client_tools(self) -> list[tuple[str, _Tool]]:
        """The tools that the client runs itself, each with its namespace."""

        def flatten() -> Iterator[tuple[str, _Tool]]:
            for tool in self.tools:
                yield from (
                    ((tool.name, one) for one in tool.tools) if tool.type == "namespace" else [("", tool)]
                )

        every = list(flatten())
        ours = [(namespace, tool) for namespace, tool in every if tool.type in ("function", "custom")]
        if skipped := len(every) - len(ours):
            _log.warning("skipping %d of a request's tools, which only OpenAI can run or describe", skipped)
        return ours

    def _messages(self) -> list[Json]:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []

        def assistant() -> Json:
            """One turn's reasoning, text and calls come as separate items."""
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": [], "tool_calls": []})
            return messages[-1]

        for index, item in enumerate(
            [_Item(content=self.input)] if isinstance(self.input, str) else self.input
        ):
            place = f"input.{index}"
            if item.type == "message" and item.role == "assistant":
                assistant()["content"].append(text_of(item.content, f"{place}.content"))
            elif item.type == "message":
                role = "user" if item.role == "user" else "system"
                messages.append({"role": role, "content": text_of(item.content, f"{place}.content", "\n\n")})
            elif item.type == "reasoning":
                parts = [] if isinstance(item.content, str) else item.content
                assistant()["reasoning"] = "".join(part.text or "" for part in parts)
            elif item.type in ("function_call", "custom_tool_call"):
                arguments = item.arguments if item.type == "function_call" else {"input": item.input}
                call = {
                    "id": item.call_id,
                    "name": _flat_name(item.namespace, item.name),
                    "arguments": arguments,
                }
                assistant()["tool_calls"].append(call)
            elif item.type in ("function_call_output", "custom_tool_call_output"):
                result = text_of(item.output, f"{place}.output", "\n\n")
                messages.append({"role": "tool", "content": result, "tool_call_id": item.call_id})
            else:
                raise unsupported(f"{place}.type", item.type)
        if not messages:
            raise InvalidRequestError("input is empty", reason="EMPTY_PROMPT", field="input")
        return [
            one | {"content": "".join(one["content"])} if "tool_calls" in one else one for one in messages
        ]
