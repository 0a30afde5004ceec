"""Who gets in, what is said of those who do not, and what callers without a key can see."""

import logging
import threading
from contextlib import ExitStack

import grpc
import httpx
import pytest

from foredraft import Client, OverloadedError
from foredraft.status import from_rpc_error
from foredraft_proto.v1 import generation_pb2, generation_pb2_grpc
from foredraft_router.inputs.prompts import PromptEncoder
from support.metrics import scrape
from support.processes import wait_until
from support.rig import Rig

KEYS = {name: f"the-key-of-{name}-0123456789" for name in ("greedy", "modest", "single")}
METHOD = "/foredraft.v1.GenerationService/"


@pytest.fixture
def start(servers, endless, tmp_path):
    """Starts a router, in front of the one verifier, and returns a client for each tenant."""
    keys = tmp_path / "keys.toml"
    entries = [f'[tenants.{name}]\nkeys = ["{key}"]' for name, key in KEYS.items()]
    keys.write_text("\n".join(["version = 1", *entries, "max_requests = 1"]))
    verifier = servers.verifier(Rig(endless, k=0, blocks=2048).slowed(), max_requests=16)
    with ExitStack() as stack:

        def start():
            servers.router(endless, [verifier], api_keys=keys)
            return [
                stack.enter_context(Client(servers.address, api_key=key, timeout=60)) for key in KEYS.values()
            ]

        yield start


def post(servers, name, headers=None, route="completions", **body):
    headers = {"x-api-key": KEYS.get(name, name), **(headers or {})}
    return httpx.post(f"{servers.url}/v1/{route}", json=body, headers=headers, trust_env=False, timeout=60)


@pytest.mark.parametrize("routers", [1, 2])
def test_a_tenant_that_fills_a_verifier_is_refused_and_another_is_not(start, routers):
    greedy, modest, _ = start()
    with greedy.stream("abc", n=8, ignore_eos=True) as one, greedy.stream("abc", n=8, ignore_eos=True) as two:
        next(one), next(two)
        if routers == 2:
            greedy, modest, _ = start()
        with pytest.raises(OverloadedError) as refusal:
            greedy.generate("abc", max_tokens=1)
        assert refusal.value.retry_after
        assert len(modest.generate("abc", n=8, max_tokens=2).choices) == 8
        with pytest.raises(OverloadedError):
            modest.generate("abc", n=9, ignore_eos=True)


def test_one_tenants_large_prompts_are_read_one_at_a_time_beside_those_of_others(start, monkeypatch):
    greedy, modest, _ = start()
    gate, reading, encode = threading.Event(), [], PromptEncoder.encode_text

    def held(self, text, *arguments, **options):
        if text.startswith("held"):
            reading.append(text)
            assert gate.wait(60)
        return encode(self, text[:50], *arguments, **options)

    monkeypatch.setattr(PromptEncoder, "encode_text", held)
    threads = [threading.Thread(target=greedy.tokenize, args=["held" * 100_000]) for _ in range(8)]
    for thread in threads:
        thread.start()
    try:
        wait_until(lambda: reading and modest.status().members[0].running == 8)
        assert modest.tokenize("free" * 100_000) and greedy.generate("abc", max_tokens=1).token_ids
        assert len(reading) == 1
    finally:
        gate.set()
        for thread in threads:
            thread.join(60)
    assert len(reading) == 8


def test_refusals_are_counted_and_logged_with_the_callers_id(start, servers, caplog):
    caplog.set_level(logging.INFO, "foredraft_router")
    _, _, single = start()
    with single.stream("abc", ignore_eos=True) as stream:
        next(stream)
        answers = [
            post(servers, name, {"X-Request-Id": f"call-{at}"}, **body)
            for at, (name, body) in enumerate(
                [
                    ("modest", {"prompt": 5}),
                    ("wrong", {}),
                    ("single", {"prompt": "a"}),
                    ("modest", {"prompt": "a"}),
                ]
            )
        ]
    assert [one.status_code for one in answers] == [400, 401, 429, 200]
    assert [one.headers["x-request-id"] for one in answers] == ["call-0", "call-1", "call-2", "call-3"]
    assert answers[2].headers["retry-after"] == "1"
    with grpc.insecure_channel(servers.address) as channel, pytest.raises(grpc.RpcError) as refusal:
        channel.unary_unary(METHOD + "Generate")(b"", metadata=[("x-request-id", "call-4")], timeout=30)
    assert ("x-request-id", "call-4") in refusal.value.trailing_metadata()
    facts = [getattr(record, "facts", {}) for record in caplog.records]
    logged = {
        one["x_request_id"]: one["outcome"] for one in facts if {"x_request_id", "outcome"} <= one.keys()
    }
    assert list(logged.values()) == ["invalid_field", "bad_key", "tenant_limit", "ok", "bad_key"]
    total = scrape(f"{servers.url}/metrics")
    counts = [
        total("requests_total", outcome=one) for one in ("invalid_field", "bad_key", "tenant_limit", "ok")
    ]
    assert counts == [1, 2, 1, 1]


def test_a_request_without_a_usable_id_gets_ours_and_grpc_echoes_too(start, servers):
    start()
    for headers in ({}, {"X-Request-Id": "two words"}):
        answer = post(servers, "modest", headers, prompt="a", max_tokens=1)
        assert answer.json()["id"] == f"cmpl-{answer.headers['x-request-id']}"
    metadata = [("x-api-key", KEYS["modest"]), ("x-request-id", "mine")]
    with grpc.insecure_channel(servers.address) as channel:
        request = generation_pb2.GenerateRequest(text="a", stopping={"max_tokens": 1})
        _, call = generation_pb2_grpc.GenerationServiceStub(channel).Generate.with_call(request, 30, metadata)
    assert ("x-request-id", "mine") in call.trailing_metadata()


def test_metrics_name_tenants_only_to_a_caller_with_a_key(start, servers):
    greedy, modest, _ = start()
    for client in (greedy, modest):
        client.generate([5, 6, 7], max_tokens=1)

    def read(key):
        return httpx.get(f"{servers.url}/metrics", headers={"x-api-key": key}, trust_env=False)

    assert not any(name in read("").text for name in KEYS)
    assert 'foredraft_tenant_tokens_total{kind="prompt",tenant=""} 6.0' in read("").text
    assert 'foredraft_tenant_tokens_total{kind="prompt",tenant="greedy"} 3.0' in read(KEYS["modest"]).text
    assert read("wrong").status_code == 401


def test_corrupt_protobuf_is_an_invalid_argument(start, servers):
    start()
    with grpc.insecure_channel(servers.address) as channel:
        for method in ("Generate", "GenerateStream", "Tokenize", "GetModelInfo"):
            # A field that is cut short, and a string that is not UTF-8.
            for data in (b"\x0a\xff", b"\x0a\x01\xff"):
                with pytest.raises(grpc.RpcError) as refusal:
                    list(channel.unary_stream(METHOD + method)(data, 30, [("x-api-key", KEYS["modest"])]))
                error = from_rpc_error(refusal.value)
                assert (error.code, error.reason) == (grpc.StatusCode.INVALID_ARGUMENT, "CORRUPT_MESSAGE")
    assert scrape(f"{servers.url}/metrics")("requests_total", outcome="corrupt_message") == 8
