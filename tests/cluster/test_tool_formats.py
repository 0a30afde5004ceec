"""Granite's calls, function tags, Gemma's calls and Harmony, through a running cluster."""

import json
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from foredraft_common.grammars import compile_grammar, make_tokenizer
from foredraft_proto.v1 import generation_pb2
from foredraft_router.outputs.formats import Reasoning, ReplyStyle, format_of
from foredraft_router.structured_output.grammar import write_grammar
from support.local_cluster import Servers
from support.scripts import Actor, save_family
from support.tiny_models import EOS


class Place(pydantic.BaseModel, extra="forbid"):
    floor: Literal[1, 2]


class Weather(pydantic.BaseModel, extra="forbid"):
    city: Literal["Oslo", "7"]
    sunny: bool
    code: str = pydantic.Field("a", pattern="^[a-c]{2}$")
    place: Place | None = None


USER = {"role": "user", "content": "How is the weather?"}
TOOL = {"name": "weather", "parameters": Weather.model_json_schema()}
ARGUMENTS = '{"city": "7", "sunny": true}'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
# What comes before a text, a call, and how the template must show that call later.
LINES = {
    "granite": (
        "",
        f'<|tool_call|>[{{"name": "weather", "arguments": {ARGUMENTS}}}]',
        f'<|tool_call|>[{{"name": "weather", "arguments": {ARGUMENTS}}}]',
    ),
    "function_tags": (
        "<think>Hm.</think>\n\n",
        "<think>Hm.</think>\n\n<tool_call>\n<function=weather>\n<parameter=city>\n7\n</parameter>\n"
        "<parameter=sunny>\nTrue\n</parameter>\n</function>\n</tool_call>",
        "<parameter=city>7</parameter>",
    ),
    "gemma": (
        "<|channel>thought\nHm.<channel|>",
        '<|channel>thought\nHm.<channel|><|tool_call>call:weather{city:<|"|>7<|"|>,sunny:true}<tool_call|>',
        'Hm.<channel|><|tool_call>call:weather{city:<|"|>7<|"|>',
    ),
    "harmony": (
        f"{ANALYSIS}<|channel|>final<|message|>",
        f"{ANALYSIS}<|channel|>commentary to=functions.weather <|constrain|>json"
        f"<|message|>{ARGUMENTS}<|call|>x",
        f"{ANALYSIS} to=functions.weather<|channel|>commentary<|message|>{ARGUMENTS}<|call|>",
    ),
}


@pytest.fixture(scope="module", params=LINES)
def stage(request, tmp_path_factory):
    folder = save_family(tmp_path_factory.mktemp(request.param), request.param)
    with Servers() as servers:
        actor = Actor(folder)
        actor.client, actor.url = servers.router(folder, [servers.verifier(actor)]), servers.url
        actor.before_text, actor.call, actor.shown = LINES[request.param]
        actor.reasoning = "Hm." if actor.before_text else ""
        actor.folder = folder
        yield actor


def test_a_round_trip_over_grpc(stage):
    stage.line = stage.call
    first = stage.client.generate([USER], tools=[TOOL])
    (call,) = first.tool_calls
    assert (first.text, first.reasoning, first.finish_reason) == ("", stage.reasoning, "tool_calls")
    assert (call.name, call.arguments) == ("weather", ARGUMENTS)
    messages = [
        USER,
        {"role": "assistant", "content": "", "reasoning": first.reasoning, "tool_calls": first.tool_calls},
        {"role": "tool", "tool_call_id": call.id, "content": "-3 degrees"},
    ]
    stage.line = stage.before_text + "Cold. Hm."
    second = stage.client.generate(messages, tools=[TOOL], stop=[" Hm", "m."])
    assert (second.text, second.reasoning) == ("Cold.", stage.reasoning)
    assert stage.prompts[-1].index(stage.shown) < stage.prompts[-1].index("-3 degrees")


def test_an_effort_reaches_a_template_that_asks_for_it(stage):
    stage.line = stage.before_text + "Cold."
    client = openai.OpenAI(
        base_url=f"{stage.url}/v1", api_key="unused", http_client=openai.DefaultHttpxClient(trust_env=False)
    )
    client.chat.completions.create(model="tiny", messages=[USER], reasoning_effort="high")
    client.responses.create(model="tiny", input=[USER], reasoning={"effort": "high"})
    assert ["Effort high" in prompt for prompt in stage.prompts[-2:]] == ["analysis" in stage.before_text] * 2


def test_each_sdk_streams_the_call(stage):
    stage.line, options = stage.call, {"api_key": "unused", "max_retries": 0}
    ours = openai.OpenAI(
        base_url=f"{stage.url}/v1", http_client=openai.DefaultHttpxClient(trust_env=False), **options
    )
    theirs = anthropic.Anthropic(
        base_url=stage.url, http_client=anthropic.DefaultHttpxClient(trust_env=False), **options
    )
    tools = [{"type": "function", "function": TOOL | {"strict": True}}]
    with ours.chat.completions.stream(model="tiny", messages=[USER], tools=tools) as events:
        assert events.get_final_completion().choices[0].message.tool_calls[0].function.arguments == ARGUMENTS
    with ours.responses.stream(model="tiny", input=[USER], tools=[TOOL | {"type": "function"}]) as events:
        assert events.get_final_response().output[-1].arguments == ARGUMENTS
    settings = {
        "tools": [{"name": "weather", "input_schema": TOOL["parameters"]}],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
    }
    with theirs.messages.stream(model="tiny", messages=[USER], max_tokens=2000, **settings) as events:
        assert events.get_final_message().content[-1].input == json.loads(ARGUMENTS)


def test_the_grammar_takes_the_familys_own_wording_and_only_the_schemas_values(stage):
    form = format_of((stage.folder / "chat_template.jinja").read_text())
    tokenizer = make_tokenizer(stage.folder, 272, [EOS])
    schema = {"properties": {"city": {"type": "string"}, "sunny": {"type": "boolean"}}, "required": ["city"]}
    tool = generation_pb2.Tool(name="weather", parameters=json.dumps(schema))

    def control(spelling):
        token = stage.tokenizer.token_to_id(spelling)
        return token if token is not None and tokenizer.is_special_token(token) else None

    def fits(line):
        style = ReplyStyle(Reasoning.POSSIBLE if stage.reasoning else Reasoning.NONE, form)
        matcher = compile_grammar(tokenizer, write_grammar(style, '"Cold."', [tool], control))
        return matcher.consume_tokens(stage.tokenizer.encode(line).ids) and matcher.is_accepting()

    call = stage.call.replace("True", "true").replace('{city:<|"|>7<|"|>,sunny:true}', ARGUMENTS)
    call = call.removesuffix("<|call|>x")
    assert fits(call) and fits(stage.before_text + "Cold.")
    assert not fits(call.replace("true", "3")) and not fits(stage.before_text + "Warm.")


def soon_over(stage):
    """Has a random model end its reasoning and its lists of calls early."""
    ends = ("<|end|>", "<|return|>", "<channel|>", "</think>")
    return {token: 6 for token in map(stage.tokenizer.token_to_id, ends) if token is not None}


@pytest.mark.full
@pytest.mark.parametrize("choice", ["required", {"name": "weather"}, {"name": "either"}])
def test_a_grammar_makes_a_random_model_call_tools(stage, choice):
    stage.line = None
    either = {"anyOf": [Place.model_json_schema()]}
    tools = [TOOL, {"name": "nothing"}, {"name": "either", "parameters": either}]
    settings = {"n": 12, "seed": 1, "max_tokens": 2000, "logit_bias": soon_over(stage), "temperature": 1.5}
    answer = stage.client.generate([USER], tools=tools, tool_choice=choice, **settings)
    assert {(one.text, one.finish_reason) for one in answer.choices} == {("", "tool_calls")}
    for call in (call for one in answer.choices for call in one.tool_calls):
        assert choice in ("required", {"name": call.name})
        if call.name == "nothing":
            assert call.arguments == "{}"
        else:
            {"weather": Weather, "either": Place}[call.name].model_validate_json(call.arguments, strict=True)


@pytest.mark.full
def test_a_schema_applies_after_the_reasoning(stage):
    stage.line = None
    settings = {"n": 12, "seed": 1, "max_tokens": 2000, "logit_bias": soon_over(stage)}
    answer = stage.client.generate([USER], json_schema=Place.model_json_schema(), **settings)
    assert {one.text for one in answer.choices} <= {'{"floor": 1}', '{"floor": 2}'}
