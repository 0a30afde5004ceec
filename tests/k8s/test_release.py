"""A release's life on a real control plane, with each pod a real process."""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from foredraft import Client, UnauthenticatedError
from foredraft_proto.internal import member_pb2, member_pb2_grpc
from support.certificates import SECRET_FILES, Authority, self_signed
from support.control_plane import CHART
from support.processes import Role
from support.release import POD_FLAGS, Load, Release, paced
from support.rig import Rig

PROMPT, RULES = [5, 6, 7], {"temperature": 1, "seed": 11}
SUFFIXES = {"counter": ["_total"], "histogram": ["_bucket", "_sum", "_count"], "gauge": [""]}
pytestmark = pytest.mark.timeout(900)


def ask(client, tokens=24):
    return client.generate(PROMPT, max_tokens=tokens, ignore_eos=True, **RULES)


def plain(folder, tokens=24):
    return Rig(folder, k=0).generate(PROMPT, tokens, **RULES).tokens


def publish(models, source, commit):
    """Moves the branch `main` of acme/tiny, in a Hugging Face cache that pods read offline."""
    repository = models / "hub/models--acme--tiny"
    shutil.copytree(models / source, repository / "snapshots" / commit)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs/main").write_text(commit)


def assert_monitored_metrics_exist(release):
    served = set()
    for component in ("router", "verifier", "drafter"):
        text = httpx.get(f"http://{release.pods(component)[0].host}:8000/metrics", trust_env=False).text
        for family in text_string_to_metric_families(text):
            served |= {family.name + suffix for suffix in SUFFIXES[family.type]}
    for file in ("alerts", "panels", "keda"):
        queried = set(re.findall(r"foredraft_\w+", (CHART / f"monitoring/{file}.yaml").read_text()))
        assert queried and queried <= served


def assert_keeps_to_loopback(kubelet):
    started = [*kubelet.plane.processes.values(), *(pod.popen for pod in kubelet.selected({}) if pod.ready)]
    sockets = [one for process in started for one in psutil.Process(process.pid).net_connections()]
    hosts = {end.ip.removeprefix("::ffff:") for one in sockets for end in (one.laddr, one.raddr) if end}
    assert hosts and all(host.startswith("127.") for host in hosts)


def assert_refuses_strangers(release):
    with release.client(api_key="") as stranger, pytest.raises(UnauthenticatedError):
        ask(stranger)
    assert_verifiers_need_the_token(release)


def assert_verifiers_need_the_token(release):
    (verifier,) = release.pods("verifier")
    with grpc.insecure_channel(f"{verifier.host}:{verifier.port('grpc')}") as channel:
        with pytest.raises(grpc.RpcError) as refusal:
            member_pb2_grpc.MemberServiceStub(channel).Describe(member_pb2.DescribeRequest(), timeout=30)
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


def leftovers(release):
    plane, found = release.kubelet.plane, []
    groups = [
        f"/apis/{one['preferredVersion']['groupVersion']}" for one in plane.http.get("/apis").json()["groups"]
    ]
    for group in ("/api/v1", *groups):
        for kind in plane.http.get(group).json()["resources"]:
            if kind["namespaced"] and "list" in kind["verbs"] and kind["name"] != "events":
                listed = plane.http.get(
                    f"{group}/namespaces/{release.kubelet.namespace}/{kind['name']}"
                ).json()
                found += [f"{kind['name']}/{item['metadata']['name']}" for item in listed["items"]]
    return found


@pytest.mark.full
def test_install_upgrade_under_load_and_uninstall(release, kubelet, models):
    publish(models, "first", "a" * 40)
    notes = release.apply(
        model={"name": "acme/tiny"},
        draftModel={"name": "/models/first"},
        verifier={"env": paced(0.02), "args": [*POD_FLAGS, "--draft-tokens=2"]},
    )
    assert "port-forward service/chat-router" in notes and "get secret chat-api-key" in notes
    release.settle()
    assert_refuses_strangers(release)
    with release.client() as client:
        release.wait(lambda: ask(client).speculation.accepted > 8)
        assert "Phase:          Succeeded" in release.helm("test")
        # It reads 0 for a moment whenever Redis is a second late.
        release.wait(lambda: release.metrics(release.pods("verifier")[0])("redis_up") == 1, 60)
        assert_monitored_metrics_exist(release)
        assert_keeps_to_loopback(kubelet)
        key = {"x-api-key": release.api_key}
        listing = httpx.get(f"http://{release.host}:8000/v1/models", headers=key, trust_env=False)
        assert (listing.json()["data"][0]["id"], listing.headers["connection"]) == ("acme/tiny", "close")

        publish(models, "second", "b" * 40)
        old = [release.pods(component)[0] for component in ("router", "verifier", "drafter")]
        secrets = release.get("secrets/chat-secrets")["data"]
        with Load(partial(ask, client)) as load:
            stream = client.stream(PROMPT, max_tokens=60_000, ignore_eos=True, **RULES)
            received = list(next(stream).token_ids)
            release.apply(drainSeconds=500)
            while not (old[1].ended and old[2].ended and '"draining"' in old[0].output):
                received += next(stream).token_ids
            # The router has had its SIGTERM, and stays for this stream alone.
            for _ in range(50):
                received += next(stream).token_ids
            assert not old[0].ended
            stream.close()
            release.settle()
            count = len(load.answers)
            release.wait(lambda: len(load.answers) > count + 2)
    assert [pod.exit_codes for pod in old] == [[0]] * 3
    # The new pods kept to the commit, though the branch had moved.
    assert {tuple(answer.token_ids) for answer in load.answers} == {tuple(plain(models / "first"))}
    assert received[:500] == plain(models / "first", min(500, len(received)))
    assert release.get("secrets/chat-secrets")["data"] == secrets
    assert release.api_key == key["x-api-key"]

    release.helm("uninstall")
    release.wait(lambda: all(pod.ended for pod in kubelet.selected({})))
    release.wait(lambda: leftovers(release) == ["serviceaccounts/default"], 60)


@pytest.mark.full
def test_a_change_of_model_and_its_rollback_need_no_spare_gpu_and_fail_no_request(release, kubelet, models):
    kubelet.gpus = 2
    release.apply(
        verifier={"replicas": 2, "env": paced(0.02)},
        draftModel={"name": "/models/first"},
        drafter={"device": "cpu"},
    )
    release.settle()
    with release.client() as client, Load(partial(ask, client, 60)) as load:
        release.apply(model={"name": "/models/second"}, draftModel={"name": "/models/second"})
        release.settle()
        assert ask(client).model == "/models/second"
        release.helm("rollback")
        release.settle()
        assert ask(client).model == "/models/first"
    assert {(answer.model, *answer.token_ids) for answer in load.answers} == {
        (f"/models/{name}", *plain(models / name, 60)) for name in ("first", "second")
    }


@pytest.mark.full
def test_two_releases_do_not_meet_and_one_clients_load_spreads_over_new_routers(release, kubelet, tmp_path):
    other = Release(kubelet, "other", tmp_path)
    for one in (release, other):
        one.apply(verifier={"env": paced(0.02)})
    for one in (release, other):
        one.settle()
        with one.client() as client:
            hosts = [member.address.partition(":")[0] for member in client.status().members]
        assert hosts == [one.pods("router")[0].host, one.pods("verifier")[0].host]
    assert release.get("secrets/chat-secrets")["data"] != other.get("secrets/other-secrets")["data"]
    assert release.api_key != other.api_key
    other.helm("uninstall")

    with release.client() as client, Load(partial(ask, client, 4)), ThreadPoolExecutor(1) as pool:
        # It outlasts the connection's age several times.
        long = pool.submit(ask, client, 300)
        release.apply(router={"replicas": 3})
        release.settle()
        routers = release.pods("router")
        release.wait(lambda: all(release.metrics(one)("requests_total", outcome="ok") > 5 for one in routers))
        assert len(routers) == 3 and len(long.result(240).token_ids) == 300


@pytest.mark.full
def test_keys_and_a_certificate_from_secrets_guard_a_release(release, kubelet, program, tmp_path):
    notes = release.apply(
        apiKeysSecret="keys",
        tlsSecret="tls",
        draftModel={"name": "/models/first"},
        verifier={"maxReplicas": 1, "args": [*POD_FLAGS, "--draft-tokens=2"]},
        drafter={"maxReplicas": 1},
        autoscaling={
            "mode": "builtin",
            "scaleDownSeconds": 4,
            "args": ["--window-seconds=4", "--loading-seconds=4"],
        },
    )
    assert "https://localhost:8000" in notes and "Bearer $FOREDRAFT_API_KEY" in notes
    service = f"chat-router.{kubelet.namespace}.svc"
    release.wait(lambda: service in kubelet.service_hosts)
    chain, key = self_signed(program("openssl"), tmp_path, release.host)
    api_key = "the-key-of-ada-0123456789"
    secrets = {
        "keys": {"api-keys.toml": f'version = 1\ntenants.ada.keys = ["{api_key}"]', "test-key": api_key},
        "tls": {"tls.crt": chain.read_text(), "ca.crt": chain.read_text(), "tls.key": key.read_text()},
    }
    for name, data in secrets.items():
        kubelet.plane.call(
            "POST", kubelet.namespace, "secrets", {"metadata": {"name": name}, "stringData": data}
        )
    release.settle()
    # The autoscaler acts only on reports, for which it needs the pods' token.
    release.wait(lambda: not release.pods("drafter"))
    address = f"{release.host}:50051"
    with Client(address, api_key=api_key, tls=chain, timeout=240) as client:
        release.wait(lambda: ask(client).speculation.accepted > 8)
    with Client(address, tls=chain) as stranger, pytest.raises(UnauthenticatedError):
        ask(stranger)
    assert_verifiers_need_the_token(release)
    assert "Phase:          Succeeded" in release.helm("test")


@pytest.mark.full
def test_credentials_are_turned_on_under_load_and_fail_no_request(release):
    release.apply(insecure=True, verifier={"env": paced(0.02)})
    release.settle()
    api_key = "the-key-of-ada-0123456789"
    data = {"api-keys.toml": f'version = 1\ntenants.ada.keys = ["{api_key}"]'}
    secret = {"metadata": {"name": "keys"}, "stringData": data}
    release.kubelet.plane.call("POST", release.kubelet.namespace, "secrets", secret)
    with release.client(api_key="") as stranger:
        assert len(ask(stranger).token_ids) == 24
    with release.client(api_key) as client, Load(partial(ask, client)) as load:
        release.apply(insecure=False, apiKeysSecret="keys")
        release.settle()
        count = len(load.answers)
        release.wait(lambda: len(load.answers) > count + 2)
    assert_refuses_strangers(release)


@pytest.mark.full
def test_a_renamed_release_serves_from_a_volume_under_its_own_accounts(kubelet, models, tmp_path):
    release = Release(kubelet, "chat-large", tmp_path, helm_name="chat")
    release.apply(
        nameOverride="large",
        model={
            "name": "/weights/first",
            "servedName": "old",
            "volume": {"persistentVolumeClaim": {"claimName": "models"}},
            "cache": None,
        },
        router={"serviceAccountName": "ours"},
        verifier={"maxReplicas": 1},
        # Only the autoscaler can take this pool from its first pod to none.
        draftModel={"name": "/weights/first"},
        autoscaling={
            "mode": "builtin",
            "serviceAccountName": "ours",
            "scaleDownSeconds": 4,
            "args": ["--window-seconds=4", "--loading-seconds=4"],
        },
        extraObjects=[{"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "ours"}}],
    )
    release.settle()
    release.wait(lambda: not release.pods("drafter"))
    verifiers = release.pods("verifier")
    with release.client() as client:
        assert ask(client).model == "old"
        release.apply(model={"servedName": "new"})
        release.settle()
        answer = ask(client)
    assert (answer.model, list(answer.token_ids)) == ("new", plain(models / "first"))
    assert release.pods("verifier") == verifiers


@pytest.mark.full
def test_pods_with_a_certificate_serve_and_scale_and_refuse_a_pod_without_it(
    release, kubelet, models, program, tmp_path
):
    files = Authority(program("openssl"), tmp_path).issue(tmp_path / "secret")
    secret = {
        "metadata": {"name": "pods"},
        "stringData": {one: (files / one).read_text() for one in SECRET_FILES},
    }
    kubelet.plane.call("POST", kubelet.namespace, "secrets", secret)
    release.apply(
        podTlsSecret="pods",
        # Without the token, the certificate alone keeps others out.
        insecure=True,
        draftModel={"name": "/models/first"},
        verifier={"maxReplicas": 1, "args": [*POD_FLAGS, "--draft-tokens=2"]},
        drafter={"maxReplicas": 1},
        autoscaling={
            "mode": "builtin",
            "scaleDownSeconds": 4,
            "args": ["--window-seconds=4", "--loading-seconds=4"],
        },
    )
    release.settle()
    # The autoscaler acts only on reports, for which it needs the certificate.
    release.wait(lambda: not release.pods("drafter"))
    with release.client(api_key="") as client:
        release.wait(lambda: ask(client).speculation.accepted > 8)
        assert list(ask(client).token_ids) == plain(models / "first")
    (verifier,) = release.pods("verifier")
    flags = ("--port=0", "--http-port=0", f"--verifier={verifier.host}:{verifier.port('grpc')}")
    for environment, admitted in (({}, False), ({"FOREDRAFT_POD_TLS": str(files)}, True)):
        with (
            Role("router", models / "first", *flags, env=os.environ | environment) as router,
            Client(router.address) as client,
        ):
            assert client.status().ready == admitted
