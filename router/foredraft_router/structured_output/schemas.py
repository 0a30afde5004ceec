"""Rewrites a JSON schema, as libraries and tool definitions spell it, into one that llguidance enforces."""

import re
from itertools import groupby
from typing import Any
from urllib.parse import quote

from foredraft.errors import InvalidRequestError, grammar_error
from foredraft_router.admission.limits import MAX_REGEX_CHARACTERS, check_count
from foredraft_router.structured_output.schema_graph import Schema, as_list, subschemas, without_values
from foredraft_router.structured_output.schema_numbers import is_writable, narrow_bounds

NOTHING_FITS = "no answer fits it"
# The parser's memory for an answer grows with the square of this.
MAX_OPTIONAL_PROPERTIES = 1000
_ANNOTATIONS = ("title", "description", "default", "examples", "$comment")
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_DRAFTS = re.compile(r"http://json-schema\.org/draft-0[467]/schema#?")
_COUNTS = ("Length", "Items", "Properties")
# No answer is this long.
_UNBOUNDED = 2**31 - 1
# Look-arounds, word boundaries and back-references, which llguidance's regular expressions lack.
_IRREGULAR = re.compile(r"\(\?<?[=!]|\\[bB1-9]")
# How pydantic's decimals and zod's e-mail addresses start, and a pattern that says the same.
_LOOK_AHEADS = {r"^(?!^[-+.]*$)": r"[^-+.]", r"^(?!\.)(?!.*\.\.)": r"^([^.]+\.)*[^.]*$"}


def adapt_schema(root: Schema, field: str, *, lenient: bool) -> None:
    """Every value of the result fits the original. If `lenient`, what cannot be enforced is dropped."""
    schemas = subschemas(root)
    patterns = sum(len(one["pattern"]) for one, _ in schemas if isinstance(one.get("pattern"), str))
    check_count(field, patterns, MAX_REGEX_CHARACTERS, "characters of patterns")
    for schema, _ in schemas:
        _drop_idle_keywords(schema)
    targets = {id(schema): target for schema, target in schemas}
    for schema, target in schemas:
        # pydantic names the keys of a map by a reference to their enum.
        if isinstance(names := schema.get("propertyNames"), dict) and names.keys() == {"$ref"}:
            keys = targets[id(names)]
            if isinstance(keys, dict) and keys.keys() <= {"type", "enum"}:
                schema["propertyNames"] = keys
        _adapt_numbers(schema, field, lenient)
        _adapt_string(schema, lenient)
        _adapt_object(schema, field)
        _adapt_reference(schema, target)
    empty = without_values(subschemas(root))
    if id(root) in empty:
        raise grammar_error(f"{NOTHING_FITS}: it requires a part that is impossible, or holds itself", field)
    # llguidance would follow these, and leave the answer with no way to end.
    for schema, target in schemas:
        if "$ref" in schema and (target is False or id(target) in empty):
            del schema["$ref"]
            schema["enum"] = []


def _drop_idle_keywords(schema: Schema) -> None:
    for keyword, value in list(schema.items()):
        if keyword in _ANNOTATIONS or (value is None and keyword != "const"):
            del schema[keyword]
        elif keyword[:3] in ("min", "max") and keyword[3:] in _COUNTS and type(value) in (int, float):
            if keyword.startswith("max") and value >= _UNBOUNDED:
                del schema[keyword]
            elif value % 1 == 0:
                schema[keyword] = int(value)
    # Any other is read as the newest draft.
    if not _DRAFTS.fullmatch(str(schema.get("$schema"))):
        schema.pop("$schema", None)
    if schema.get("uniqueItems") is False or schema.get("maxItems") in (0, 1):
        schema.pop("uniqueItems", None)
    if schema.get("not") in ({}, True):
        del schema["not"]
        schema["enum"] = []


def _adapt_numbers(schema: Schema, field: str, lenient: bool) -> None:
    def refusal(cause: str) -> InvalidRequestError:
        return grammar_error(f"{cause} too large or too precise to be written exactly", field)

    if not narrow_bounds(schema):
        if not lenient:
            raise refusal("the numbers between its minimum and its maximum are")
        for keyword in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"):
            schema.pop(keyword, None)
    for keyword in ("const", "enum"):
        if not is_writable(schema.get(keyword)):
            if not lenient:
                raise refusal(f"an integer in its {keyword} is")
            del schema[keyword]


def _adapt_string(schema: Schema, lenient: bool) -> None:
    more = []
    if version := re.fullmatch(r"uuid([1-8])", str(schema.get("format"))):
        schema["format"] = "uuid"
        more.append(f"^.{{14}}{version[1]}.{{4}}[89ab]")
    # JSON Schema makes an unknown format an annotation.
    if schema.get("format") not in _FORMATS:
        schema.pop("format", None)
    if isinstance(schema.get("pattern"), str):
        for start, equivalent in _LOOK_AHEADS.items():
            if schema["pattern"].startswith(start):
                schema["pattern"] = "^" + schema["pattern"].removeprefix(start)
                more.append(equivalent)
        if lenient and _IRREGULAR.search(schema["pattern"]):
            del schema["pattern"]
    if more:
        schema["allOf"] = [*as_list(schema.get("allOf", [])), *({"pattern": one} for one in more)]


def _adapt_object(schema: Schema, field: str) -> None:
    if "unevaluatedProperties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}:
        schema.setdefault("additionalProperties", schema.pop("unevaluatedProperties"))
    _adapt_property_names(schema)
    if isinstance(properties := schema.get("properties"), dict):
        required = {name for name in as_list(schema.get("required")) if isinstance(name, str)}
        runs = (len(list(run)) for needed, run in groupby(properties, required.__contains__) if not needed)
        check_count(field, max(runs, default=0), MAX_OPTIONAL_PROPERTIES, "optional properties in a row")


def _adapt_property_names(schema: Schema) -> None:
    """Maps are written with this keyword, which llguidance lacks."""
    names = {} if schema.get("propertyNames") is True else schema.get("propertyNames")
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return
    rules, values = names.keys() - {"type"}, schema.get("additionalProperties", True)
    if rules and (schema.get("properties") or schema.get("patternProperties")):
        return
    if rules == {"enum"}:
        keys = (name for name in as_list(names["enum"]) if isinstance(name, str))
        schema.update(properties=dict.fromkeys(keys, values), additionalProperties=False)
    elif (
        rules == {"pattern"} and isinstance(names["pattern"], str) and not _IRREGULAR.search(names["pattern"])
    ):
        schema.update(patternProperties={names["pattern"]: values}, additionalProperties=False)
    elif rules:
        return
    del schema["propertyNames"]


def _adapt_reference(schema: Schema, target: Any) -> None:
    if target is None:
        return
    # Generators leave names such as `Page[Item]` unescaped.
    schema["$ref"] = "#" + quote(schema["$ref"][1:], safe="/$%")
    # llguidance refuses a recursive reference that has keywords beside it.
    if isinstance(target, dict) and "$ref" not in target and schema.get("type") == target.get("type"):
        schema.pop("type", None)
