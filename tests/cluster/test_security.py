"""Keys, tenants, TLS and the token between pods, in a cluster of real processes."""

import asyncio
import os
import ssl

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from foredraft import AsyncClient, Client, OverloadedError, UnauthenticatedError, UnavailableError
from foredraft.errors import SetupError
from foredraft_cli.endpoints import pod_endpoints, router_endpoints
from foredraft_proto.internal import admin_pb2, drafter_pb2, member_pb2, transfer_pb2, verifier_pb2
from foredraft_proto.v1 import generation_pb2
from foredraft_router.admission.tenants import Tenants
from support.certificates import self_signed
from support.health import is_serving
from support.metrics import scrape
from support.processes import Cluster, run, wait_until
from support.rig import random_tokens

KEYS = {name: f"the-key-of-{name}-0123456789" for name in ("ada", "bob", "ops")}
FILE = f"""version = 1
tenants.ada = {{keys = ["{KEYS["ada"]}"]}}
tenants.bob = {{keys = ["{KEYS["bob"]}"], max_requests = 1}}
tenants.ops = {{keys = ["{KEYS["ops"]}"], admin = true}}
"""
POSTED = ("chat/completions", "completions", "responses", "messages", "messages/count_tokens")
PROTOS = (generation_pb2, admin_pb2, drafter_pb2, member_pb2, transfer_pb2, verifier_pb2)
METHODS = [
    f"/{service.full_name}/{method.name}"
    for module in PROTOS
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
] + ["/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"]


@pytest.fixture(scope="module")
def guarded(endless, program, tmp_path_factory):
    folder = tmp_path_factory.mktemp("secrets")
    keys, (chain, key) = folder / "keys.toml", self_signed(program("openssl"), folder, "127.0.0.1")
    keys.write_text(FILE)
    flags = (
        "--api-keys",
        keys,
        "--tls-cert",
        chain,
        "--tls-key",
        key,
        "--prefill-verifiers=1",
        "--threads=1",
    )
    with Cluster(endless, "--draft", endless, "--draft-tokens=4", *flags) as cluster:
        cluster.keys, cluster.chain = keys, chain
        cluster.client = lambda name: Client(
            cluster.address, api_key=KEYS.get(name, name), tls=chain, timeout=60
        )
        trust = ssl.create_default_context(cafile=chain)
        with httpx.Client(base_url=cluster.url, verify=trust, trust_env=False, timeout=60) as cluster.http:
            yield cluster


@pytest.mark.parametrize("key", ["", "a-wrong-key-0123456789", KEYS["ada"][:-1]])
def test_every_port_refuses_a_call_without_its_key_but_for_health_and_metrics(guarded, key):
    metadata = [("authorization", f"Bearer {key}")] if key else []
    with guarded.client("ada") as client:
        pods = client.status().members[1:]
    router = grpc.secure_channel(guarded.address, grpc.ssl_channel_credentials(guarded.chain.read_bytes()))
    # Not even a tenant's key opens a pod.
    callers = [(router, metadata)] + [
        (grpc.insecure_channel(pod.address), sent)
        for pod in pods
        for sent in (metadata, [("authorization", f"Bearer {KEYS['ops']}")])
    ]
    for channel, sent in callers:
        with channel:
            for method in METHODS:
                with pytest.raises(grpc.RpcError) as refusal:
                    list(channel.unary_stream(method)(b"", metadata=sent, timeout=30))
                assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED, method
            assert (
                health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30).status
                == 1
            )
    for headers in ({"x-api-key": key}, dict(metadata)):
        refused = [guarded.http.post(f"/v1/{route}", json={}, headers=headers) for route in POSTED]
        refused += [guarded.http.get(route, headers=headers) for route in ("/v1/models", "/v1/models/x")]
        assert {response.status_code for response in refused} == {401}
    assert [guarded.http.get(route).status_code for route in ("/health", "/metrics")] == [200, 200]
    assert all(is_serving(pod.address) and scrape(pod.metrics_url)("kv_blocks") for pod in pods)


def test_tenants_share_no_cache_and_no_earlier_answers_while_pods_work_together(guarded):
    prompt, settings = random_tokens(300), {"max_tokens": 60, "temperature": 0, "ignore_eos": True}
    with guarded.client("ada") as ada, guarded.client("bob") as bob:
        first = ada.generate(prompt, **settings)
        again, other = (one.generate(prompt, speculation="lookup", **settings) for one in (ada, bob))
        decoder = ada.status().members[1]
    assert [one.usage.cached_tokens for one in (first, again, other)] == [0, 288, 0]
    assert again.speculation.accepted > other.speculation.accepted + 20
    # The drafter's stream and a transfer both got through.
    assert first.speculation.accepted > 30
    assert scrape(decoder.metrics_url)("prefix_tokens_total", tier="peer") >= 2 * 288


def test_a_tenant_has_a_limit_of_its_own_and_pays_for_a_cancelled_stream(guarded):
    def completion_tokens():
        line = 'foredraft_tenant_tokens_total{kind="completion",tenant="bob"} '
        text = guarded.http.get("/metrics", headers={"x-api-key": KEYS["ops"]}).text
        return float(text.partition(line)[2].partition("\n")[0] or 0)

    before = completion_tokens()
    with guarded.client("ada") as ada, guarded.client("bob") as bob:
        with bob.stream("abc", ignore_eos=True) as stream:
            received = sum(len(next(stream).token_ids) for _ in range(20))
            with pytest.raises(OverloadedError, match="the tenant bob"):
                bob.generate("abc", max_tokens=1)
            assert ada.generate("abc", max_tokens=1).token_ids
        wait_until(lambda: completion_tokens() >= before + received)
        assert bob.generate("abc", max_tokens=1).token_ids


def test_every_client_can_send_a_key_over_tls_and_none_gets_in_without_tls(guarded):
    async def ask():
        async with AsyncClient(guarded.address, api_key=KEYS["ada"], tls=guarded.chain) as client:
            return await client.generate("abc", max_tokens=1)

    assert asyncio.run(ask()).token_ids
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    assert guarded.http.post("/v1/messages", json=body, headers={"x-api-key": KEYS["ada"]}).status_code == 200
    with Client(guarded.address, api_key=KEYS["ada"]) as plain, pytest.raises(UnavailableError):
        plain.status()

    def switch(name):
        environment = os.environ | {"FOREDRAFT_API_KEY": KEYS[name], "FOREDRAFT_TLS": str(guarded.chain)}
        return run("switch", "redis", "on", "--address", guarded.address, env=environment)

    assert "admin = true" in switch("ada").stderr
    assert switch("ops").stdout == "redis is on\n"
    assert not any(key in guarded.output for key in KEYS.values())


def test_keys_change_without_a_restart_and_a_broken_file_changes_nothing(guarded):
    def is_let_in(key):
        with guarded.client(key) as client:
            try:
                return client.status().ready
            except UnauthenticatedError:
                return False

    new = "a-newer-key-0123456789"
    try:
        guarded.keys.write_bytes(
            b"\xef\xbb\xbf" + FILE.replace(KEYS["ada"], new).replace("\n", "\r\n").encode()
        )
        wait_until(lambda: is_let_in(new))
        assert not is_let_in("ada")
        guarded.keys.write_text("version =")
        wait_until(lambda: is_let_in(new) and "keeping the earlier API keys" in guarded.output)
    finally:
        guarded.keys.write_text(FILE)
        wait_until(lambda: is_let_in("ada"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (FILE.replace("version = 1", "version = 2"), "version"),
        (FILE.replace("max_requests", "max_request"), "tenants.bob.max_request"),
        (FILE.replace(KEYS["bob"], "short-secret"), "at least 16 characters"),
        (FILE.replace(KEYS["bob"], KEYS["ada"]), "ada and bob share a key"),
    ],
    ids=range(4),
)
def test_a_bad_file_of_keys_is_explained_without_its_keys(tmp_path, content, cause):
    (tmp_path / "keys").write_text(content)
    with pytest.raises(SetupError, match=cause) as refusal:
        Tenants(tmp_path / "keys")
    assert not any(key in str(refusal.value) for key in (*KEYS.values(), "short-secret"))


def test_credentials_take_the_place_of_insecure(monkeypatch, tmp_path):
    def allowed():
        routers = (router_endpoints("0.0.0.0", (0, 0), False, keys, None, None) for keys in (None, tmp_path))
        return [endpoints[0].insecure for endpoints in (*routers, pod_endpoints("0.0.0.0", (0, 0), False))]

    assert allowed() == [False, True, False]
    monkeypatch.setenv("FOREDRAFT_POD_TOKEN", "0123456789abcdef")
    assert allowed() == [False, True, True]
