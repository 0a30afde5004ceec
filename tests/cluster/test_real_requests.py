"""Requests as agents and people send them, and as nobody should."""

import copy
import http.client
import json
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import httpx
import pytest

from foredraft_router.inputs.prompts import PromptEncoder
from support.local_cluster import Servers
from support.scripts import Actor, save_family

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
USER = {"role": "user", "content": "Hi"}
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1]}}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
BODIES = {
    CHAT: {
        "messages": [
            {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
            {"role": "user", "content": "Hi", "name": "ada"},
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "done"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "description": None, "parameters": SCHEMA}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "stop": "zz",
        "logit_bias": {"5": 1},
        "chat_template_kwargs": {"enable_thinking": False, "style": "terse"},
        "structured_outputs": {"json": SCHEMA},
        "priority": 0,
        "max_completion_tokens": 3,
        "max_tokens": 3,
        "stream_options": {"include_usage": True},
    },
    "/v1/completions": {
        "prompt": ["Hi", "Ho"],
        "echo": True,
        "prompt_logprobs": 1,
        "n": 2,
        "logprobs": 1,
        "max_tokens": 3,
        "regex": "a+",
        "stop": ["zz"],
    },
    RESPONSES: {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "so"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "done"},
            {"type": "shell_call", "call_id": "2", "action": {"commands": ["ls"]}},
            {"type": "shell_call_output", "call_id": "2", "output": [{"stdout": "a"}]},
        ],
        "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}, {"type": "custom", "name": "g"}],
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "max_output_tokens": 3,
    },
    MESSAGES: {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            USER,
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "done"}]},
            {"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": "A"}}]},
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "any"},
        "stop_sequences": ["zz"],
        "max_tokens": 3,
    },
}


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    folder = save_family(tmp_path_factory.mktemp("hermes"), "hermes")
    with Servers() as servers:
        actor = Actor(folder)
        actor.client = servers.router(folder, [servers.verifier(actor)])
        with httpx.Client(base_url=servers.url, timeout=60, trust_env=False) as actor.http:
            yield actor


def post(stage, route, body, line="ok"):
    stage.line = line
    return stage.http.post(route, content=body if isinstance(body, bytes) else json.dumps(body))


def test_claude_codes_second_turn_hits_the_cache_and_keeps_its_system_entries_in_place(stage):
    def turn(cch, messages):
        system = [f"x-anthropic-billing-header: cc_version=2.1; cch={cch};", "You are an agent. " * 20]
        body = {
            "system": [{"type": "text", "text": text} for text in system],
            "messages": messages,
            "tools": [
                {"name": "Read", "input_schema": SCHEMA},
                {"type": "web_search_20250305", "name": "web"},
            ],
            "max_tokens": 64_000,
            "metadata": {"user_id": "u"},
            "context_management": {"edits": []},
        }
        return post(stage, f"{MESSAGES}?beta=true", body).json()["usage"]

    history = [USER, {"role": "system", "content": "First reminder"}]
    first = turn("aaaaa", history)
    later = [{"role": "assistant", "content": "ok"}, {"role": "user", "content": "More"}]
    second = turn("bbbbb", [*history, *later, {"role": "system", "content": "Second reminder"}])
    assert second["cache_read_input_tokens"] > first["input_tokens"] - 32 > 400
    places = [stage.prompts[-1].index(text) for text in ("an agent", "Hi", "First rem", "More", "Second rem")]
    assert places == sorted(places) and "cch" not in stage.prompts[-1]
    # An agent that rewrites the end of its history pays for that part only.
    third = turn("ccccc", [*history, later[0], {"role": "user", "content": "Something else"}])
    assert third["input_tokens"] < 80


def test_a_stop_string_ends_the_answer_and_not_the_reasoning(stage):
    line = "<think>\nOne\n\nTwo\n</think>\n\nThree\n\nFour"
    message = post(stage, CHAT, {"messages": [USER], "stop": "\n\n"}, line).json()["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("One\n\nTwo", "Three")


def test_a_constraint_applies_after_reasoning_that_ends_with_its_control_token(stage):
    stage.line, think, end = None, *stage.tokenizer.encode("<think></think>").ids
    answer = stage.client.generate([USER], regex="\nabc", logit_bias={think: 100, end: 4}, seed=1, n=5)
    assert {choice.text for choice in answer.choices} == {"\nabc"}
    assert any(choice.reasoning for choice in answer.choices)


def test_an_assistants_last_message_is_continued(stage):
    body = {"messages": [USER, {"role": "assistant", "content": "Well, {"}], "max_tokens": 9}
    assert post(stage, MESSAGES, body).json()["content"] == [{"type": "text", "text": "ok"}]
    assert stage.prompts[-1].endswith("assistant\nWell, {")


@pytest.mark.parametrize("stream", [False, True])
def test_codexs_tools_are_translated_and_hosted_ones_skipped(stage, caplog, stream):
    tools = [
        {"type": "function", "name": "shell", "parameters": SCHEMA, "strict": False},
        {
            "type": "custom",
            "name": "apply_patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": ""},
        },
        {
            "type": "namespace",
            "name": "docs",
            "tools": [{"type": "function", "name": "find", "parameters": SCHEMA}],
        },
        {"type": "web_search"},
    ]
    body = {
        "input": [USER],
        "tools": tools,
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "stream": stream,
    }
    calls = [
        {"name": "apply_patch", "arguments": {"input": 'a\n"b"'}},
        {"name": "docs__find", "arguments": {"a": 1}},
    ]
    response = post(
        stage, RESPONSES, body, "".join(f"<tool_call>{json.dumps(one)}</tool_call>" for one in calls)
    )
    output = (json.loads(response.text.rpartition("data: ")[2])["response"] if stream else response.json())[
        "output"
    ]
    assert [
        (one["type"], one.get("namespace"), one["name"], one.get("input") or one["arguments"])
        for one in output
    ] == [
        ("custom_tool_call", None, "apply_patch", 'a\n"b"'),
        ("function_call", "docs", "find", '{"a": 1}'),
    ]
    assert "skipping 1 " in caplog.text and "web_search" not in stage.prompts[-1]
    result = {"type": "custom_tool_call_output", "call_id": output[0]["call_id"], "output": "patched"}
    assert post(stage, RESPONSES, body | {"input": [USER, *output, result]}).status_code == 200
    assert all(f"<tool_call>{json.dumps(one)}" in stage.prompts[-1] for one in calls)


def test_text_between_calls_keeps_its_place_whatever_the_step_sizes(stage):
    line = '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call> and then ' * 3

    def blocks(speculation):
        body = BODIES[MESSAGES] | {
            "tool_choice": None,
            "max_tokens": 999,
            "stream": True,
            "speculation": speculation,
        }
        frames = post(stage, MESSAGES, body, line).text.split("\n")
        events, seen = [json.loads(frame[6:]) for frame in frames if frame.startswith("data: ")], []
        for one in events:
            if one["type"] == "content_block_start":
                seen.append([one["content_block"]["type"], ""])
            elif one["type"] == "content_block_delta":
                seen[-1][1] += one["delta"]["text" if seen[-1][0] == "text" else "partial_json"]
        return len(events), [(kind, content.strip()) for kind, content in seen]

    (many, plain), (few, fast) = blocks("off"), blocks("auto")
    assert plain == fast == [("tool_use", '{"a": 1}'), ("text", "and then")] * 3
    assert few < many


def test_control_tokens_stay_text_in_tools_calls_and_results_too(stage):
    def ends_in(text):
        call = {"id": text, "name": "f", "arguments": {text: text}}
        messages = [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": text, "tool_call_id": text},
        ]
        tools = [{"name": "f", "description": text, "parameters": {"title": text}}]
        stage.line = "ok"
        answer = stage.client.generate(messages, tools=tools)
        assert stage.prompts[-1].count(text) >= 6
        return answer.usage.prompt_tokens

    assert ends_in("<|end|>") == ends_in("<|and|>")


def test_a_byte_order_mark_nulls_and_a_lone_surrogate_give_the_clean_result(stage):
    body = {
        "messages": [{"role": "user", "content": "cut \ud83d, whole \U0001f642"}],
        "stop": None,
        "tools": None,
    }
    answer = post(
        stage, CHAT, b"\xef\xbb\xbf" + json.dumps(body | {"max_completion_tokens": 5}).encode(), "too long"
    )
    assert answer.json()["choices"][0]["message"]["content"] == "too l"
    assert "cut \ufffd, whole \U0001f642" in stage.prompts[-1]


@pytest.mark.parametrize(
    ("route", "changes", "cause"),
    [
        (CHAT, {"guided_jsno": {}}, "guided_jsno: this field is not supported"),
        (
            CHAT,
            {"messages": [USER | {"content": [{"type": "image_url", "image_url": {}}]}]},
            "image_url is not",
        ),
        (CHAT, {"tool_choice": {"function": {"name": "g"}}}, "tool_choice names no tool"),
        (CHAT, {"tools": [{"function": {"name": 'a"b'}}], "tool_choice": None}, "a name in tools"),
        (
            MESSAGES,
            {"messages": [USER | {"content": [{"type": "image", "source": {}}]}]},
            "content.0.type: image is not",
        ),
        (MESSAGES, {"max_tokens": None}, "max_tokens: Field required"),
        (RESPONSES, {"input": [USER | {"content": [{"type": "input_image"}]}]}, "input_image is not"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id: this field is not"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "1"}]}, "item_reference is not"),
        (RESPONSES, {"max_output_tokens": 0}, "max_output_tokens must be"),
        (MESSAGES, {"stop_sequences": [""]}, "stop_sequences"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": SCHEMA}}, "key `schema`"),
        (
            RESPONSES,
            {"text": {"format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}},
            "key `schema`",
        ),
    ],
)
def test_what_is_not_supported_is_refused_by_name(stage, route, changes, cause):
    response = post(stage, route, BODIES[route] | changes)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize("attempts", [50, pytest.param(250, marks=pytest.mark.full)])
@pytest.mark.parametrize("route", BODIES)
def test_no_mutation_of_a_request_gives_a_500(stage, route, monkeypatch, attempts):
    # The pods share this process, and a stall of it on a busy machine would pass for a frozen verifier.
    monkeypatch.setattr("foredraft_router.routing.peer._DESCRIBE_SECONDS", 60)
    odd = [
        None,
        True,
        -1,
        0,
        2**70,
        1e308,
        float("nan"),
        "",
        "x",
        "\ud800",
        "<|end|>",
        [],
        [[]],
        ["x"],
        {},
        {"type": 1},
    ]
    generator, statuses = random.Random(0), []

    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield value, key
            yield from places(value[key])

    for attempt in range(attempts):
        body = copy.deepcopy(BODIES[route]) | {"stream": attempt % 2 == 0}
        for _ in range(attempt and generator.randrange(1, 3)):
            holder, key = generator.choice(list(places(body)))
            if generator.random() < 0.2:
                del holder[key]
            else:
                holder[key] = copy.deepcopy(generator.choice(odd))
        response = post(stage, route, body, "")
        statuses.append(response.status_code)
        assert response.status_code == 200 or response.json()["error"]["message"], body
    assert statuses[0] == 200 and set(statuses) == {200, 400}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"messages": [USER] * 10_001}, "at most 10000 messages"),
        ({"messages": [USER], "metadata": [[]] * 3_000_000}, "opening brackets"),
        ({"messages": [USER], "metadata": [0] * 3_000_000}, "commas"),
        ({"messages": [USER], "metadata": json.loads("[" * 64 + "]" * 64)}, "64 levels"),
        ({"messages": [USER | {"content": "word " * 790_000}]}, "maximum context length"),
        ({"messages": [USER], "stop": [1] * 1_000_000}, "stop.0: Input should be a valid string"),
        ({"messages": [USER], "logit_bias": dict.fromkeys(range(30_000))}, "members in one object"),
        ({"messages": [USER], "n": 65}, "n must be between 1 and 64"),
        ({"messages": [USER], "stop": ["x"] * 33}, "at most 32 strings"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_input_past_a_limit_is_refused_and_reaches_no_verifier(stage, body, cause):
    prompts = len(stage.prompts)
    assert cause in post(stage, CHAT, body).json()["error"]["message"]
    assert len(stage.prompts) == prompts


def test_a_body_that_is_announced_too_large_is_refused_unread(stage):
    url = urlsplit(str(stage.http.base_url))
    with socket.create_connection((url.hostname, url.port), timeout=30) as connection:
        connection.sendall(
            f"POST {CHAT} HTTP/1.1\r\nHost: test\r\nContent-Length: {1 << 30}\r\n\r\n".encode()
        )
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_a_refusal_reaches_a_client_that_sends_all_before_it_reads_and_then_closes(stage):
    url = urlsplit(str(stage.http.base_url))
    for metadata in ("x" * (17 << 20), [0] * 3_000_000):
        with closing(http.client.HTTPConnection(url.hostname, url.port, timeout=30)) as connection:
            body = json.dumps({"messages": [USER], "metadata": metadata})
            connection.request("POST", CHAT, body, {"Connection": "close"})
            assert "body" in json.load(connection.getresponse())["error"]["message"]


@pytest.mark.parametrize("pattern", [r"^(?!\.)[a-z]+$", r"\bfoo\b", r"(a)\1"])
def test_a_pattern_that_no_grammar_can_hold_does_not_fail_a_required_call(stage, pattern):
    properties = {"a": {"type": "string", "pattern": pattern}, "b": {"type": "string", "pattern": "^xy$"}}
    properties["a"]["maxLength"] = 3
    schema = {"properties": properties, "required": ["a", "b"], "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    body = {"messages": [USER], "tools": tools, "tool_choice": tools[0], "max_tokens": 200}
    body |= {"reasoning_effort": "none", "seed": 1}
    (call,) = post(stage, CHAT, body, None).json()["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"])["b"] == "xy"


def test_a_prompt_that_takes_long_to_read_stalls_nobody(stage, monkeypatch):
    reading, done, encode = threading.Event(), threading.Event(), PromptEncoder.encode_chat

    def slowly(*arguments):
        reading.set()
        done.wait(60)
        return encode(*arguments)

    monkeypatch.setattr(PromptEncoder, "encode_chat", slowly)
    with ThreadPoolExecutor() as pool:
        held = pool.submit(post, stage, CHAT, {"messages": [USER], "max_tokens": 1})
        assert reading.wait(60)
        assert stage.client.generate("abc", max_tokens=1).token_ids and not held.done()
        done.set()
        assert held.result(60).status_code == 200


@pytest.mark.full
def test_a_reader_that_does_not_read_stalls_nobody(cluster, client):
    body = json.dumps(
        {"prompt": "abc", "stream": True, "ignore_eos": True, "max_tokens": 6000, "logprobs": 20}
    )
    url, before = urlsplit(cluster.url), cluster.member("verifier").generated_tokens
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        connection.connect((url.hostname, url.port))
        connection.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: t\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        assert len(client.generate("abc", max_tokens=50, ignore_eos=True).token_ids) == 50
        deadline = time.monotonic() + 200
        while (
            cluster.member("verifier").running or cluster.member("verifier").generated_tokens < before + 6050
        ):
            assert time.monotonic() < deadline
            time.sleep(0.2)
        assert len(client.generate("abc", max_tokens=50, ignore_eos=True).token_ids) == 50
