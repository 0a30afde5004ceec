"""Schemas, regular expressions and choices, through a router."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from foredraft import InvalidRequestError
from foredraft.requests import build_request
from foredraft_drafter.lookup import LookupProposer
from foredraft_proto.v1 import generation_pb2
from support.processes import wait_until
from support.rig import Rig, draft_model, random_tokens


def random_schema(generator, depth=0):
    def inner():
        return random_schema(generator, depth + 1)

    simple = [
        {"type": "string", "maxLength": generator.randrange(1, 9)},
        {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{1,3}$"},
        {"type": "integer", "minimum": -50, "maximum": generator.randrange(1000)},
        {"enum": ["red", "green \u00e9", None, 7]},
        {"type": ["boolean", "null"]},
        {"const": 'a "quoted"\nline'},
    ]
    kind = generator.random()
    if depth and (depth > 2 or kind < 0.6):
        return generator.choice(simple)
    if depth and kind < 0.7:
        return {"anyOf": [inner(), inner()]}
    if depth and kind < 0.85:
        return {"type": "array", "items": inner(), "minItems": 1, "maxItems": 3}
    names = generator.sample(["name", "name_long", "id", "tags", "über"], generator.randrange(1, 5))
    properties = {name: inner() for name in names}
    return {"type": "object", "properties": properties, "required": names[:2], "additionalProperties": False}


@pytest.mark.parametrize("count", [24, *(pytest.param(count, marks=pytest.mark.full) for count in (80, 200))])
def test_random_schemas_validate_and_do_not_change_with_speculation_or_a_failover(
    servers, target, draft, monkeypatch, count
):
    # All servers share this process's interpreter lock, so under this load one can seem frozen.
    monkeypatch.setattr("foredraft_router.routing.peer._DESCRIBE_SECONDS", 60)
    generator, hit = random.Random(7), min(10, count // 8)
    cases = [
        {
            "prompt": random_tokens(generator.randrange(3, 30), seed),
            "json_schema": random_schema(generator),
            "seed": seed,
            "temperature": generator.choice([0, 1, 2]),
            "frequency_penalty": generator.choice([0, 0.4]),
            "stop": generator.choice([[], ['": never']]),
            "max_tokens": 400,
        }
        for seed in range(count)
    ]
    rigs = [
        Rig(target, model=draft_model(draft, 2000), lookup=LookupProposer(), k=6, blocks=2000)
        for _ in range(2)
    ]
    addresses = [servers.verifier(rig) for rig in rigs]
    client = servers.router(target, addresses, request_seconds=240)
    # More callers than this starve the servers.
    with ThreadPoolExecutor(64) as pool:
        plain = list(pool.map(lambda case: client.generate(**case, speculation="off"), cases))
        fast = list(pool.map(lambda case: client.generate(**case), cases))
        rigs[0].slowed(0.3)
        disturbed = pool.map(lambda case: client.generate(**case), cases)
        wait_until(
            lambda: sum(one.seq_data.output_length >= 10 for one in rigs[0].scheduler.running.copy()) > hit
        )
        servers.stop(addresses[0])
        assert (
            [one.choices for one in disturbed]
            == [one.choices for one in fast]
            == [one.choices for one in plain]
        )
    finished = [(one, case) for one, case in zip(plain, cases, strict=True) if one.finish_reason == "stop"]
    assert len(finished) > 0.95 * count
    for answer, case in finished:
        jsonschema.validate(json.loads(answer.text), case["json_schema"])
    assert servers.metrics(servers.address)("moves_total", cause="failover") > hit
    assert sum(one.speculation.accepted for one in fast) > 0.5 * sum(len(one.token_ids) for one in fast)
    assert servers.metrics(addresses[1])("accepted_tokens_total", proposer="grammar") > 5 * count


def test_regular_expressions_choices_and_any_object(client):
    texts = ["yes", "yes, but", 'a "/\\ é\n\x7f']
    assert {
        one.text for one in client.generate("a", choice=texts, n=40, seed=1, temperature=9).choices
    } == set(texts)
    pattern = r"\d{2}/[a-c]+\n(x|y)"
    assert all(
        re.fullmatch(pattern, one.text) for one in client.generate("a", regex=pattern, n=20, seed=1).choices
    )
    closing = dict.fromkeys(client.tokenize('"}'), 8)
    answers = client.generate("a", json_object=True, n=9, seed=1, max_tokens=300, logit_bias=closing).choices
    assert all(isinstance(json.loads(one.text), dict) for one in answers)


@pytest.mark.parametrize(
    ("options", "field", "cause"),
    [
        ({"json_schema": {"type": "text"}}, "json_schema", "Invalid type: text"),
        ({"json_schema": {"not": {"type": "string"}}}, "json_schema", "not"),
        ({"json_schema": {"$ref": "file:///absent"}}, "json_schema", "does not fetch"),
        ({"json_schema": "{"}, "json_schema", "is not JSON"),
        ({"json_schema": "[" * 70 + "]" * 70}, "json_schema", "64 levels"),
        ({"json_schema": {"description": "x" * 200_000}}, "json_schema", "at most 200000"),
        ({"json_schema": {"anyOf": [{}] * 4000}}, "json_schema", "at most 4000 objects"),
        ({"json_schema": {"pattern": "a?" * 2001}}, "json_schema", "characters of patterns"),
        ({"json_schema": {"$ref": "#"}}, "json_schema", "no answer fits it"),
        ({"regex": "[^\\s\\S]"}, "regex", "no answer fits it"),
        ({"regex": "a?" * 2001}, "regex", "at most 4000 characters"),
        ({"regex": "(a"}, "regex", "unclosed group"),
        ({"choice": []}, "choice", "one text or more"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos", "cannot be used"),
        ({"regex": "a", "min_tokens": 2}, "min_tokens", "cannot be used"),
        ({"regex": "a", "choice": ["a"]}, "choice", "exclude each other"),
        ({"tools": [{"name": "f"}]}, "tools", "needs chat messages"),
    ],
)
def test_a_format_that_cannot_be_enforced_is_refused_by_name(client, options, field, cause):
    with pytest.raises(InvalidRequestError, match=cause) as refusal:
        client.generate("abc", **options)
    assert refusal.value.field == field


def test_the_longest_chain_of_references_overflows_no_stack(client):
    chain = {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(3990)} | {"3990": {"const": 7}}
    assert client.generate("abc", json_schema={"$defs": chain, "$ref": "#/$defs/0"}).text == "7"


def test_a_large_object_of_machine_numbers_is_answered(client):
    int64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
    schema = {
        "type": "object",
        "properties": {f"p{at}": int64 for at in range(510)},
        "additionalProperties": False,
    }
    answers = client.generate("abc", json_schema=schema, n=4, seed=1, max_tokens=2000).choices
    for answer in answers:
        jsonschema.validate(json.loads(answer.text), schema)
    assert any(json.loads(answer.text) for answer in answers)


def test_resuming_with_tokens_that_the_format_forbids_is_refused(client):
    request = build_request("abc", {"regex": "[a-z]{9}", "seed": 1})
    request.resume.choices.append(generation_pb2.ReceivedChoice(token_ids=client.tokenize("a7")))
    with pytest.raises(InvalidRequestError, match="forbids"):
        client._ask("Generate", request)
