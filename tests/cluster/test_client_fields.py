"""The fields that clients send to OpenAI, Anthropic, vLLM and SGLang, and the histories that they replay."""

import json

import httpx
import pytest
from openai.types import completion_create_params as completion_params
from openai.types.chat import completion_create_params as chat_params

from foredraft.requests import build_request
from foredraft_router.entrypoints.http.anthropic_requests import MessagesBody
from foredraft_router.entrypoints.http.openai_requests import ChatBody, CompletionBody
from foredraft_router.entrypoints.http.responses_requests import ResponsesBody
from support.local_cluster import Servers
from support.scripts import Actor, save_family

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
USER = {"role": "user", "content": "Hi"}
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": [1]}},
    "required": ["a"],
    "additionalProperties": False,
}
BASES = {
    CHAT: (ChatBody, {"messages": [USER]}),
    COMPLETIONS: (CompletionBody, {"prompt": "Hi"}),
    RESPONSES: (ResponsesBody, {"input": "Hi"}),
    MESSAGES: (MessagesBody, {"messages": [USER], "max_tokens": 200}),
}
IDLE = json.loads("""{
    "best_of": 1, "echo": false, "suffix": "", "store": true, "user": "u", "metadata": {"a": "b"},
    "service_tier": "flex", "modalities": ["text"], "verbosity": "medium", "prompt_cache_options": {},
    "prediction": {"type": "content", "content": "x"}, "response_format": {"type": "text"},
    "stream_options": {"include_obfuscation": false, "continuous_usage_stats": false},
    "use_beam_search": false, "length_penalty": 1.0, "early_stopping": false, "stop_token_ids": [],
    "include_stop_str_in_output": false, "spaces_between_special_tokens": true, "bad_words": [], "stop": [],
    "allowed_token_ids": null, "logits_processors": [], "vllm_xargs": {}, "request_id": "r", "tools": [],
    "guided_decoding_backend": "xgrammar", "structured_outputs": {"grammar": null, "json_object": false},
    "return_token_ids": false, "kv_transfer_params": {}, "thinking_token_budget": -1, "stream_interval": 4,
    "no_stop_trim": false, "separate_reasoning": true, "stream_reasoning": true, "lora_path": null,
    "return_hidden_states": false, "routed_experts_start_len": 0, "chat_template_kwargs": {}, "rid": "r"
}""")


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    folder = save_family(tmp_path_factory.mktemp("hermes"), "hermes")
    template = folder / "chat_template.jinja"
    template.write_text(
        "{{ style }}{{ (documents or []) | map(attribute='text') | join }}" + template.read_text()
    )
    with Servers() as servers:
        actor = Actor(folder)
        actor.client = servers.router(folder, [servers.verifier(actor)])
        with httpx.Client(base_url=servers.url, timeout=60, trust_env=False) as actor.http:
            yield actor


def post(stage, route, changes, line="ok", status=200):
    """Returns the body, or a stream's events."""
    stage.line = line
    response = stage.http.post(route, json=BASES[route][1] | changes)
    assert response.status_code == status, response.text
    if not changes.get("stream"):
        return response.json()
    return [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]


def said(stage, changes, line="ok"):
    return post(stage, CHAT, changes, line)["choices"][0]["message"]["content"]


def translate(route, changes):
    kind, base = BASES[route]
    (request,) = kind.parse(bytearray(json.dumps(base | changes).encode())).to_requests()
    return request


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.mark.parametrize(("kind", "sdk"), [(ChatBody, chat_params), (CompletionBody, completion_params)])
def test_every_field_of_openais_sdk_is_served_ignored_or_refused_on_purpose(kind, sdk):
    known = {*kind.model_fields, *kind.IGNORED, *kind.UNSERVED}
    assert sdk.CompletionCreateParamsBase.__annotations__.keys() - known == set()


@pytest.mark.parametrize("route", BASES)
def test_fields_that_ask_for_nothing_change_nothing_and_no_default_is_filled_in(route):
    assert translate(route, IDLE) == translate(route, {})
    assert not translate(route, IDLE).sampling.ListFields()


@pytest.mark.parametrize("route", BASES)
@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"top_k": -1, "temperature": 1}, {"top_k": 0, "temperature": 1}),
        ({"top_k": 40.0, "seed": -1}, {"top_k": 40, "seed": 2**64 - 1}),
        ({"top_p": 0}, {"top_k": 1, "top_p": 1}),
        ({"priority": 0}, {"priority": "interactive"}),
        ({"priority": -5}, {"priority": "interactive"}),
        ({"priority": 5}, {"priority": "batch"}),
        ({"priority": "batch"}, {"priority": "batch"}),
        ({"skip_special_tokens": False}, {"skip_special_tokens": False}),
        ({"no_stop_trim": True}, {"include_stop_string": True}),
        ({"extra_key": "k"}, {"cache_salt": '["", "k"]'}),
        ({"guided_json": SCHEMA, "response_format": {"type": "json_object"}}, {"json_schema": SCHEMA}),
        ({"json_schema": json.dumps(SCHEMA)}, {"json_schema": SCHEMA}),
        ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, {"json_schema": SCHEMA}),
        ({"structured_outputs": {"json": SCHEMA, "disable_any_whitespace": True}}, {"json_schema": SCHEMA}),
        ({"structured_outputs": {"json_object": True}}, {"json_object": True}),
        ({"structured_outputs": {"choice": ["a"]}, "guided_choice": ["a"]}, {"choice": ["a"]}),
        ({"guided_regex": "a+"}, {"regex": "a+"}),
    ],
    ids=lambda value: "-".join(value),
)
def test_other_servers_names_become_our_settings(route, fields, options):
    expected = translate(route, {})
    expected.MergeFrom(build_request(None, options))
    assert translate(route, fields) == expected


@pytest.mark.parametrize(
    ("route", "changes", "name"),
    [
        (CHAT, {"temprature": 1}, "temprature"),
        (CHAT, {"use_beam_search": True}, "use_beam_search"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"add_special_tokens": True}, "add_special_tokens"),
        (CHAT, {"structured_outputs": {"grammar": "root ::= 'a'"}}, "structured_outputs.grammar"),
        (CHAT, {"structured_outputs": {"jsno": {}}}, "structured_outputs.jsno"),
        (CHAT, {"response_format": {"type": "structural_tag"}}, "response_format.type"),
        (CHAT, {"guided_regex": "a", "guided_choice": ["b"]}, "guided_choice"),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (COMPLETIONS, {"best_of": 3, "n": 2}, "best_of"),
        (COMPLETIONS, {"top_k": -2}, "top_k"),
        (COMPLETIONS, {"prompt": ["a", [5]]}, "prompt"),
        (COMPLETIONS, {"prompt": ["a"] * 2049}, "prompt"),
        (COMPLETIONS, {"prompt": ["a"] * 2000, "regex": "a" * 100_000}, "prompt"),
        (COMPLETIONS, {"prompt": "a" * 400, "n": 64, "echo": True, "logprobs": 20}, "n"),
        (RESPONSES, {"input": [{"id": "msg_1"}]}, "input.0.type"),
        (RESPONSES, {"input": [{"type": "compaction", "encrypted_content": "x"}]}, "input.0.type"),
        (MESSAGES, {"thread": {"type": "continue", "previous_message_id": "m"}}, "thread"),
        (
            MESSAGES,
            {"messages": [USER | {"content": [{"type": "document", "source": {"type": "base64"}}]}]},
            "messages.0.content.0.source.type",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name(stage, route, changes, name):
    error = post(stage, route, changes, status=400)["error"]
    assert name in error["message"]
    assert route == MESSAGES or error["param"] == name.partition(".")[0]


def test_vllms_constraints_hold_for_a_random_model(stage):
    plain = {"reasoning_effort": "none", "top_k": -1, "priority": 0}
    assert said(stage, plain | {"guided_json": SCHEMA}, None) == '{"a": 1}'
    assert said(stage, plain | {"guided_choice": ["yes", "no"]}, None) in ("yes", "no")


def test_the_template_gets_its_switches_and_variables(stage):
    begun = [USER, {"role": "assistant", "content": "Well"}]
    for changes, ending in [
        ({"add_generation_prompt": False}, "Hi<|end|>"),
        ({"messages": begun}, "Well<|end|><|start|>assistant\n"),
        ({"messages": begun, "continue_final_message": True}, "assistant\nWell"),
        ({"messages": begun, "continue_final_message": True, "add_generation_prompt": False}, "\nWell"),
        ({"continue_final_message": True}, "Hi<|end|><|start|>assistant\n"),
        ({"chat_template_kwargs": {"enable_thinking": False, "unread": [1]}}, "</think>\n\n"),
        ({"reasoning": {"enabled": False}}, "</think>\n\n"),
    ]:
        assert said(stage, changes) == "ok"
        assert stage.prompts[-1].endswith(ending), changes
    assert said(stage, {"messages": begun, "continue_final_message": True, "echo": True}) == "Wellok"
    for route in (CHAT, RESPONSES, MESSAGES):
        post(stage, route, {"chat_template_kwargs": {"style": route, "enable_thinking": True}})
        assert stage.prompts[-1] == f"{route}<|start|>user\nHi<|end|><|start|>assistant\n"
    answer = post(stage, CHAT, {"documents": [{"text": "Facts"}], "return_prompt_text": True})
    assert answer["prompt_text"] == stage.prompts[-1] and stage.prompts[-1].startswith("Facts")
    stage.client.generate([USER], chat_template_kwargs={"style": "Terse"}, add_generation_prompt=False)
    assert stage.prompts[-1] == "Terse<|start|>user\nHi<|end|>"


def test_control_tokens_stop_strings_and_reasoning_are_shown_as_asked(stage):
    line = "a<|start|>b;c"
    assert said(stage, {}, line) == "ab;c"
    assert said(stage, {"skip_special_tokens": False}, line) == line
    assert said(stage, {"stop": ["<|start|>"]}, line) == "a"
    assert said(stage, {"stop": ";", "include_stop_str_in_output": True}, line) == "ab;"
    answer = post(stage, CHAT, {"include_reasoning": False}, "<think>\nso\n</think>\n\nyes")
    assert answer["choices"][0]["message"] == {"role": "assistant", "content": "yes"}


def test_token_ids_and_running_usage_are_returned_on_request(stage):
    asked = {"return_token_ids": True, "logprobs": True, "return_tokens_as_token_ids": True}
    whole = post(stage, CHAT, asked, "okay")
    (choice,), ids = whole["choices"], stage.tokenizer.encode("okay<|end|>").ids
    assert (choice["token_ids"], whole["prompt_token_ids"]) == (ids, stage.client.tokenize([USER]))
    assert [one["token"] for one in choice["logprobs"]["content"]] == [f"token_id:{token}" for token in ids]
    asked |= {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    *chunks, _ = post(stage, CHAT, asked, "okay")
    assert chunks[0]["prompt_token_ids"] == whole["prompt_token_ids"]
    seen = []
    for chunk in chunks:
        seen += chunk["choices"][0]["token_ids"]
        assert chunk["usage"]["completion_tokens"] == len(seen)
    assert seen == ids


def test_responses_give_logprobs_whole_and_streamed(stage):
    asked = {"include": ["message.output_text.logprobs"], "top_logprobs": 2, "seed": 1}
    (part,) = post(stage, RESPONSES, asked)["output"][0]["content"]
    chat = post(stage, CHAT, {"logprobs": True, "top_logprobs": 2, "seed": 1})
    assert part["logprobs"] == chat["choices"][0]["logprobs"]["content"]
    events = post(stage, RESPONSES, asked | {"stream": True})
    assert events[-1]["response"]["output"][0]["content"] == [part]
    deltas = [one for event in events if event["type"].endswith("text.delta") for one in event["logprobs"]]
    assert deltas[:2] == part["logprobs"][:2]


def test_openais_older_function_fields_make_a_round_trip(stage):
    asked = {"functions": [{"name": "f", "parameters": SCHEMA}], "function_call": "auto"}
    (choice,) = post(stage, CHAT, asked, call("f", a=1))["choices"]
    assert choice["finish_reason"] == "function_call"
    assert choice["message"]["function_call"] == {"name": "f", "arguments": '{"a": 1}'}
    deltas = [
        one["choices"][0]["delta"] for one in post(stage, CHAT, asked | {"stream": True}, call("f", a=1))
    ]
    assert "".join(one.get("function_call", {}).get("arguments", "") for one in deltas) == '{"a": 1}'
    result = {"role": "function", "name": "f", "content": "done"}
    post(stage, CHAT, asked | {"messages": [USER, choice["message"], result]})
    assert f"{call('f', a=1)}<|end|><|start|>tool\ndone" in stage.prompts[-1]


def test_a_custom_tool_makes_a_round_trip_in_chat(stage):
    asked = {"tools": [{"type": "custom", "custom": {"name": "patch"}}, {"function": {"name": "f"}}]}
    line = call("patch", input='a\n"b"') + call("f") + call("patch", input="c")
    message = post(stage, CHAT, asked, line)["choices"][0]["message"]
    expected = [{"name": "patch", "input": 'a\n"b"'}, {"name": "patch", "input": "c"}]
    assert [one.get("custom") for one in message["tool_calls"]] == [expected[0], None, expected[1]]
    deltas = [one["choices"][0]["delta"] for one in post(stage, CHAT, asked | {"stream": True}, line)]
    opened = [one for delta in deltas for one in delta.get("tool_calls", ()) if "id" in one]
    assert [(one["index"], one.get("custom")) for one in opened] == [
        (0, expected[0]),
        (1, None),
        (2, expected[1]),
    ]
    post(stage, CHAT, asked | {"messages": [USER, message]})
    assert line in stage.prompts[-1]


def test_allowed_tools_narrow_the_offer():
    tools = [{"type": "function", "name": name, "function": {"name": name}} for name in "fg"]
    allowed = {"mode": "required", "tools": tools[1:]}
    expected = build_request([USER], {"tools": [{"name": "g"}], "tool_choice": "required"}).chat
    for route, choice in [(CHAT, {"allowed_tools": allowed}), (RESPONSES, allowed)]:
        chat = translate(route, {"tools": tools, "tool_choice": {"type": "allowed_tools"} | choice}).chat
        assert (chat.tools, chat.tool_mode) == (expected.tools, expected.tool_mode)


def turns(route, changes):
    chat = translate(route, changes).chat
    messages = [
        (one.role, one.content[0].text, *((call.id, call.name, call.arguments) for call in one.tool_calls))
        for one in chat.messages
    ]
    return messages, [tool.name for tool in chat.tools]


def test_a_replayed_chat_keeps_its_text_and_loses_what_the_client_added():
    stored = {
        "provider_specific_fields": {},
        "id": 7,
        "name": 7,
        "annotations": [{"url": "u"}],
        "audio": None,
    }
    stored |= {
        "function_call": {"name": None},
        "reasoning": {"effort": "low"},
        "tools": "all",
        "refusal": False,
    }
    made = {"id": 3, "index": 0, "function": {"name": "f", "arguments": "{}", "parsed_arguments": {}}}
    thought = {"type": "thinking", "thinking": "so", "signature": "s"}
    history = [
        {"role": "User", "content": ["A", {"type": "text", "text": "B", "source": 7}]},
        {"role": "assistant", "content": None, "refusal": "No"},
        {
            "role": "assistant",
            "content": [thought, {"type": "refusal", "refusal": "Nor"}],
            "tool_calls": [made],
        },
        {"role": "tool", "tool_call_id": 3, "content": [{"type": "tool_reference", "name": "g"}]},
    ]
    changes = {"messages": [stored | message for message in history]}
    assert turns(CHAT, changes)[0] == [
        ("user", "AB"),
        ("assistant", "No"),
        ("assistant", "Nor", ("3", "f", "{}")),
        ("tool", "The tool g is available."),
    ]
    assert translate(CHAT, changes).chat.messages[2].reasoning == "so"


def test_a_replayed_anthropic_history_keeps_all_that_is_text():
    text = [{"type": "text", "text": "Body"}]
    result = [
        {"type": "tool_reference", "tool_name": "g"},
        {"type": "search_result", "source": "Origin", "title": "Hit", "content": text},
        {"type": "document", "source": {"type": "content", "content": text}},
    ]
    answer = [
        {"type": "compaction", "content": "Summary"},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": {"error_code": "unavailable"}},
        {"type": "tool_use", "id": "1", "name": "f", "input": {}, "caller": {"type": "direct"}},
    ]
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "f"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "h"}}},
    ]
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Plain"}}
    history = [
        {"role": "user", "content": [document], "id": 7},
        {"role": "assistant", "content": answer},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": result}]},
        {"role": "system", "content": changes},
    ]
    tools = [{"name": "f"}, {"name": "g", "defer_loading": True}]
    assert turns(MESSAGES, {"messages": history, "tools": tools}) == (
        [
            ("user", "Notes\nPlain"),
            ("assistant", "Summary", ("1", "f", "{}")),
            ("tool", "The tool g is available.\n\nHit\nOrigin\nBody\n\nBody"),
        ],
        ["g", "h"],
    )


def test_replayed_response_items_keep_all_that_the_client_ran():
    found = [{"type": "function", "name": "g"}]
    history = [
        USER | {"id": 7},
        {"type": "web_search_call", "id": "w", "action": {"query": "q"}},
        {"type": "mcp_list_tools", "tools": [{"name": "remote"}]},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}], "phase": "commentary"},
        {"type": "shell_call", "call_id": "1", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "call_id": "1", "output": [{"stdout": "a"}]},
        {"type": "tool_search_call", "call_id": "2", "arguments": {"query": "g"}},
        {"type": "tool_search_output", "call_id": "2", "tools": found},
        {"type": "additional_tools", "role": "developer", "tools": [*found, {"type": "custom", "name": "h"}]},
    ]
    assert turns(RESPONSES, {"input": history, "tools": found}) == (
        [
            ("user", "Hi"),
            ("assistant", "No", ("1", "shell", '{"commands": ["ls"]}')),
            ("tool", '[{"stdout": "a"}]'),
            ("assistant", "", ("2", "tool_search", '{"query": "g"}')),
            ("tool", "The tool g is available."),
        ],
        ["g", "h"],
    )


def test_an_overflow_has_the_code_and_the_words_that_agents_look_for(stage):
    long = [USER | {"content": "x" * 9000}]
    tokens = len(stage.client.tokenize(long))
    for route, changes, excess in [
        (CHAT, {"messages": long}, f"resulted in {tokens} tokens"),
        (RESPONSES, {"input": long}, f"resulted in {tokens} tokens"),
        (COMPLETIONS, {"prompt": ["x", "x" * 9000]}, "resulted in 9000 tokens"),
        (
            COMPLETIONS,
            {"max_tokens": 7999},
            "requested 8001 tokens (2 in the messages, 7999 in the completion)",
        ),
        (CHAT, {"max_completion_tokens": 8000}, "8000 in the completion"),
    ]:
        error = post(stage, route, changes, status=400)["error"]
        assert error["code"] == "context_length_exceeded" and excess in error["message"]
        assert error["message"].startswith("This model's maximum context length is 8000 tokens.")
    huge = post(stage, COMPLETIONS, {"prompt": ["x" * 2_000_001] * 2}, status=400)["error"]
    assert huge["code"] == "context_length_exceeded"
    asked = {"messages": long, "thinking": {"type": "adaptive"}}
    message = post(stage, MESSAGES, asked, status=400)["error"]["message"]
    assert message == f"prompt is too long: {tokens} tokens > 8000 maximum"
