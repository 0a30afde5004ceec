"""Schemas as libraries write them: each is refused in our words, or every answer of its grammar fits it."""

import datetime
import decimal
import enum
import ipaddress
import json
import math
import pathlib
import random
import sys
import uuid
from typing import Annotated, Generic, Literal, TypeVar

import jsonschema
import pydantic
import pytest

from foredraft import InvalidRequestError
from foredraft_common.grammars import Grammars, compile_grammar, make_tokenizer
from foredraft_common.model_files import read_eos_token_ids, read_tokenizer
from foredraft_proto.v1 import generation_pb2
from foredraft_router.outputs.formats import END_THINK, HERMES, LLAMA3, PLAIN, Reasoning, ReplyStyle
from foredraft_router.structured_output.grammar_task import GrammarTask

DOUBLE = sys.float_info.max
CALL = '{"name": "f", "parameters": '
Item = TypeVar("Item")


@pytest.fixture(scope="module")
def tokenizer(target):
    return make_tokenizer(target, read_tokenizer(target).get_vocab_size(), read_eos_token_ids(target))


def matcher_for(tokenizer, schema, tool=False):
    text, output = json.dumps(schema), generation_pb2.OutputFormat()
    if tool:
        tools = [generation_pb2.Tool(name="f", parameters=text)]
        task = GrammarTask("tools", ReplyStyle(tools=LLAMA3), {}, output, tools)
    else:
        output.json_schema = text
        task = GrammarTask("json_schema", PLAIN, {}, output, [])
    return compile_grammar(tokenizer, GrammarTask.decode(task.encode()).run(tokenizer))


def accepts(tokenizer, matcher, text):
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(tokenizer.tokenize_str(text)) and matcher.is_accepting()


def answers(tokenizer, start, count):
    """Random ones, which lean towards closing what is open."""
    generator, closers = random.Random(0), tokenizer.tokenize_str('"]}')
    for _ in range(count):
        matcher, tokens = start.deep_copy(), []
        while not matcher.is_stopped():
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            closing = [token for token in closers if token in allowed and generator.random() < 0.3]
            tokens.append(generator.choice(closing or allowed))
            matcher.consume_token(tokens[-1])
            assert not matcher.is_error() and len(tokens) < 20_000
        yield tokenizer.decode_str([token for token in tokens if token not in tokenizer.eos_tokens])


def holding(schema, **more):
    return {"type": "object", "properties": {"x": schema}, "required": ["x"]} | more


@pytest.mark.parametrize("tool", [False, True])
@pytest.mark.parametrize(
    ("kind", "bounds", "inside", "outside"),
    [
        ("integer", {"minimum": -(2**63), "maximum": 2**63 - 1}, [0, 1024 - 2**63, 2**63 - 1], [2**63]),
        ("integer", {"minimum": -(2.0**63), "maximum": 2.0**63}, [-5, 10**18], [-(2**63) - 1]),
        ("integer", {"exclusiveMinimum": -(2**63), "exclusiveMaximum": 2**63 - 1}, [7], [2**63 - 1]),
        ("integer", {"minimum": 0, "exclusiveMaximum": 2**64}, [0, 2**63 - 1], [-1, 2**64]),
        ("integer", {"minimum": -(2**127), "maximum": 10**400}, [-(10**18)], []),
        ("integer", {"minimum": 10**18}, [10**18], [10**18 - 1]),
        ("integer", {"maximum": -(10**18)}, [-(10**18)], [0]),
        ("integer", {"minimum": 2**53 + 1, "maximum": 2**54 + 3}, [2**54], [2**53, 2**54 + 4]),
        (["integer", "null"], {"minimum": -(2**63)}, [None, 3], []),
        ("number", {"minimum": -DOUBLE, "maximum": DOUBLE}, [0, -2.5, 10**17], [10**309]),
        ("number", {"exclusiveMinimum": -DOUBLE, "exclusiveMaximum": DOUBLE}, [0.125], []),
        ("number", {"minimum": -3.4028235e38, "maximum": 3.4028235e38}, [1.5], [10**39]),
        ("number", {"minimum": 5e-324, "maximum": DOUBLE}, [0.001], [0, -1]),
        ("number", {"minimum": -1, "maximum": -sys.float_info.min}, [-0.001], [0]),
        ("number", {"minimum": -0.5, "exclusiveMaximum": 0}, [-0.001], [0, -0.0]),
        ("number", {"minimum": -math.inf, "maximum": math.inf}, [-7], []),
        ("number", {"minimum": -(2**63), "maximum": 2**63 - 1}, [-7.5], [2**63]),
    ],
)
def test_the_bounds_of_machine_numbers_are_enforced(tokenizer, kind, bounds, inside, outside, tool):
    schema = holding({"type": kind} | bounds, additionalProperties=False)
    matcher = matcher_for(tokenizer, schema, tool)
    for value in inside + outside:
        text = json.dumps({"x": value})
        assert accepts(tokenizer, matcher, f"{CALL}{text}}}" if tool else text) == (value in inside)
    for text in [] if tool else answers(tokenizer, matcher, 10):
        jsonschema.validate(json.loads(text), schema)


class Page(pydantic.BaseModel, Generic[Item]):
    items: Annotated[list[Item], pydantic.Field(max_length=2)]


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Tree(pydantic.BaseModel, extra="forbid"):
    left: "Tree | None" = pydantic.Field(description="A branch")


class Order(pydantic.BaseModel, extra="forbid"):
    id: pydantic.UUID4
    other: uuid.UUID
    price: decimal.Decimal
    day: datetime.date
    file: pathlib.Path
    secret: pydantic.SecretStr
    data: bytes
    network: ipaddress.IPv4Network
    pair: tuple[int, bool]
    counts: dict[Literal["a", "b"], bool]
    sizes: dict[enum.StrEnum("Size", "small large"), bool]
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    page: Page[bool]
    tree: Tree
    limit: float = math.inf


EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
FLAG, ENDLESS = {"type": "boolean"}, holding({"$ref": "#/$defs/endless"})


@pytest.mark.parametrize(
    ("schema", "example"),
    [
        (Order.model_json_schema(), None),
        (Tree.model_json_schema(), {"left": {"left": None}}),
        ({"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, "-1.50"),
        ({"type": "string", "format": "email", "pattern": EMAIL}, "a.b@example.org"),
        ({"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": FLAG}, {"a": True}),
        (
            {"type": "object", "propertyNames": {"pattern": "^k[0-9]$"}, "additionalProperties": FLAG},
            {"k1": True},
        ),
        ({"anyOf": [{"not": {}}, FLAG]}, True),
        ({"type": "array", "items": FLAG, "uniqueItems": False, "maxItems": 2**63 - 1}, [True, True]),
        ({"type": "string", "minLength": 1.0, "maxLength": 2**53 - 1}, "a"),
        (holding(FLAG, unevaluatedProperties=False), {"x": True}),
        ({"$ref": "#/$defs/Page[é b]", "$defs": {"Page[é b]": FLAG}}, False),
        ({"$ref": "#/components/a", "components": {"a": {"type": "integer", "minimum": -(2**63)}}}, 1),
        (
            {"const": {"title": None, "minimum": 1e-3, "format": "x"}},
            {"title": None, "minimum": 1e-3, "format": "x"},
        ),
        ({"enum": [False]}, False),
        (
            {
                "type": "object",
                "properties": {"x": {"$ref": "#", "type": "object"}},
                "additionalProperties": False,
            },
            {"x": {}},
        ),
        ({"anyOf": [ENDLESS, FLAG], "$defs": {"endless": ENDLESS}}, True),
        ({"type": "array", "items": ENDLESS, "$defs": {"endless": ENDLESS}}, []),
        (holding({"$ref": "#/$defs/no"}, required=[], **{"$defs": {"no": False}}), {}),
    ],
)
def test_answers_fit_what_libraries_emit(tokenizer, schema, example):
    matcher = matcher_for(tokenizer, schema)
    assert example is None or accepts(tokenizer, matcher, json.dumps(example))
    validator = jsonschema.Draft202012Validator(schema)
    for text in answers(tokenizer, matcher, 8):
        validator.validate(json.loads(text))


def test_a_tool_may_be_recursive_and_hold_nulls_and_older_spellings(tokenizer):
    tree = matcher_for(tokenizer, Tree.model_json_schema(), tool=True)
    assert accepts(tokenizer, tree, CALL + '{"left": {"left": null}}}')
    number = {"type": "integer", "minimum": 0, "exclusiveMinimum": True, "enum": None}
    older = matcher_for(tokenizer, holding(number, **{"$schema": "urn:unknown"}), tool=True)
    assert [accepts(tokenizer, older, f'{CALL}{{"x": {x}}}}}') for x in (0, 1)] == [False, True]


@pytest.mark.parametrize("count", [510, 1000])
def test_an_object_of_many_optional_properties_reaches_its_end(tokenizer, count):
    schema = {"type": "object", "properties": {f"p{at}": {"type": "string"} for at in range(count)}}
    matcher = matcher_for(tokenizer, schema)
    for token in tokenizer.tokenize_str(json.dumps({f"p{at}": "a" for at in (0, 1, count - 1)})):
        assert matcher.compute_logit_bias()[token] and matcher.consume_token(token)
    assert matcher.is_accepting()


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"$ref": "#"}, "no answer fits it"),
        ({"allOf": [{"$ref": "#"}]}, "no answer fits it"),
        (holding({"$ref": "#"}), "no answer fits it"),
        ({"type": "array", "items": {"$ref": "#"}, "minItems": 1}, "no answer fits it"),
        (
            {"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#/$defs/b"}, "b": {"$ref": "#/$defs/a"}}},
            "no answer",
        ),
        (holding(False), "no answer fits it"),
        ({"enum": []}, "no answer fits it"),
        ({"allOf": [FLAG, {"type": "null"}]}, "no answer fits it$"),
        ({"type": "string", "pattern": "^a$", "minLength": 3}, "no answer fits it$"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, r"no answer fits it: minimum \(3\) is greater"),
        ({"type": "integer", "minimum": 10**19}, "too large"),
        ({"type": "number", "maximum": -1e300}, "too large"),
        ({"enum": [2**53 + 1]}, "too large"),
        ({"oneOf": [{"type": "string"}, {"maxLength": 3}]}, "Use anyOf"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"properties": {f"p{at}": True for at in range(5000)}}, "at most 1000 optional properties"),
    ],
)
def test_a_refusal_is_in_our_words(tokenizer, schema, cause):
    with pytest.raises(InvalidRequestError, match=f"^json_schema .*{cause}") as refusal:
        matcher_for(tokenizer, schema)
    assert refusal.value.field == "json_schema"


def test_a_verifier_compiles_once_for_a_scope_and_keeps_only_so_many(target, tokenizer, monkeypatch):
    compiled, grammars = [], Grammars(target)
    monkeypatch.setattr(
        "foredraft_common.grammars.compile_grammar",
        lambda *given: compiled.append(1) or compile_grammar(*given),
    )
    for grammar in ['start: ""'] * 8:
        assert grammars.matcher(tokenizer, grammar, b"").compute_logit_bias()[tokenizer.eos_token]
    assert len(compiled) == 1
    for scope in [*range(1, 41), 0]:
        grammars.matcher(tokenizer, 'start: ""', bytes(scope))
    assert len(compiled) == 42


def test_a_marker_that_is_a_control_token_is_required_as_that_token(tokenizer):
    style, tools = ReplyStyle(Reasoning.BEGUN, HERMES, max_calls=1), [generation_pb2.Tool(name="f")]
    (letter,) = tokenizer.tokenize_str("a")
    markers = {HERMES.opener: tokenizer.eos_token, HERMES.closer: letter, END_THINK: None}
    task = GrammarTask("tools", style, markers, generation_pb2.OutputFormat(), tools)
    grammar = GrammarTask.decode(task.encode()).run(tokenizer)
    assert f'calls: <[{tokenizer.eos_token}]> "\\n" call "\\n" "</tool_call>"\n' in grammar
    assert grammar.startswith("start: thought")
