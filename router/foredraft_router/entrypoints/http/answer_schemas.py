"""The answers as /openapi.json describes them. Some settings add further fields."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from foredraft_router.entrypoints.http.dialect import Json


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]
    completion_tokens_details: dict[str, int]


class Speculation(BaseModel):
    steps: int
    drafted: int
    accepted: int


class _Choice(BaseModel):
    index: int
    finish_reason: str
    logprobs: Json | None
    token_ids: list[int] | None = None


class _Completion(BaseModel):
    id: str
    created: int
    model: str
    system_fingerprint: str
    seed: int
    usage: Usage
    speculation: Speculation


class TextChoice(_Choice):
    text: str


class TextCompletion(_Completion):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | None = None
    tool_calls: list[Json] | None = None


class ChatChoice(_Choice):
    message: AssistantMessage


class ChatCompletion(_Completion):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ModelResponse(BaseModel):
    id: str
    object: Literal["response"]
    model: str
    status: str
    output: list[Json] = Field(description="Items of OpenAI's Responses API: reasoning, a message and calls.")
    usage: dict[str, Any]


class AnthropicMessage(BaseModel):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[Json] = Field(description="Anthropic's blocks: thinking, text and tool_use.")
    stop_reason: str
    stop_sequence: str | None
    usage: dict[str, Any]


class TokenCount(BaseModel):
    input_tokens: int


class Tokenized(BaseModel):
    count: int
    max_model_len: int | None
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(BaseModel):
    prompt: str


class Model(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str = Field(description="Where an adapter was loaded from, or else the model's first name.")
    parent: str | None = Field(description="For a LoRA adapter, the model that it adapts.")
    max_model_len: int | None = Field(description="The context length. Null until it is known.")


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[Model]


class Version(BaseModel):
    version: str


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None = None
    code: str | None = None


class Error(BaseModel):
    error: ErrorDetail
