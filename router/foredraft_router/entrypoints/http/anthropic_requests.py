"""Anthropic's request bodies. Unknown fields are ignored, because its agents add some in every release."""

import logging
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from pydantic import Field, model_validator

from foredraft.errors import ForedraftError, InvalidRequestError
from foredraft.requests import Options
from foredraft_proto.v1 import generation_pb2
from foredraft_router.entrypoints.http.anthropic_answers import MessageShape, error_body
from foredraft_router.entrypoints.http.content import PARAGRAPH, Part, text_of
from foredraft_router.entrypoints.http.dialect import (
    CallId,
    Fields,
    Integer,
    Items,
    Json,
    Shape,
    checked_request,
    unsupported,
)
from foredraft_router.entrypoints.http.settings import Constraint, Schema, SettingsBody
from foredraft_router.execution.generation import Generation

_log = logging.getLogger(__name__)
# Claude Code's first system line. It changes with every request, which would defeat the prefix cache.
_BILLING = "x-anthropic-billing-header:"
# What only Anthropic can read, and the traces of its hosted tools, whose results end in `_tool_result`.
_SKIPPED = ("redacted_thinking", "fallback", "server_tool_use", "mcp_tool_use", "mcp_tool_listing")


def _is_skipped(kind: Any) -> bool:
    return isinstance(kind, str) and (kind in _SKIPPED or kind.endswith("_tool_result"))


class _Tool(Fields):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Json = Field(default_factory=dict)


class _ToolChange(Fields):
    name: str = ""
    definition: _Tool | None = None


class _Block(Part):
    id: CallId = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: CallId = ""
    is_error: bool = False
    tool: _ToolChange | None = None

    @model_validator(mode="before")
    @classmethod
    def _empty_if_skipped(cls, data: Any) -> Any:
        """Such blocks use the same keys for other shapes."""
        return {"type": data["type"]} if isinstance(data, dict) and _is_skipped(data.get("type")) else data


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | Items[_Block] = ""

    @property
    def blocks(self) -> list[_Block]:
        return [_Block(text=self.content)] if isinstance(self.content, str) else self.content

    def to_messages(self, place: str) -> Iterator[Json]:
        texts, thoughts, calls, has_results = [], [], [], False
        for index, block in enumerate(self.blocks):
            if block.type == "text":
                texts.append(block.text or "")
            elif block.type == "thinking":
                thoughts.append(block.thinking)
            elif block.type == "tool_use":
                calls.append({"id": block.id, "name": block.name, "arguments": block.input})
            elif block.type == "tool_result":
                result = text_of(block.content, f"{place}.content.{index}.content", PARAGRAPH)
                result, has_results = f"Error: {result}" if block.is_error else result, True
                yield {"role": "tool", "content": result, "tool_call_id": block.tool_use_id}
            elif block.type not in ("tool_addition", "tool_removal") and not _is_skipped(block.type):
                texts.append(block.to_text(f"{place}.content.{index}"))
        text = _without_billing(texts) if self.role == "system" else PARAGRAPH.join(texts)
        if text or calls or not (has_results or self.role == "system"):
            yield {"role": self.role, "content": text, "tool_calls": calls, "reasoning": "".join(thoughts)}


def _without_billing(texts: list[str]) -> str:
    kept = (text.partition("\n")[2] if text.startswith(_BILLING) else text for text in texts)
    return PARAGRAPH.join(filter(None, kept))


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Fields):
    type: str = "disabled"


class _OutputConfig(Fields):
    format: Schema | None = None


class CountBody(SettingsBody):
    messages: Items[_Message]
    system: str | Items[_Block] = ""
    tools: Items[_Tool] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    thread: Json = Field(default_factory=dict)

    @staticmethod
    def error_body(error: ForedraftError) -> Json:
        return error_body(error)

    def to_request(self) -> generation_pb2.GenerateRequest:
        if self.thread.get("type") == "continue":
            raise unsupported("thread", "continuing a stored conversation")
        messages = list(_Message(role="system", content=self.system).to_messages("system"))
        for index, message in enumerate(self.messages):
            messages += message.to_messages(f"messages.{index}")
        options = self._options()
        last = messages[-1] if messages else {}
        if last.get("role") == "assistant" and not last["tool_calls"]:
            options["continue_last"] = bool(last["content"].strip())
            messages = messages if options["continue_last"] else messages[:-1]
        return checked_request(messages, options)

    def shape(self, run: Generation) -> Shape:
        return MessageShape(run.start)

    def _tools(self) -> list[_Tool]:
        """Those on offer after the history's additions and removals."""
        added: dict[str, _Tool] = {}
        removed = set()
        for block in (block for message in self.messages for block in message.blocks):
            if block.tool and block.type == "tool_removal":
                removed.add(block.tool.name)
            elif block.tool and block.type == "tool_addition":
                definition = block.tool.definition
                added |= {definition.name: definition} if definition else {}
                removed.discard(definition.name if definition else block.tool.name)
        every = [*(tool for tool in self.tools if tool.name not in added), *added.values()]
        return [tool for tool in every if tool.name not in removed]

    def _options(self) -> Options:
        choice, every = self.tool_choice, self._tools()
        tools = [tool for tool in every if tool.type == "custom"]
        if skipped := len(every) - len(tools):
            _log.warning(
                "skipping %d of a request's tools, which only Anthropic can run or describe", skipped
            )
        options = super()._options() | self._template_options(
            self.thinking.type != "disabled" if self.thinking else None
        )
        options |= Options(
            tools=[
                {"name": one.name, "description": one.description, "parameters": one.input_schema}
                for one in tools
            ],
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            # Off unless it is asked for.
            thinking=bool(options["thinking"]),
        )
        if choice.type == "tool":
            if not choice.name:
                raise InvalidRequestError("tool_choice.name is missing", field="tool_choice")
            options["tool_choice"] = {"name": choice.name}
        else:
            options["tool_choice"] = "required" if choice.type == "any" else choice.type
        return options


class MessagesBody(CountBody):
    CLAMPS: ClassVar[bool] = True
    OWN_NAMES: ClassVar[dict[str, str]] = {"stop": "stop_sequences"}
    UNSERVED: ClassVar = {"compaction": ()}

    max_tokens: Integer
    stop_sequences: Items[str] | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: Schema | None = None

    def _constraints(self) -> Iterator[Constraint]:
        if form := self.output_config.format or self.output_format:
            yield "output_config", "json_schema", form.schema_
        yield from super()._constraints()

    def _options(self) -> Options:
        return super()._options() | Options(
            max_tokens=self.max_tokens,
            # Clients warm the cache with max_tokens 0, which needs a scored prompt.
            prompt_logprobs=0 if self.max_tokens == 0 else None,
            stop=self.stop_sequences or self.stop,
        )
