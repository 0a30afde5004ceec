"""OpenAI's request bodies, turned into gRPC requests. A field that is not implemented is refused by name."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self, cast

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from foredraft.errors import InvalidRequestError
from foredraft.requests import Options, SpeculationMode, build_request
from foredraft.rules import MAX_LOGPROBS
from foredraft_proto.v1 import generation_pb2

# Values that ask for nothing, which some clients always send.
_IDLE_VALUES: dict[str, list[Any]] = {
    "echo": [False],
    "best_of": [1],
    "store": [False],
    "tools": [[]],
    "tool_calls": [[]],
    "annotations": [[]],
    "tool_choice": ["none", "auto"],
    "response_format": [{"type": "text"}],
}
_COMPLETION_MAX_TOKENS = 16
# How pydantic names an alternative of a union in an error's path.
_ALTERNATIVE = re.compile(r"str|list\[.*\]")


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value not in (None, *_IDLE_VALUES.get(key, ()))}


class _StreamOptions(_Strict):
    include_usage: bool = False


class _TextPart(_Strict):
    type: Literal["text"]
    text: str


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_TextPart] = ""

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class Body(_Strict):
    _NOT_OPTIONS: ClassVar[set[str]] = {"stream", "stream_options", "user", "logit_bias", "logprobs"}

    model: str = ""
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    user: str = ""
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
    logit_bias: dict[Annotated[str, Field(pattern=r"^-?[0-9]{1,10}$")], float] = {}
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    speculation: SpeculationMode | None = None
    cache_salt: str | None = None

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            return cls.model_validate_json(raw)
        except ValidationError as error:
            # Of a union's alternatives, the one that got furthest is the one that was meant.
            first = max(error.errors(include_input=False), key=lambda one: len(one["loc"]))
            path = (str(part) for part in first["loc"] if not _ALTERNATIVE.fullmatch(str(part)))
            place = ".".join(path)[:200] or "the body"
            problem = "this field is not supported" if first["type"] == "extra_forbidden" else first["msg"]
            field = str(first["loc"][0])[:200] if first["loc"] else None
            raise InvalidRequestError(f"{place}: {problem}", field=field) from None

    def to_request(self) -> generation_pb2.GenerateRequest:
        raise NotImplementedError

    def _options(self) -> Options:
        names = Body.model_fields.keys() - self._NOT_OPTIONS
        options = cast(Options, self.model_dump(include=names, exclude_none=True))
        options["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        if self.seed is not None and -(2**63) <= self.seed < 0:
            # OpenAI's seeds are signed.
            options["seed"] = self.seed + 2**64
        return options


class ChatBody(Body):
    messages: list[_Message]
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    def to_request(self) -> generation_pb2.GenerateRequest:
        options = self._options()
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        if self.logprobs:
            options["logprobs"] = self.top_logprobs
        elif self.top_logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true", field="top_logprobs")
        messages = [
            {"role": "system" if message.role == "developer" else message.role, "content": message.text}
            for message in self.messages
        ]
        return build_request(messages, options)


class CompletionBody(Body):
    prompt: str | list[int]
    logprobs: int | None = None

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
        return build_request(self.prompt, options)
