"""OpenAI's chat and completion bodies. A field that is not implemented is refused by name."""

from typing import Annotated, Any, ClassVar, Literal, cast

from pydantic import ConfigDict, Field, field_validator, model_validator

from foredraft.errors import ForedraftError, InvalidRequestError
from foredraft.requests import Options, PriorityName, SpeculationMode
from foredraft.rules import MAX_LOGPROBS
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
from foredraft_router.http.openai_answers import ChatShape, CompletionShape, error_body

# Values that ask for nothing, which some clients always send.
_IDLE_VALUES: dict[str, list[Any]] = {
    "echo": [False],
    "best_of": [1],
    "store": [False],
    "tools": [[]],
    "annotations": [[]],
    "modalities": [["text"]],
    "tool_choice": ["auto"],
}
# Fields that could not change an answer here, and those that SDKs add to messages that they hand back.
_IGNORED = {
    "user",
    "metadata",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
}
_IGNORED |= {"parsed", "include_obfuscation"}
_COMPLETION_MAX_TOKENS = 16
_SCHEMA_TYPES = ("object", "array", "string", "number", "integer", "boolean")
_SCHEMA_KEYS = ("json_schema", "properties", "items", "enum", "anyOf", "oneOf", "allOf", "$ref", "$schema")


class _Strict(Fields):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_idle(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {
            key: value
            for key, value in data.items()
            if key not in _IGNORED and value not in _IDLE_VALUES.get(key, ())
        }


class _StreamOptions(_Strict):
    include_usage: bool = False


class _Function(Fields):
    name: str
    description: str = ""
    parameters: Json = Field(default_factory=dict)
    arguments: str | Json = ""


class _Typed(Fields):
    """A tool, a call of one, or the choice of one."""

    type: str = "function"
    id: str = ""
    function: _Function | None = None

    def as_function(self, place: str) -> _Function:
        if self.type != "function":
            raise unsupported(f"{place}.type", self.type)
        if not self.function:
            raise InvalidRequestError(f"{place}.function is missing", field=place.partition(".")[0])
        return self.function


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Part] = ""
    # Chat templates have no place for it.
    name: str = ""
    tool_calls: Items[_Typed] = Field(default_factory=list)
    tool_call_id: str = ""
    reasoning_content: str = ""
    reasoning: str = ""

    def to_message(self, place: str) -> Json:
        functions = [call.as_function(f"{place}.tool_calls.{at}") for at, call in enumerate(self.tool_calls)]
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": text_of(self.content, f"{place}.content"),
            "tool_calls": [
                {"id": call.id, "name": function.name, "arguments": function.arguments}
                for call, function in zip(self.tool_calls, functions, strict=True)
            ],
            "tool_call_id": self.tool_call_id,
            "reasoning": self.reasoning_content or self.reasoning,
        }


class Schema(Fields):
    schema_: Json = Field({}, alias="schema")

    @model_validator(mode="before")
    @classmethod
    def _refuse_misplaced(cls, data: Any) -> Any:
        """Ignoring it, as other unknown fields are, would allow any JSON."""
        if isinstance(data, dict) and data.get("schema") is None:
            is_schema = data.get("type") in _SCHEMA_TYPES or any(data.get(key) for key in _SCHEMA_KEYS)
            if is_schema:
                raise ValueError("the JSON schema belongs under this object's key `schema`")
        return data


class _ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None


class _TemplateArguments(_Strict):
    enable_thinking: bool | None = None


class _OpenAiBody(Body, _Strict):
    _NOT_OPTIONS: ClassVar[set[str]] = {"stream", "stream_options", "logit_bias", "response_format"}

    model: str = ""
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: int | None = None
    min_tokens: int | None = None
    n: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Annotated[str, Field(pattern=r"^-?[0-9]{1,10}$")], float] = Field(default_factory=dict)
    stop: str | Items[str] | None = None
    stop_token_ids: Items[int] | None = None
    ignore_eos: bool | None = None
    speculation: SpeculationMode | None = None
    cache_salt: str | None = None
    priority: PriorityName | None = None
    response_format: _ResponseFormat | None = None
    regex: str | None = None
    choice: Items[str] | None = None

    @staticmethod
    def error_body(error: ForedraftError) -> Json:
        return error_body(error)

    def _options(self) -> Options:
        names = _OpenAiBody.model_fields.keys() - self._NOT_OPTIONS
        options = cast(Options, self.model_dump(include=names, exclude_none=True))
        options["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        if self.seed is not None and -(2**63) <= self.seed < 0:
            # OpenAI's seeds are signed.
            options["seed"] = self.seed + 2**64
        if (form := self.response_format) and form.type == "json_schema":
            if not form.json_schema:
                raise InvalidRequestError("response_format.json_schema is missing", field="response_format")
            options["json_schema"] = form.json_schema.schema_
        options["json_object"] = bool(form and form.type == "json_object")
        return options


class ChatBody(_OpenAiBody):
    messages: Items[_Message]
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: Items[_Typed] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | _Typed = "auto"
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: _TemplateArguments = _TemplateArguments()

    def to_request(self) -> generation_pb2.GenerateRequest:
        options = self._options()
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        if self.logprobs:
            options["logprobs"] = self.top_logprobs
        elif self.top_logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true", field="top_logprobs")
        functions = (tool.as_function(f"tools.{at}") for at, tool in enumerate(self.tools))
        options["tools"] = [function.model_dump(exclude={"arguments"}) for function in functions]
        choice = self.tool_choice
        options["tool_choice"] = (
            choice if isinstance(choice, str) else {"name": choice.as_function("tool_choice").name}
        )
        options["parallel_tool_calls"] = self.parallel_tool_calls
        effort = self.reasoning_effort
        options["thinking"] = (
            self.chat_template_kwargs.enable_thinking if effort is None else effort != "none"
        )
        return checked_request(
            [one.to_message(f"messages.{at}") for at, one in enumerate(self.messages)], options
        )

    def shape(self, run: Generation) -> Shape:
        return ChatShape(run.start, self.stream_options.include_usage)


class CompletionBody(_OpenAiBody):
    prompt: str | Items[int] = Field(union_mode="left_to_right")
    logprobs: int | None = None
    # Accepted because some clients send it to both routes.
    tool_choice: Literal["none"] = "none"

    @field_validator("prompt", mode="before")
    @classmethod
    def _unwrap(cls, prompt: Any) -> Any:
        if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
            return prompt
        if len(prompt) > 1:
            raise ValueError("send one prompt in each request")
        return prompt[0]

    def to_request(self) -> generation_pb2.GenerateRequest:
        options = self._options()
        options.setdefault("max_tokens", _COMPLETION_MAX_TOKENS)
        options["logprobs"] = self.logprobs
        return checked_request(self.prompt, options)

    def shape(self, run: Generation) -> Shape:
        return CompletionShape(run.start, self.stream_options.include_usage)
