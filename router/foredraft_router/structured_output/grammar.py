"""Writes the grammar that an answer must follow, in llguidance's dialect of Lark."""

import copy
import json
import re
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
from foredraft_router.outputs.formats import THINKING, Reasoning, ReplyStyle, ToolFormat
from foredraft_router.outputs.function_tags import (
    ANNOTATIONS,
    END_FUNCTION,
    END_PARAMETER,
    PARAMETER,
    is_free_text,
    text_choices,
)
from foredraft_router.outputs.harmony import CONTROLS
from foredraft_router.structured_output.schemas import adapt_schema

# Fixed white space leaves a model no room to stall in, and makes more tokens free drafts.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_ANY_TEXT = r"(.|\n)*"

# Gives the id of the control token with this spelling, if there is one.
ControlToken = Callable[[str], int | None]
# Gives the grammar's term for a marker.
_Marker = Callable[[str], str]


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


def marker_spellings(form: ToolFormat | None) -> Sequence[str]:
    """Those that `write_grammar` may ask `control` for."""
    if form is None:
        return ()
    thinking = THINKING.get(form.thinking)
    return (form.opener, form.closer, thinking.opener, thinking.closer) if thinking else CONTROLS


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
    kind = style.tools.thinking if style.tools else style.thinking
    if kind == "harmony":
        return "\n".join([*_harmony_rules(style.reasoning, bodies, marker), *rules])
    opening, thinking = "", THINKING[kind]
    if style.reasoning != Reasoning.NONE:
        end = regex_to_lark(re.escape(thinking.closer))
        if control(thinking.closer) is None:
            rules.append(f"thought[lazy]: /{_ANY_TEXT}{end}/")
        else:
            # Spelled in ordinary tokens, the marker would end the reasoning for the parser alone.
            rules.append(f"THOUGHT: /{_ANY_TEXT}/ & ~/{_ANY_TEXT}{end}{_ANY_TEXT}/")
            rules.append(f"thought: THOUGHT {marker(thinking.closer)}")
        opening = f"thought {_optional_literal(thinking.gap)}"
        if style.reasoning == Reasoning.POSSIBLE:
            opening = f"({marker(thinking.opener)} {_optional_literal(thinking.label)} {opening})?"
    return "\n".join([f"start: {opening} ({' | '.join(bodies)})", *rules])


def _optional_literal(text: str) -> str:
    return _literal(text) if text else ""


def _harmony_rules(reasoning: Reasoning, bodies: Sequence[str], marker: _Marker) -> list[str]:
    channel, message = marker("<|channel|>"), marker("<|message|>")
    next_message = f'{marker("<|end|>")} {marker("<|start|>")} "assistant"'
    if reasoning == Reasoning.NONE:
        opening, heads = "", {"text": "", "calls": next_message}
    else:
        opening = f'({channel} "analysis" {message} /{_ANY_TEXT}/ {next_message})?'
        heads = {"text": f'{channel} "final" {message}', "calls": ""}
    return [f"start: {opening} ({' | '.join(f'{heads[body]} {body}' for body in bodies)})"]


def _call_rules(
    form: ToolFormat, single: bool, tools: Sequence[generation_pb2.Tool], marker: _Marker
) -> list[str]:
    rules = [f"call: {' | '.join(f'call_{index}' for index in range(len(tools)))}"]
    for index, tool in enumerate(tools):
        schema = json.loads(tool.parameters or "{}") or _NO_ARGUMENTS
        arguments, name = f"arguments_{index}", tool.name
        # Tools' schemas are written for a model to read, and often hold keywords that no grammar has.
        rule = _json(copy.deepcopy(schema) | {"type": "object"}, "tools", lenient=True)
        if form.syntax == "function_tags":
            rule = (
                _parameter_rules(schema, arguments)
                or rf'{arguments}_json "\n"' + f"\n{arguments}_json: {rule}"
            )
        head, tail = {
            "json": (_literal(f'{{"name": "{name}", "{form.arguments_key}": '), '"}"'),
            "function_tags": (_literal(f"<function={name}>\n"), _literal(END_FUNCTION)),
            "gemma": (_literal(f"call:{name}"), ""),
            "harmony": (
                f'{marker("<|channel|>")} "commentary to=functions.{name} " '
                f'{marker("<|constrain|>")} "json" {marker("<|message|>")}',
                "",
            ),
        }[form.syntax]
        rules += [f"call_{index}: {head} {arguments} {tail}", f"{arguments}: {rule}"]
    if form.listed:
        more = "" if single else '(", " call)*'
        calls = f'{marker(form.opener)} " "? "[" call {more} "]"'
    elif form.bare or form.syntax == "harmony":
        calls = "call"
    else:
        padding = _optional_literal(form.padding)
        one = f"{marker(form.opener)} {padding} call {padding} {marker(form.closer)}"
        calls = one if single else f"{one} ({padding} {one})*"
    return [f"calls: {calls}", *rules]


def _parameter_rules(schema: dict[str, Any], rule: str) -> str | None:
    """The body of `rule`, and the rules that it uses. None unless the schema just lists its properties."""
    definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    properties, required = schema.get("properties", {}), schema.get("required", [])
    known = {"type", "properties", "required", "additionalProperties", *definitions, *ANNOTATIONS}
    if not (
        schema.keys() <= known
        and isinstance(properties, dict)
        and isinstance(required, list)
        and (properties or schema.get("additionalProperties") is False)
        and all(isinstance(key, str) and key in properties for key in required)
        and all(">" not in key and isinstance(value, dict) for key, value in properties.items())
        and all(
            re.match(r"#/(\$defs|definitions)/", str(one["$ref"]))
            for one in _objects(schema)
            if "$ref" in one
        )
    ):
        return None
    end = f"\n{END_PARAMETER}"
    terms, rules = [], []
    for index, (key, value) in enumerate(properties.items()):
        name = f"{rule}_{index}"
        term = name
        if is_free_text(value):
            rules.append(rf"{name}[lazy]: /{_ANY_TEXT}\n{regex_to_lark(END_PARAMETER)}/")
        elif choices := text_choices(value):
            rules.append(f"{name}: {' | '.join(_literal(choice + end) for choice in choices)}")
        else:
            refers = any("$ref" in one for one in _objects(value))
            whole = copy.deepcopy(value | definitions if refers else value)
            rules.append(f"{name}: {_json(whole, 'tools', lenient=True)}")
            term += f" {_literal(end)}"
        head = _literal(f"{PARAMETER}{key}>\n")
        terms.append(rf'({head} {term} "\n"){"" if key in required else "?"}')
    return "\n".join([" ".join(terms) or '""', *rules])
