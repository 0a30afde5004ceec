"""Writes the grammar that an answer must follow, in llguidance's dialect of Lark."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llguidance import regex_to_lark

from foredraft.errors import InvalidRequestError
from foredraft_proto.v1 import generation_pb2
from foredraft_router.admission.limits import (
    MAX_ALTERNATIVES,
    MAX_REGEX_CHARACTERS,
    MAX_SCHEMA_CHARACTERS,
    MAX_SCHEMA_OBJECTS,
    check_count,
    read_json_text,
)
from foredraft_router.outputs.formats import END_THINK, THINK, Reasoning, ReplyStyle, ToolFormat
from foredraft_router.structured_output.schemas import adapt_schema

# Fixed white space leaves a model no room to stall in, and makes more tokens free drafts.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_ANY_TEXT = r"(.|\n)*"

# Gives the id of the control token with this spelling, if there is one.
ControlToken = Callable[[str], int | None]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _objects(item)


def _json(schema: Any, field: str, *, lenient: bool = False) -> str:
    if not isinstance(schema, dict):
        raise InvalidRequestError(f"{field} needs a JSON schema that is an object", field=field)
    check_count(field, sum(1 for _ in _objects(schema)), MAX_SCHEMA_OBJECTS, "objects")
    adapt_schema(schema, field, lenient=lenient)
    return "%json " + json.dumps(schema | {"x-guidance": _SPACING | {"lenient": lenient}})


def format_field(output: generation_pb2.OutputFormat) -> str | None:
    """The field that constrains the text, if one does."""
    field: str | None = output.WhichOneof("format")
    return None if field == "json_object" and not output.json_object else field


def format_rule(output: generation_pb2.OutputFormat) -> str | None:
    match field := format_field(output):
        case "json_schema":
            return _json(read_json_text(field, output.json_schema, MAX_SCHEMA_CHARACTERS), field)
        case "json_object":
            return _json({"type": "object"}, field)
        case "regex":
            check_count(field, len(output.regex), MAX_REGEX_CHARACTERS, "characters")
            return f"/{regex_to_lark(output.regex, 'd')}/" if output.regex else '""'
        case "choice":
            texts = output.choice.texts
            check_count(field, len(texts), MAX_ALTERNATIVES, "texts")
            check_count(field, sum(map(len, texts)), MAX_SCHEMA_CHARACTERS, "characters")
            if not texts or not all(texts):
                raise InvalidRequestError("choice needs one text or more, and none empty", field=field)
            return "CHOICE\nCHOICE: " + " | ".join(map(_literal, texts))
    return None


def write_grammar(
    style: ReplyStyle, text_rule: str | None, tools: Sequence[generation_pb2.Tool], control: ControlToken
) -> str:
    """The answer is text that follows `text_rule`, or calls of `tools`, after any reasoning."""

    def marker(spelling: str) -> str:
        token = control(spelling)
        return _literal(spelling) if token is None else f"<[{token}]>"

    bodies, rules = [], []
    if text_rule:
        bodies.append("text")
        rules.append(f"text: {text_rule}")
    if tools and style.tools:
        bodies.append("calls")
        rules += _call_rules(style.tools, style.max_calls == 1, tools, marker)
    opening = ""
    if style.reasoning != Reasoning.NONE:
        if control(END_THINK) is None:
            rules.append(f"thought[lazy]: /{_ANY_TEXT}{regex_to_lark(END_THINK)}/")
        else:
            # Spelled in ordinary tokens, the marker would end the reasoning for the parser alone.
            rules.append(f"THOUGHT: /{_ANY_TEXT}/ & ~/{_ANY_TEXT}{regex_to_lark(END_THINK)}{_ANY_TEXT}/")
            rules.append(f"thought: THOUGHT {marker(END_THINK)}")
        opening = r'thought "\n\n"'
        opening = opening if style.reasoning == Reasoning.BEGUN else f"({marker(THINK)} {opening})?"
    return "\n".join([f"start: {opening} ({' | '.join(bodies)})", *rules])


def _call_rules(
    form: ToolFormat, single: bool, tools: Sequence[generation_pb2.Tool], marker: Callable[[str], str]
) -> list[str]:
    rules = [f"call: {' | '.join(f'call_{index}' for index in range(len(tools)))}"]
    for index, tool in enumerate(tools):
        schema = json.loads(tool.parameters or "{}") or _NO_ARGUMENTS
        head = _literal(f'{{"name": "{tool.name}", "{form.arguments_key}": ')
        rules.append(f'call_{index}: {head} arguments_{index} "}}"')
        # Tools' schemas are written for a model to read, and often hold keywords that no grammar has.
        rules.append(f"arguments_{index}: {_json(schema | {'type': 'object'}, 'tools', lenient=True)}")
    if form.listed:
        more = "" if single else '(", " call)*'
        calls = f'{marker(form.opener)} " "? "[" call {more} "]"'
    elif form.bare:
        calls = "call"
    else:
        one = rf'{marker(form.opener)} "\n" call "\n" {marker(form.closer)}'
        calls = one if single else rf'{one} ("\n" {one})*'
    return [f"calls: {calls}", *rules]
