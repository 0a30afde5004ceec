"""The settings that every route takes, under the names that OpenAI, vLLM and SGLang give them."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, cast

from pydantic import ConfigDict, Field, model_validator

from foredraft.errors import InvalidRequestError
from foredraft.requests import Options, PriorityName, SpeculationMode
from foredraft_router.entrypoints.http.dialect import Body, Fields, Integer, Items, Json, unsupported
from foredraft_router.entrypoints.http.unserved import OFF

# The client's name for a constraint, the option that it becomes, and its value, which may be None.
Constraint = tuple[str, str, Any]

_SCHEMA_TYPES = ("object", "array", "string", "number", "integer", "boolean")
_SCHEMA_KEYS = ("json_schema", "properties", "items", "enum", "anyOf", "oneOf", "allOf", "$ref", "$schema")
_SAME_IN_OPTIONS = {
    *("model", "temperature", "top_k", "top_p", "min_p", "seed"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("min_tokens", "stop", "stop_token_ids", "ignore_eos"),
    *("skip_special_tokens", "speculation", "cache_salt"),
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


class _ResponseFormat(Fields):
    type: str
    json_schema: Schema | None = None
    # SGLang also takes it here.
    schema_: Json | None = Field(None, alias="schema")

    def constraints(self) -> Iterator[Constraint]:
        schema = self.json_schema.schema_ if self.json_schema else self.schema_
        if self.type == "json_schema" and schema is None:
            raise InvalidRequestError("response_format.json_schema is missing", field="response_format")
        if self.type == "json_schema" or (self.type == "json_object" and self.schema_):
            yield "response_format", "json_schema", schema
        elif self.type == "json_object":
            yield "response_format", "json_object", True
        elif self.type != "text":
            raise unsupported("response_format.type", self.type)


class _StructuredOutputs(Fields):
    # A misspelled constraint would otherwise allow any text.
    model_config = ConfigDict(extra="forbid")
    IGNORED: ClassVar = ("disable_any_whitespace", "disable_fallback", "_backend", "_backend_was_auto")
    UNSERVED: ClassVar = dict.fromkeys(
        ("grammar", "structural_tag", "whitespace_pattern", "disable_additional_properties"), OFF
    )

    json_schema: str | Json | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None


class SettingsBody(Body):
    """A setting that the client leaves out stays unset, because its default is the model's."""

    model: str = ""
    temperature: float | None = None
    top_k: Integer | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: Integer | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Annotated[str, Field(pattern=r"^-?[0-9]{1,10}$")], float] = Field(default_factory=dict)
    min_tokens: Integer | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: Items[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool | None = None
    speculation: SpeculationMode | None = None
    cache_salt: str | None = None
    extra_key: str = ""
    priority: PriorityName | Integer | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)

    response_format: _ResponseFormat | None = None
    structured_outputs: _StructuredOutputs = _StructuredOutputs.model_validate({})
    json_schema: str | Json | None = None
    regex: str | None = None
    choice: Items[str] | None = None
    guided_json: str | Json | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None

    def _options(self) -> Options:
        options = cast(Options, self.model_dump(include=_SAME_IN_OPTIONS, exclude_none=True))
        options["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        options["include_stop_string"] = self.include_stop_str_in_output or self.no_stop_trim
        if self.seed is not None and -(2**63) <= self.seed < 0:
            # OpenAI's seeds are signed.
            options["seed"] = self.seed + 2**64
        if self.top_k == -1:
            options["top_k"] = 0
        if self.top_p == 0:
            # OpenAI and Anthropic allow it, and keep the likeliest token.
            options |= Options(top_p=1, top_k=1)
        if self.extra_key:
            options["cache_salt"] = json.dumps([self.cache_salt or "", self.extra_key], ensure_ascii=False)
        if isinstance(self.priority, int):
            options["priority"] = "batch" if self.priority > 0 else "interactive"
        else:
            options["priority"] = self.priority
        return options | self._constraint()

    def _template_options(self, thinking: bool | None, effort: object = None, **more: Any) -> Options:
        """`thinking` is what the dialect's own field asks for, which goes before the template's switch."""
        if isinstance(effort, str) and effort != "none":
            more["reasoning_effort"] = effort
        variables = more | self.chat_template_kwargs
        switch = variables.pop("enable_thinking", None)
        if not isinstance(switch, bool | None):
            raise InvalidRequestError(
                "chat_template_kwargs.enable_thinking must be true or false", field="chat_template_kwargs"
            )
        return Options(
            thinking=switch if thinking is None else thinking, chat_template_kwargs=variables or None
        )

    def _constraints(self) -> Iterator[Constraint]:
        if self.response_format:
            yield from self.response_format.constraints()
        yield "structured_outputs", "json_object", self.structured_outputs.json_object or None
        for option, guided in (
            ("json_schema", "guided_json"),
            ("regex", "guided_regex"),
            ("choice", "guided_choice"),
        ):
            yield "structured_outputs", option, getattr(self.structured_outputs, option)
            yield option, option, getattr(self, option)
            yield guided, option, getattr(self, guided)

    def _constraint(self) -> Options:
        given = [one for one in self._constraints() if one[2] is not None]
        # Clients repeat a constraint in several servers' fields, or ask for JSON beside a schema.
        if any(option == "json_schema" for _, option, _ in given):
            given = [one for one in given if one[1] != "json_object"]
        for name, option, value in given[1:]:
            if (option, value) != given[0][1:]:
                raise InvalidRequestError(
                    f"{given[0][0]} and {name} exclude each other: an answer has one constraint", field=name
                )
        return cast(Options, {option: value for _, option, value in given[:1]})
