"""The official OpenAI and Anthropic SDKs against a running cluster."""

import json
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from support.local_cluster import Servers
from support.rig import Rig
from support.scripts import Actor, save_family


class Weather(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")

    city: Literal["Oslo", "Lima"]
    sunny: bool


SCHEMA = Weather.model_json_schema()
USER = {"role": "user", "content": "How is the weather?"}
ARGUMENTS = '{"city": "Oslo", "sunny": true}'
CALL = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
LINES = {
    "plain": f"<tool_call>\n{CALL}\n</tool_call>",
    "hermes": f"<think>\nI should ask.\n</think>\n\n<tool_call>\n{CALL}\n</tool_call>",
    "llama3": "<|python_tag|>" + CALL.replace("arguments", "parameters"),
    "mistral": f"[TOOL_CALLS] [{CALL}]",
}


def sdks(url):
    options = {"api_key": "unused", "max_retries": 0, "timeout": 60}
    return (
        openai.OpenAI(
            base_url=f"{url}/v1", http_client=openai.DefaultHttpxClient(trust_env=False), **options
        ),
        anthropic.Anthropic(
            base_url=url, http_client=anthropic.DefaultHttpxClient(trust_env=False), **options
        ),
    )


@pytest.fixture(scope="module", params=LINES)
def stage(request, tmp_path_factory):
    folder = save_family(tmp_path_factory.mktemp(request.param), request.param)
    with Servers() as servers:
        actor = Actor(folder)
        actor.family, actor.client = request.param, servers.router(folder, [servers.verifier(actor)])
        actor.openai, actor.anthropic = sdks(servers.url)
        yield actor


def assert_saw_the_round_trip(stage):
    prompt = stage.prompts[-1]
    assert "Tells the weather" in prompt and ARGUMENTS in prompt and "-3 degrees" in prompt
    assert prompt.index(ARGUMENTS) < prompt.index("-3 degrees")


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_round_trip_in_chat_completions(stage, stream):
    function = {"name": "weather", "description": "Tells the weather", "parameters": SCHEMA, "strict": True}

    def ask(messages, line):
        stage.line, completions = line, stage.openai.chat.completions
        settings = {
            "model": "tiny",
            "messages": messages,
            "tools": [{"type": "function", "function": function}],
        }
        if not stream:
            return completions.create(**settings)
        with completions.stream(**settings, stream_options={"include_usage": True}) as events:
            return events.get_final_completion()

    first = ask([USER], LINES[stage.family])
    (choice,), (call,) = first.choices, first.choices[0].message.tool_calls
    assert (choice.finish_reason, call.function.name, call.function.arguments) == (
        "tool_calls",
        "weather",
        ARGUMENTS,
    )
    assert not choice.message.content
    assert getattr(choice.message, "reasoning_content", "") == (
        "I should ask." if stage.family == "hermes" else ""
    )
    second = ask(
        [USER, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "-3 degrees"}], "Cold."
    )
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == ("Cold.", "stop")
    assert_saw_the_round_trip(stage)
    assert (
        second.usage.prompt_tokens
        > second.usage.prompt_tokens_details.cached_tokens
        > first.usage.prompt_tokens - 40
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_round_trip_in_responses(stage, stream):
    tool = {"type": "function", "name": "weather", "description": "Tells the weather", "parameters": SCHEMA}

    def ask(items, line):
        stage.line, settings = (
            line,
            {"model": "tiny", "input": items, "tools": [tool], "instructions": "Be brief."},
        )
        if not stream:
            return stage.openai.responses.create(**settings)
        with stage.openai.responses.stream(**settings) as events:
            deltas = "".join(one.delta for one in events if one.type.endswith(".delta"))
            assert deltas.endswith((ARGUMENTS, "Cold."))
            return events.get_final_response()

    first = ask([USER], LINES[stage.family])
    *thoughts, call = first.output
    assert (first.status, call.type, call.name, call.arguments) == (
        "completed",
        "function_call",
        "weather",
        ARGUMENTS,
    )
    assert [one.content[0].text for one in thoughts] == ["I should ask."] * (stage.family == "hermes")
    assert (first.usage.output_tokens_details.reasoning_tokens > 10) == (stage.family == "hermes")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "-3 degrees"}
    assert ask([USER, *first.output, result], "Cold.").output_text == "Cold."
    assert_saw_the_round_trip(stage)


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_round_trip_in_anthropic_messages(stage, stream):
    settings = {
        "model": "tiny",
        "tools": [{"name": "weather", "description": "Tells the weather", "input_schema": SCHEMA}],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
    }

    def ask(messages, line):
        stage.line = line
        if not stream:
            return stage.anthropic.messages.create(messages=messages, max_tokens=20_000, **settings)
        with stage.anthropic.messages.stream(messages=messages, max_tokens=20_000, **settings) as events:
            return events.get_final_message()

    first = ask([USER], LINES[stage.family])
    *thoughts, call = first.content
    assert (first.stop_reason, call.type, call.input) == ("tool_use", "tool_use", json.loads(ARGUMENTS))
    assert [one.thinking for one in thoughts] == ["I should ask."] * (stage.family == "hermes")
    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": "-3 degrees"}],
    }
    messages = [USER, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = ask(messages, "Cold.")
    assert (second.content[0].text, second.stop_reason, second.usage.output_tokens) == (
        "Cold.",
        "end_turn",
        6,
    )
    assert_saw_the_round_trip(stage)
    counted = stage.anthropic.messages.count_tokens(messages=messages, **settings).input_tokens
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == counted
    assert second.usage.cache_read_input_tokens > 100


@pytest.mark.parametrize(
    ("choice", "count"),
    [
        ("required", 12),
        ({"name": "nothing"}, 3),
        pytest.param({"name": "nothing"}, 12, marks=pytest.mark.full),
    ],
)
def test_a_grammar_makes_even_a_random_model_call_tools(stage, choice, count):
    stage.line, tools = None, [{"name": "weather", "parameters": SCHEMA}, {"name": "nothing"}]
    settings = {
        "tools": tools,
        "tool_choice": choice,
        "thinking": False,
        "n": count,
        "seed": 1,
        "max_tokens": 1000,
    }
    fast, plain = (stage.client.generate([USER], speculation=mode, **settings) for mode in ("auto", "off"))
    assert fast.choices == plain.choices
    assert {(one.text, one.finish_reason) for one in fast.choices} == {("", "tool_calls")}
    calls = [call for one in fast.choices for call in one.tool_calls]
    assert {call.name for call in calls} == ({"weather", "nothing"} if choice == "required" else {"nothing"})
    assert len({call.id for call in calls}) == len(calls) >= count
    assert all(
        Weather.model_validate_json(one.arguments) if one.name == "weather" else one.arguments == "{}"
        for one in calls
    )
    assert fast.speculation.accepted > 0.5 * fast.usage.completion_tokens


def test_both_sdks_get_parsed_output_text_and_usage_from_real_processes(cluster, client):
    ours, theirs = sdks(cluster.url)
    settings = {"model": "tiny", "messages": [USER]}
    assert ours.chat.completions.parse(**settings, response_format=Weather).choices[0].message.parsed.city
    assert ours.responses.parse(model="tiny", input="Hi", text_format=Weather).output_parsed.city
    assert theirs.messages.parse(**settings, max_tokens=99, output_format=Weather).parsed_output.city

    expected = client.generate([USER], temperature=0, max_tokens=30)
    with theirs.messages.stream(**settings, max_tokens=30, extra_body={"temperature": 0}) as events:
        assert "".join(events.text_stream) == expected.text
        assert events.get_final_message().stop_reason == "max_tokens"
    stop = next(letter for letter in expected.text[5:] if letter.isascii() and letter.isalnum())
    stopped = theirs.messages.create(
        **settings, max_tokens=30, stop_sequences=[stop], extra_body={"temperature": 0}
    )
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)
    cut = ours.responses.create(model="tiny", input=[USER], temperature=0, max_output_tokens=30)
    assert (cut.output_text, cut.status, cut.usage.input_tokens) == (
        expected.text,
        "incomplete",
        expected.usage.prompt_tokens,
    )
    both = ours.completions.create(model="tiny", prompt="abc", n=2, logprobs=1, seed=1)
    assert [len(choice.logprobs.tokens) for choice in both.choices] == [16, 16]
    assert [
        one.id for sdk in (ours, theirs) for one in (*sdk.models.list(), sdk.models.retrieve("tiny"))
    ] == ["tiny"] * 4


def test_each_sdk_raises_its_own_errors_before_and_during_a_stream(servers, endless):
    address = servers.verifier(Rig(endless, blocks=500).slowed(0.05), max_requests=3)
    servers.router(endless, [address], failover_seconds=0)
    ours, theirs = sdks(servers.url)
    # A grammar, so that no answer ends by itself.
    schema = {"schema": {"type": "string", "minLength": 3000}, "type": "json_schema", "name": "long"}
    starts = [
        (
            openai,
            lambda model, text: ours.chat.completions.create(
                model=model,
                messages=[USER | {"content": text}],
                stream=True,
                response_format={"type": "json_schema", "json_schema": schema},
            ),
        ),
        (
            openai,
            lambda model, text: ours.responses.create(
                model=model, input=text, stream=True, text={"format": schema}
            ),
        ),
        (
            anthropic,
            lambda model, text: theirs.messages.create(
                model=model,
                messages=[USER | {"content": text}],
                stream=True,
                max_tokens=5000,
                output_config={"format": schema},
            ),
        ),
    ]
    for sdk, start in starts:
        with pytest.raises(sdk.NotFoundError):
            start("other", "Hi")
        with pytest.raises(sdk.BadRequestError):
            start("tiny", "x" * 9000)
    streams = [(sdk, start("tiny", "Hi")) for sdk, start in starts]
    for sdk, start in starts:
        with pytest.raises(sdk.RateLimitError):
            start("tiny", "Hi")
    servers.stop(address)
    for sdk, stream in streams:
        with pytest.raises(sdk.APIError, match="lost the verifier"):
            list(stream)
