"""Anthropic's request bodies. Unknown fields are ignored, because its agents add some in every release."""

import logging
from collections.abc import Iterator
from typing import ClassVar, Literal

from pydantic import Field

from foredraft.errors import ForedraftError, InvalidRequestError
from foredraft.requests import Options, PriorityName, SpeculationMode
from foredraft_proto.v1 import generation_pb2
from foredraft_router.generation import Generation
from foredraft_router.http.anthropic_answers import MessageShape, error_body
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
from foredraft_router.http.openai_requests import Schema

_log = logging.getLogger(__name__)
# Claude Code's first system line. It changes with every request, which would defeat the prefix cache.
_BILLING = "x-anthropic-billing-header:"
_BETWEEN_BLOCKS = "\n\n"


class _Block(Part):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: str = ""
    content: str | Items[Part] = ""
    is_error: bool = False


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | Items[_Block]

    def to_messages(self, place: str) -> Iterator[Json]:
        blocks = [_Block(text=self.content)] if isinstance(self.content, str) else self.content
        texts, thoughts, calls, has_results = [], [], [], False
        for index, block in enumerate(blocks):
            if block.type == "text":
                texts.append(block.text or "")
            elif block.type == "thinking":
                thoughts.append(block.thinking)
            elif block.type == "tool_use":
                calls.append({"id": block.id, "name": block.name, "arguments": block.input})
            elif block.type == "tool_result":
                result = text_of(block.content, f"{place}.content.{index}.content", _BETWEEN_BLOCKS)
                result, has_results = f"Error: {result}" if block.is_error else result, True
                yield {"role": "tool", "content": result, "tool_call_id": block.tool_use_id}
            elif block.type != "redacted_thinking":
                raise unsupported(f"{place}.content.{index}.type", block.type)
        text = _without_billing(texts) if self.role == "system" else _BETWEEN_BLOCKS.join(texts)
        if text or calls or not (has_results or self.role == "system"):
            yield {"role": self.role, "content": text, "tool_calls": calls, "reasoning": "".join(thoughts)}


def _without_billing(texts: list[str]) -> str:
    kept = (text.partition("\n")[2] if text.startswith(_BILLING) else text for text in texts)
    return _BETWEEN_BLOCKS.join(filter(None, kept))


class _Tool(Fields):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Json = Field(default_factory=dict)


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Fields):
    type: str = "disabled"


class _OutputConfig(Fields):
    format: Schema | None = None


class CountBody(Body):
    model: str = ""
    messages: Items[_Message]
    system: str | Items[_Block] = ""
    tools: Items[_Tool] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking = _Thinking()

    @staticmethod
    def error_body(error: ForedraftError) -> Json:
        return error_body(error)

    def to_request(self) -> generation_pb2.GenerateRequest:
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

    def _options(self) -> Options:
        choice, tools = self.tool_choice, [tool for tool in self.tools if tool.type == "custom"]
        if skipped := len(self.tools) - len(tools):
            _log.warning(
                "skipping %d of a request's tools, which only Anthropic can run or describe", skipped
            )
        options = Options(
            model=self.model,
            tools=[
                {"name": one.name, "description": one.description, "parameters": one.input_schema}
                for one in tools
            ],
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            thinking=self.thinking.type != "disabled",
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

    max_tokens: int
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    stop_sequences: Items[str] | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: Schema | None = None
    seed: int | None = None
    speculation: SpeculationMode | None = None
    cache_salt: str | None = None
    priority: PriorityName | None = None

    def _options(self) -> Options:
        form = self.output_config.format or self.output_format
        return super()._options() | Options(
            max_tokens=self.max_tokens,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            stop=self.stop_sequences,
            json_schema=form.schema_ if form else None,
            seed=self.seed,
            speculation=self.speculation,
            cache_salt=self.cache_salt,
            priority=self.priority,
        )
