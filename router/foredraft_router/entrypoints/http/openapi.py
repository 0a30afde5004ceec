"""The document at /openapi.json. The routes read their bodies themselves, so FastAPI cannot derive it."""

from typing import NamedTuple

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core.core_schema import ModelSchema

from foredraft_router.entrypoints.http import answer_schemas as answers
from foredraft_router.entrypoints.http.anthropic_requests import CountBody, MessagesBody
from foredraft_router.entrypoints.http.dialect import Fields, Json
from foredraft_router.entrypoints.http.lora_requests import LoadLoraBody, UnloadLoraBody
from foredraft_router.entrypoints.http.openai_requests import ChatBody, CompletionBody
from foredraft_router.entrypoints.http.responses_requests import ResponsesBody
from foredraft_router.entrypoints.http.tokenize_requests import DetokenizeBody, TokenizeBody


class _Route(NamedTuple):
    """One with a body is a POST, and any other a GET."""

    summary: str
    answer: type[BaseModel] | None = None
    body: type[BaseModel] | None = None
    streams: bool = False
    needs_key: bool = True


_ROUTES = {
    "/v1/chat/completions": _Route("Answer a chat", answers.ChatCompletion, ChatBody, streams=True),
    "/v1/completions": _Route("Continue prompts", answers.TextCompletion, CompletionBody, streams=True),
    "/v1/responses": _Route("OpenAI's Responses API", answers.ModelResponse, ResponsesBody, streams=True),
    "/v1/messages": _Route("Anthropic's Messages API", answers.AnthropicMessage, MessagesBody, streams=True),
    "/v1/messages/count_tokens": _Route("Count the tokens of messages", answers.TokenCount, CountBody),
    "/tokenize": _Route("Turn a text or a chat into token ids", answers.Tokenized, TokenizeBody),
    "/detokenize": _Route("Turn token ids into text", answers.Detokenized, DetokenizeBody),
    "/v1/models": _Route("List the served models", answers.ModelList),
    "/v1/models/{name}": _Route("Describe a served model", answers.Model),
    "/v1/load_lora_adapter": _Route("Load a LoRA adapter, as an admin", body=LoadLoraBody),
    "/v1/unload_lora_adapter": _Route("Unload a LoRA adapter, as an admin", body=UnloadLoraBody),
    "/version": _Route("Foredraft's version", answers.Version),
    "/openapi.json": _Route("This document"),
    "/health": _Route("200 if the router can serve, otherwise 503", needs_key=False),
    "/metrics": _Route("Metrics in Prometheus's text format", needs_key=False),
}


class _WithUndeclaredFields(GenerateJsonSchema):
    """Adds the fields that are dropped before a body is validated."""

    def model_schema(self, schema: ModelSchema) -> JsonSchemaValue:
        described, kind = super().model_schema(schema), schema["cls"]
        if issubclass(kind, Fields):
            fields = described["properties"]
            fields |= {name: {"description": "Accepted and ignored."} for name in sorted(kind.IGNORED)}
            for name, values in kind.UNSERVED.items():
                fields[name] = {"description": "Not supported, so it must be off.", "enum": [None, *values]}
        return described


def openapi_document(version: str, *, has_keys: bool) -> Json:
    models: list[type[BaseModel]] = [
        answers.Error,
        *(one for route in _ROUTES.values() for one in (route.body, route.answer) if one),
    ]
    references, definitions = models_json_schema(
        [(model, "validation") for model in models],
        ref_template="#/components/schemas/{model}",
        schema_generator=_WithUndeclaredFields,
    )

    def content(model: type[BaseModel]) -> Json:
        return {"application/json": {"schema": references[model, "validation"]}}

    def describe(path: str, route: _Route) -> Json:
        success: Json = {"description": "Success."}
        if route.answer:
            success["content"] = content(route.answer)
        if route.streams:
            success["description"] = "The whole answer, or server-sent events if `stream` is true."
            success["content"]["text/event-stream"] = {"schema": {"type": "string"}}
        operation: Json = {"summary": route.summary, "responses": {"200": success}}
        if route.needs_key:
            operation["responses"]["default"] = {
                "description": "An error.",
                "content": content(answers.Error),
            }
            operation["security"] = [{"bearer": []}, {"header": []}] if has_keys else []
        if route.body:
            operation["requestBody"] = {"required": True, "content": content(route.body)}
        if "{name}" in path:
            name = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
            operation["parameters"] = [name]
        return {"post" if route.body else "get": operation}

    schemes = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Foredraft", "version": version, "description": "In a body, null means unset."},
        "paths": {path: describe(path, route) for path, route in _ROUTES.items()},
        "components": {"schemas": definitions["$defs"], "securitySchemes": schemes},
    }
