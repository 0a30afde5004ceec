"""OpenAI's Responses bodies, without state. Unknown fields are ignored, because Codex often adds some."""

import logging
from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar, Literal

from pydantic import Field

from foredraft.errors import ForedraftError
from foredraft.requests import Options
from foredraft_common.sampling_params import MAX_LOGPROBS
from foredraft_proto.v1 import generation_pb2
from foredraft_router.entrypoints.http.custom_tools import TEXT_INPUT
from foredraft_router.entrypoints.http.dialect import (
    Fields,
    Integer,
    Items,
    Json,
    Shape,
    checked_request,
    unsupported,
)
from foredraft_router.entrypoints.http.openai_answers import error_body
from foredraft_router.entrypoints.http.responses_answers import ClientTool, ResponseShape
from foredraft_router.entrypoints.http.responses_items import Item, Tool, flat_name, to_messages
from foredraft_router.entrypoints.http.settings import Constraint, Schema, SettingsBody
from foredraft_router.entrypoints.http.unserved import OFF
from foredraft_router.execution.generation import Generation

_log = logging.getLogger(__name__)


class _ToolChoice(Tool):
    mode: Literal["auto", "required"] = "auto"


class _Format(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class _Text(Fields):
    format: _Format = _Format.model_validate({})


class _Reasoning(Fields):
    effort: str | None = None


class ResponsesBody(SettingsBody):
    CLAMPS: ClassVar[bool] = True
    OWN_NAMES: ClassVar[dict[str, str]] = {"max_tokens": "max_output_tokens"}
    # These need a server that stores or computes more than this one does.
    UNSERVED: ClassVar = dict.fromkeys(
        (
            "previous_response_id",
            "previous_input_messages",
            "conversation",
            "prompt",
            "background",
            "moderation",
        ),
        OFF,
    )

    input: str | Items[Item] = Field(default_factory=list)
    instructions: str = ""
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    max_output_tokens: Integer | None = None
    include: Items[str] = Field(default_factory=list)
    top_logprobs: Integer = Field(0, ge=0, le=MAX_LOGPROBS)

    @staticmethod
    def error_body(error: ForedraftError) -> Json:
        return error_body(error)

    def to_request(self) -> generation_pb2.GenerateRequest:
        effort = self.reasoning.effort
        options = self._options() | self._template_options(
            None if effort is None else effort != "none", effort
        )
        options |= self._tool_options() | Options(max_tokens=self.max_output_tokens)
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            options["logprobs"] = self.top_logprobs
        return checked_request(to_messages(self.instructions, self._items), options)

    def shape(self, run: Generation) -> Shape:
        tools = {
            flat_name(namespace, tool.name): ClientTool(namespace, tool.name, tool.type == "custom")
            for namespace, tool in self._client_tools
        }
        echoed = self.model_dump(
            include={"instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "top_p"}
        )
        echoed |= {"tools": [], "tool_choice": "auto"}
        echoed |= self.model_dump(include={"tools", "tool_choice"}, exclude_unset=True)
        return ResponseShape(run.start, tools, echoed)

    def _constraints(self) -> Iterator[Constraint]:
        form = self.text.format
        if form.type != "text":
            yield "text", form.type, form.schema_ if form.type == "json_schema" else True
        yield from super()._constraints()

    def _tool_options(self) -> Options:
        choice = self.tool_choice
        tools: list[Json] = [
            {
                "name": flat_name(namespace, tool.name),
                "description": tool.description,
                "parameters": TEXT_INPUT if tool.type == "custom" else tool.parameters,
            }
            for namespace, tool in self._client_tools
        ]
        options = Options(tools=tools, parallel_tool_calls=self.parallel_tool_calls)
        if isinstance(choice, str):
            return options | Options(tool_choice=choice)
        if choice.type == "allowed_tools":
            names = {flat_name(tool.namespace, tool.name) for tool in choice.tools}
            return options | Options(
                tools=[one for one in tools if one["name"] in names], tool_choice=choice.mode
            )
        if choice.type not in ("function", "custom"):
            raise unsupported("tool_choice.type", choice.type)
        return options | Options(tool_choice={"name": flat_name(choice.namespace, choice.name)})

    @property
    def _items(self) -> list[Item]:
        return [Item(content=self.input)] if isinstance(self.input, str) else self.input

    @cached_property
    def _client_tools(self) -> list[tuple[str, Tool]]:
        """The tools that the client runs itself, each with its namespace."""

        def flatten(tools: list[Tool]) -> Iterator[tuple[str, Tool]]:
            for tool in tools:
                yield from (
                    ((tool.name, one) for one in tool.tools) if tool.type == "namespace" else [("", tool)]
                )

        # A history may add a tool that the request has already, or add one twice.
        added = {(space, tool.name): tool for item in self._items for space, tool in flatten(item.tools)}
        every = [(space, tool) for space, tool in flatten(self.tools) if (space, tool.name) not in added]
        every += [(space, tool) for (space, _), tool in added.items()]
        ours = [(namespace, tool) for namespace, tool in every if tool.type in ("function", "custom")]
        if skipped := len(every) - len(ours):
            _log.warning("skipping %d of a request's tools, which only OpenAI can run or describe", skipped)
        return ours
