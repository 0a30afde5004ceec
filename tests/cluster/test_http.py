import json

import httpx
import pytest

from support.rig import Rig

CHAT = [{"role": "user", "content": "Hello there"}]
SETTINGS = {"seed": 3, "max_tokens": 40, "ignore_eos": True, "temperature": 1}


@pytest.fixture
def http(cluster):
    with httpx.Client(base_url=cluster.url, timeout=60, trust_env=False) as connected:
        yield connected


def events(response):
    assert response.headers["content-type"].startswith("text/event-stream")
    *frames, done, nothing = response.text.split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "")
    return [json.loads(frame.removeprefix("data: ")) for frame in frames]


def test_chat_completions_equal_grpc_streamed_or_not(http, client):
    expected = client.generate(CHAT, **SETTINGS)
    body = {"model": "tiny", "messages": CHAT, "stop": None, **SETTINGS}
    whole = http.post("/v1/chat/completions", json=body).json()
    assert whole["choices"][0]["message"] == {"role": "assistant", "content": expected.text}
    assert whole["usage"]["prompt_tokens"] == expected.usage.prompt_tokens

    body |= {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = events(http.post("/v1/chat/completions", json=body))
    choices = [chunk["choices"][0] for chunk in chunks]
    assert "".join(choice["delta"]["content"] for choice in choices) == expected.text
    assert (choices[0]["delta"]["role"], choices[-1]["finish_reason"]) == ("assistant", "length")
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 40)
    assert last["speculation"]["accepted"] > 20


def test_completions_take_text_or_ids_and_a_speculation_mode(http, client):
    expected = client.generate("abc", logit_bias={50: 5}, **SETTINGS).text
    body = {"logit_bias": {"50": 5}, "logprobs": 1, "speculation": "off", **SETTINGS}
    whole = http.post("/v1/completions", json={"prompt": client.tokenize("abc"), **body}).json()
    assert (whole["choices"][0]["text"], whole["speculation"]["drafted"]) == (expected, 0)
    assert len(whole["choices"][0]["logprobs"]["token_logprobs"]) == 40
    chunks = events(http.post("/v1/completions", json={"prompt": "abc", "stream": True, **body}))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected


def test_content_parts_logprobs_and_max_completion_tokens(http, client):
    parts = [{"type": "text", "text": "Hello "}, {"type": "text", "text": "there"}]
    body = {"messages": [{"role": "user", "content": parts}], "logprobs": True, "top_logprobs": 2}
    answer = http.post("/v1/chat/completions", json=body | {"max_completion_tokens": 5, "seed": 3}).json()
    expected = client.generate(CHAT, seed=3, max_tokens=5, logprobs=2).choices[0].logprobs
    positions = answer["choices"][0]["logprobs"]["content"]
    assert [(at["logprob"], len(at["top_logprobs"])) for at in positions] == [
        (at.chosen.logprob, 2) for at in expected
    ]


@pytest.mark.parametrize(
    ("changes", "status", "cause"),
    [
        ({"messages": [{"role": "user", "content": "x" * 100_000}]}, 400, "too long"),
        ({"messages": []}, 400, "empty"),
        ({"temperature": float("nan")}, 400, "temperature"),
        ({"max_tokens": "5"}, 400, "max_tokens"),
        ({"max_tokens": 2**70}, 400, "max_tokens"),
        ({"logit_bias": {"259": 1}}, 400, "logit_bias"),
        ({"audio": {"voice": "x"}}, 400, "audio: this field is not supported"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            400,
            "messages.0.content.0.type",
        ),
        ({"tools": [{"type": "function"}], "tool_choice": "auto"}, 400, "tools.0.function is missing"),
        ({"model": "other"}, 404, "unknown model"),
    ],
)
def test_a_bad_request_is_refused_before_the_stream_opens(http, changes, status, cause):
    response = http.post(
        "/v1/chat/completions", content=json.dumps({"messages": CHAT, "stream": True} | changes)
    )
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize("body", [b"", b"[1]", b"\xff", b"[" * 100_000, b" " * (17 << 20)], ids=len)
def test_a_body_that_is_no_request_gets_a_400(http, body):
    assert http.post("/v1/completions", content=body).status_code == 400


def test_models_and_health(http):
    assert [model["id"] for model in http.get("/v1/models").json()["data"]] == ["tiny"]
    assert http.get("/health").status_code == 200


def test_a_stream_that_fails_ends_with_an_error_event(servers, endless):
    # Time enough for the stream to open first.
    servers.router(endless, [servers.verifier(Rig(endless, blocks=6000).slowed())], request_seconds=3)
    body = {"prompt": "abc", "stream": True, "ignore_eos": True, "max_tokens": 90_000}
    response = httpx.post(f"{servers.url}/v1/completions", json=body, timeout=60, trust_env=False)
    assert events(response)[-1]["error"]["code"] == "deadline_exceeded"


def test_parts_of_characters_keep_apart_in_logprobs(http):
    body = {"prompt": ["abc"], "logprobs": 20, **SETTINGS}
    logprobs = http.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]
    assert {len(top) for top in logprobs["top_logprobs"]} == {20}
    assert any(token.startswith("bytes:\\x") for token in logprobs["tokens"])

    replayed = [*CHAT, {"role": "assistant", "content": "Hi", "annotations": [], "refusal": None}, *CHAT]
    body = {"messages": replayed, "logprobs": True, "tools": [], "tool_choice": "auto", **SETTINGS}
    (choice,) = http.post("/v1/chat/completions", json=body).json()["choices"]
    spelled = bytes(byte for position in choice["logprobs"]["content"] for byte in position["bytes"])
    assert spelled.decode(errors="replace") == choice["message"]["content"]
