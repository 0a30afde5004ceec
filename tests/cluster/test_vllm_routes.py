"""The routes and router settings that vLLM's users rely on."""

from contextlib import ExitStack
from importlib.metadata import version
from unittest.mock import Mock

import httpx
import jsonschema
import pytest
from tokenizers import Tokenizer, processors

from foredraft import InvalidRequestError, UnauthenticatedError, UnavailableError
from foredraft.errors import SetupError
from foredraft_router.entrypoints.http.app import create_app
from foredraft_router.entrypoints.http.cors import Cors
from support.local_cluster import Servers
from support.processes import refusing_port, wait_until
from support.rig import Rig
from support.tiny_models import save_tokenizer

CHAT = [{"role": "user", "content": "Hello <|end|>"}]
ORIGIN = "https://app.example.com"
BODIES = {
    "/v1/chat/completions": {"messages": CHAT, "max_tokens": 3, "user": "ada", "bad_words": []},
    "/v1/completions": {"prompt": "abc", "max_tokens": 3, "logprobs": 1},
    "/v1/responses": {"input": "abc", "max_output_tokens": 3},
    "/v1/messages": {"messages": CHAT, "max_tokens": 3},
    "/v1/messages/count_tokens": {"messages": CHAT},
    "/tokenize": {"prompt": "abc", "return_token_strs": True},
    "/detokenize": {"tokens": [5, 6]},
}


@pytest.fixture(scope="module")
def start(target):
    """Starts a router in front of the one verifier, and returns its gRPC and HTTP clients."""
    with Servers() as servers, ExitStack() as stack:
        verifier = servers.verifier(Rig(target, k=0, blocks=16))

        def start(**options):
            client = servers.router(target, [verifier], **options)
            return client, stack.enter_context(httpx.Client(base_url=servers.url, trust_env=False))

        yield start


@pytest.fixture(scope="module")
def default(start):
    return start()


def test_tokenize_gives_the_prompt_that_would_be_served_and_detokenize_its_text(default):
    client, http = default
    text = "naïve <|end|>" * 100
    answer = http.post("/tokenize", json={"model": "tiny", "prompt": text}).json()
    tokens = client.tokenize(text)
    assert answer == {"tokens": tokens, "count": len(tokens), "max_model_len": 256, "token_strs": None}
    assert http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": text}
    assert http.post("/tokenize", json={"prompt": ""}).json()["tokens"] == []

    chat = http.post("/tokenize", json={"messages": CHAT, "return_token_strs": True}).json()
    assert (chat["tokens"], chat["token_strs"][:2]) == (client.tokenize(CHAT), ["<|start|>", "u"])
    body = {"messages": CHAT, "add_generation_prompt": False, "add_special_tokens": False}
    assert http.post("/tokenize", json=body).json()["count"] == chat["count"] - len("_assistant\n")


def test_tokenize_adds_special_tokens_unless_told_not_to(servers, tmp_path):
    save_tokenizer(tmp_path)
    tokenizer = Tokenizer.from_file(path := str(tmp_path / "tokenizer.json"))
    start = "<|start|>"
    tokenizer.post_processor = processors.TemplateProcessing(f"{start} $A", special_tokens=[(start, 1)])
    tokenizer.save(path)
    servers.router(tmp_path)
    with httpx.Client(base_url=servers.url, trust_env=False) as http:
        added, bare = (
            http.post("/tokenize", json={"prompt": "a", **more}).json()
            for more in ({}, {"add_special_tokens": False})
        )
        assert added["tokens"] == [1, *bare["tokens"]]
        # It has no verifier.
        assert added["max_model_len"] is http.get("/v1/models/tiny").json()["max_model_len"] is None


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("/tokenize", {}, 400, "either prompt or messages"),
        ("/tokenize", {"prompt": "a", "messages": CHAT}, 400, "either prompt or messages"),
        ("/tokenize", {"messages": CHAT, "chat_template": "{{ 1 }}"}, 400, "chat_template"),
        ("/tokenize", {"messages": CHAT, "add_special_tokens": True}, 400, "add_special_tokens"),
        ("/tokenize", {"prompt": "a" * 4_000_001}, 400, "characters"),
        ("/tokenize", {"prompt": "a", "model": "other"}, 404, "unknown model"),
        ("/detokenize", {"tokens": [1], "model": "other"}, 404, "unknown model"),
        ("/detokenize", {"tokens": [-1]}, 400, "ids run from 0 to 258"),
        ("/detokenize", {"tokens": [2**70]}, 400, "ids run from 0 to 258"),
        ("/detokenize", {"tokens": ["1"]}, 400, "tokens.0"),
    ],
    ids=range(10),
)
def test_bad_bodies_are_refused_by_cause(default, route, body, status, cause):
    refusal = default[1].post(route, json=body)
    assert refusal.status_code == status
    assert cause in refusal.json()["error"]["message"]


def test_the_openapi_document_describes_every_route_with_its_real_bodies(default):
    http = default[1]
    document = http.get("/openapi.json").json()
    assert document["info"]["version"] == http.get("/version").json()["version"] == version("foredraft")
    routes = {(one.path.replace(":path", ""), *one.methods) for one in create_app(Mock()).routes}
    assert routes == {(path, *map(str.upper, methods)) for path, methods in document["paths"].items()}

    def conforms(value, part):
        schema = part["content"]["application/json"]["schema"] | {"components": document["components"]}
        return jsonschema.Draft202012Validator(schema).is_valid(value)

    for path, body in BODIES.items():
        operation = document["paths"][path]["post"]
        assert conforms(body, operation["requestBody"]), path
        assert not conforms(body | {"model": 1}, operation["requestBody"]), path
        for sent, outcome, other in ((body, "200", "default"), (body | {"model": 1}, "default", "200")):
            answer = http.post(path, json=sent).json()
            assert conforms(answer, operation["responses"][outcome]), answer
            assert not conforms(answer, operation["responses"][other]), answer
    for path in ("/v1/models", "/v1/models/{name}", "/version"):
        answer = http.get(path.format(name="tiny")).json()
        assert conforms(answer, document["paths"][path]["get"]["responses"]["200"])


def test_any_of_the_keys_opens_every_route_and_nothing_else_does(start):
    client, http = start(keys=["one", "two"])
    for path, methods in http.get("/openapi.json", headers={"x-api-key": "one"}).json()["paths"].items():
        ((method, operation),) = methods.items()
        statuses = [
            http.request(method, path.format(name="tiny"), json=BODIES.get(path), headers=headers).status_code
            for headers in ({}, {"authorization": "Bearer two"})
        ]
        # Those for adapters are sent no body.
        opened = 400 if path.endswith("lora_adapter") else 200
        assert statuses == [200 if path in ("/health", "/metrics") else 401, opened], path
        assert bool(operation.get("security")) == (statuses[0] == 401)
    with pytest.raises(UnauthenticatedError, match="needs an API key"):
        client.status()


def test_max_model_len_limits_requests_and_changes_neither_text_nor_fingerprint(default, start):
    client, http = start(max_model_len=40)
    settings = {"seed": 1, "ignore_eos": True}
    short, long = client.generate("abc", **settings), default[0].generate("abc", max_tokens=50, **settings)
    assert (short.token_ids, short.fingerprint) == (long.token_ids[:37], long.fingerprint)
    assert (
        http.get("/v1/models").json()["data"][0]["max_model_len"] == client.model_info().context_length == 40
    )
    with pytest.raises(InvalidRequestError, match="a context of 40"):
        client.generate("abc", max_tokens=38)
    refusal = http.post("/v1/completions", json={"prompt": "a" * 41}).json()["error"]
    assert "maximum context length is 40" in refusal["message"]
    assert client.generate("a" * 99, truncate_prompt_tokens=-1, max_tokens=5).usage.prompt_tokens == 35
    clamped = http.post("/v1/messages", json={"messages": CHAT[:1], "max_tokens": 200, **settings}).json()
    assert clamped["usage"]["output_tokens"] == 40 - len(client.tokenize(CHAT))


def test_a_max_model_len_beyond_the_cache_is_an_error_whichever_starts_first(start, servers, target):
    cause = "--max-model-len is 257, but no verifier holds more than 256"
    with pytest.raises(SetupError, match=cause):
        start(max_model_len=257)
    with refusing_port() as port:
        client = servers.router(target, [f"127.0.0.1:{port}"], max_model_len=257)
    servers.verifier(Rig(target, k=0, blocks=16), port=port)
    wait_until(lambda: cause in client.status().members[0].problem)
    with pytest.raises(UnavailableError, match=cause):
        client.generate("abc")


def test_a_chat_template_replaces_the_models(start):
    client, _ = start(chat_template="{% for m in messages %}Q: {{ m.content }}{{ eos_token }}{% endfor %}")
    assert client.tokenize([{"role": "user", "content": "Hi"}]) == client.tokenize("Q: Hi<|end|>")
    with pytest.raises(SetupError, match="--chat-template is broken"):
        start(chat_template="{% for m in messages %}")


def test_cors_is_off_until_asked_for_and_then_only_for_the_named_origins(default, start):
    def preflight(http, origin):
        asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        return http.options("/v1/completions", headers={"origin": origin, **asked}).headers

    allow = "access-control-allow-origin"
    assert allow not in preflight(default[1], ORIGIN)
    assert allow not in default[1].get("/v1/models", headers={"origin": ORIGIN}).headers
    _, http = start(cors=Cors([ORIGIN]), keys=["key"])
    assert preflight(http, ORIGIN)[allow] == ORIGIN
    assert allow not in preflight(http, "https://other.example.com")
    for key, status in (("key", 200), ("wrong", 401)):
        headers = {"origin": ORIGIN, "x-api-key": key}
        answer = http.post("/v1/completions", json={"prompt": "a", "stream": True}, headers=headers)
        assert (answer.status_code, answer.headers[allow]) == (status, ORIGIN)
        assert "x-request-id" in answer.headers["access-control-expose-headers"]
