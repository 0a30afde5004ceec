"""Discovery, leader election and permissions, against a real API server. No pod runs here."""

import asyncio
import logging
import socket
from types import SimpleNamespace

import pytest
from kubernetes import client
from kubernetes.config import incluster_config

from foredraft.errors import SetupError
from foredraft_router.kubernetes import autoscaler, leader, write_once
from foredraft_router.kubernetes.api import Api, ApiError
from foredraft_router.kubernetes.directory import PodDirectory
from foredraft_router.kubernetes.leader import LeaderElector
from foredraft_router.kubernetes.pods import PodWatch
from foredraft_router.scaling import Bounds, Decision, Pool, ScalingSettings
from support.control_plane import CHART, bare_environment, write_kubeconfig
from support.processes import run, wait_until

SELECTOR = "app.kubernetes.io/instance=chat"


def new_namespace(plane):
    """Without a security level, so that a Pod takes few lines."""
    name = plane.call("POST", "", "namespaces", {"metadata": {"generateName": "test-"}})["metadata"]["name"]
    wait_until(lambda: plane.call("GET", name, "serviceaccounts")["items"])
    return name


@pytest.fixture
def namespace(plane):
    return new_namespace(plane)


def connect(plane, namespace, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(plane.kubeconfig))
    # A proxy for downloads, which no call may use.
    monkeypatch.setenv("HTTPS_PROXY", f"socks5://{plane.host}:{plane.port}")
    return Api(namespace)


@pytest.fixture
def api(plane, namespace, monkeypatch):
    return connect(plane, namespace, monkeypatch)


def add_pod(api, number, component="verifier", release="chat", deployment="new", phase="Running"):
    labels = {
        "app.kubernetes.io/instance": release,
        "app.kubernetes.io/component": component,
        "foredraft/deployment": deployment,
    }
    container = {"name": "main", "image": "none", "ports": [{"name": "grpc", "containerPort": 7}]}
    pod = {"metadata": {"name": f"p{number}", "labels": labels}, "spec": {"containers": [container]}}
    api.call(api.core.create_namespaced_pod, body=pod)
    status = {
        "phase": phase,
        "podIP": f"127.0.0.{number}",
        "conditions": [{"type": "Ready", "status": "True"}],
    }
    api.patch(api.core.patch_namespaced_pod_status, f"p{number}", {"status": status})


def listed(directory):
    return {
        int(listing.address.removeprefix("127.0.0.").removesuffix(":7"))
        for listing in asyncio.run(directory.read())
    }


def test_only_running_pods_of_the_release_and_its_model_are_listed(api, plane):
    add_pod(api, 2)
    with PodWatch(api, SELECTOR) as watch:
        directory = PodDirectory(watch, "new")
        assert listed(directory) == {2}
        add_pod(api, 3, release="other")
        add_pod(api, 4, deployment="old")
        add_pod(api, 5, "router")
        add_pod(api, 6, phase="Failed")
        add_pod(api, 7, "drafter")
        add_pod(api, 8, "prefill")
        plane.call("DELETE", api.namespace, "pods/p2")
        wait_until(lambda: listed(directory) == {7, 8})


def test_a_new_model_has_its_turn_once_half_of_the_verifiers_hold_it(api):
    for number, deployment in enumerate(("old", "old", "new"), 2):
        add_pod(api, number, deployment=deployment)
    add_pod(api, 5, "drafter")
    with PodWatch(api, SELECTOR) as watch:
        assert not PodDirectory(watch, "new").has_half_the_verifiers()
        add_pod(api, 6)
        wait_until(PodDirectory(watch, "new").has_half_the_verifiers)


@pytest.mark.full
def test_discovery_survives_a_restart_of_the_api_server(api, plane):
    add_pod(api, 2)
    with PodWatch(api, SELECTOR) as watch:
        directory = PodDirectory(watch, "new")
        plane.stop("kube-apiserver")
        try:
            wait_until(lambda: not watch.is_current)
            assert listed(directory) == {2}
        finally:
            plane.start_api_server()
        add_pod(api, 3)
        wait_until(lambda: listed(directory) == {2, 3} and watch.is_current)


@pytest.mark.full
def test_discovery_survives_an_expired_watch(api, plane, monkeypatch, caplog):
    plane.stop("kube-apiserver")
    plane.start_api_server()
    caplog.set_level(logging.INFO)
    # A restarted API server's history starts after version 1, so the first watch is refused as too old.
    versions, real_watch = iter(["1"]), api.watch
    monkeypatch.setattr(
        api, "watch", lambda method, version, **query: real_watch(method, next(versions, version), **query)
    )
    with PodWatch(api, SELECTOR) as watch:
        wait_until(lambda: "has expired" in caplog.text and "watching pods again" in caplog.text)
        add_pod(api, 2)
        wait_until(lambda: listed(PodDirectory(watch, "new")) == {2})


def test_one_candidate_leads_until_it_resigns_or_falls_silent(api, plane, monkeypatch):
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(leader, "time", SimpleNamespace(monotonic=lambda: clock.now))
    plane.call("POST", api.namespace, "leases", {"metadata": {"name": "lead"}})
    first, second = (LeaderElector(api, "lead", name, 3) for name in ("first", "second"))
    assert first.campaign()
    for _ in range(8):
        clock.now += 0.5
        first.campaign()
        assert not second.campaign()
    clock.now += 3.5
    assert second.campaign()
    assert not first.leads and not first.campaign()
    second.resign()
    assert not second.leads
    assert "holderIdentity" not in plane.call("GET", api.namespace, "leases/lead")["spec"]
    assert first.campaign()


def test_a_value_is_written_once_and_the_slower_of_two_writers_fails(api, plane):
    for kind in ("configmaps", "secrets"):
        plane.call("POST", api.namespace, kind, {"metadata": {"name": "kept"}})
    with pytest.raises(ApiError, match="refused: Operation cannot be fulfilled"):
        write_once.pin(
            api, "kept", "commit", lambda: write_once.pin(api, "kept", "commit", lambda: "a") + "b"
        )
    assert write_once.pin(api, "kept", "commit", lambda: "c") == "a"
    stored = []
    for _ in range(2):
        write_once.make_api_key(api, "kept")
        stored.append(plane.call("GET", api.namespace, "secrets/kept")["data"])
    assert stored[0] == stored[1] and stored[0].keys() == {"api-key", "api-keys.toml"}


@pytest.fixture(scope="module")
def installed(plane):
    """A namespace that holds the release `chat`, and whose quota admits no further pod."""
    namespace = new_namespace(plane)
    plane.helm(namespace, "install", "chat", CHART, "--set=model.name=acme/large")
    wait_until(lambda: plane.call("GET", namespace, "deployments/chat-verifier")["status"].get("replicas"))
    quota = {"hard": {"pods": "0"}}
    plane.call("POST", namespace, "resourcequotas", {"metadata": {"name": "full"}, "spec": quota})
    plane.call("PATCH", namespace, "resourcequotas/full/status", {"status": quota | {"used": {"pods": "0"}}})
    trial = {"metadata": {"name": "trial"}, "spec": {"containers": [{"name": "main", "image": "none"}]}}
    url = f"/api/v1/namespaces/{namespace}/pods?dryRun=All"
    wait_until(lambda: "exceeded quota" in plane.http.post(url, json=trial).text)
    return namespace


@pytest.fixture
def scaler(plane, installed, monkeypatch):
    """Three verifiers are wanted, and one exists. The policy is a double that asks for `wanted`."""
    api = connect(plane, installed, monkeypatch)
    plane.call("PATCH", installed, "deployments/chat-verifier/scale", {"spec": {"replicas": 3}})
    rig = SimpleNamespace(api=api, now=0.0, wanted=3, seen=[])

    class Policy:
        def __init__(self, settings):
            pass

        def decide(self, now, pools):
            rig.seen.append((self, pools[Pool.VERIFIER]))
            return {Pool.VERIFIER: Decision(rig.wanted, "Because.", {pod.name: 1 for pod in watch.pods})}

    monkeypatch.setattr(autoscaler, "Policy", Policy)
    monkeypatch.setattr(autoscaler, "time", SimpleNamespace(monotonic=lambda: rig.now))
    with PodWatch(api, SELECTOR) as watch:
        real = autoscaler.Autoscaler(api, watch, "chat", "test", ScalingSettings(verifiers=Bounds(1, 4)))
        rig.round = lambda: asyncio.run(real._round())
        yield rig


def refuse(monkeypatch, api, refused):
    allowed = api.call

    def call(method, *arguments, **named):
        if method.__name__ == refused:
            raise ApiError("not now", 403)
        return allowed(method, *arguments, **named)

    monkeypatch.setattr(api, "call", call)


def test_pods_that_a_quota_refuses_count_as_pending(scaler):
    scaler.round()
    ((_, state),) = scaler.seen
    assert (state.desired, state.pending) == (3, 3)


def test_a_pool_shrinks_though_its_pods_may_not_be_patched(scaler, plane, installed, monkeypatch, caplog):
    refuse(monkeypatch, scaler.api, "patch_namespaced_pod")
    scaler.wanted = 1
    scaler.round()
    assert plane.call("GET", installed, "deployments/chat-verifier/scale")["spec"]["replicas"] == 1
    assert "out of turn" in caplog.text
    (event,) = plane.call("GET", installed, "events", fieldSelector="reason=ScaledDown")["items"]
    assert (event["involvedObject"]["name"], event["message"]) == ("chat-verifier", "Because.")


def test_the_policy_remembers_across_a_failed_call_but_not_across_a_long_gap(scaler):
    scaler.round()
    with pytest.MonkeyPatch.context() as briefly, pytest.raises(ApiError):
        refuse(briefly, scaler.api, "read_namespaced_lease")
        scaler.round()
    for scaler.now in (6, 60):
        scaler.round()
    first, second, third = (policy for policy, _ in scaler.seen)
    assert first is second is not third


def test_each_account_may_do_only_its_own_work(plane, namespace, monkeypatch, tmp_path):
    for name in ("chat", "other"):
        plane.helm(namespace, "install", name, CHART, "--set=model.name=acme/large")
    # As in a pod: a token and a certificate in files, and the server's address in the environment.
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", plane.host)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(plane.port))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(plane.authority))
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    kinds = (
        "secrets/{}-secrets",
        "secrets/{}-api-key",
        "deployments/{}-verifier/scale",
        "leases/{}-autoscaler",
        "deployments/{}-verifier",
    )
    paths = ["pods", *(kind.format(name) for kind in kinds for name in ("chat", "other"))]

    def readable(account):
        (tmp_path / "token").write_text(plane.token_of(namespace, f"chat-{account}"))
        api = Api(namespace)
        apps = client.AppsV1Api(api.client)
        methods = {
            "pods": api.core.list_namespaced_pod,
            "secrets": api.core.read_namespaced_secret,
            "leases": client.CoordinationV1Api(api.client).read_namespaced_lease,
            "deployments": apps.read_namespaced_deployment,
            "scale": apps.read_namespaced_deployment_scale,
        }
        for path in paths:
            parts = path.split("/")
            try:
                api.call(methods["scale" if path.endswith("/scale") else parts[0]], *parts[1:2])
                yield path
            except ApiError as error:
                assert error.status == 403

    assert list(readable("router")) == ["pods"]
    assert list(readable("prepare")) == ["secrets/chat-secrets", "secrets/chat-api-key"]
    assert list(readable("autoscaler")) == [
        "pods",
        "deployments/chat-verifier/scale",
        "leases/chat-autoscaler",
    ]


@pytest.mark.full
def test_a_missing_permission_or_account_is_explained(plane, namespace, target, tmp_path):
    def refusal(*flags, **variables):
        environment = bare_environment(tmp_path) | {"KUBECONFIG": ""} | variables
        return run(
            "router", target, "--port=0", "--http-port=0", f"--pods={SELECTOR}", *flags, env=environment
        ).stderr

    powerless = plane.kubeconfig_for(plane.token_of(namespace, "default"), tmp_path / "kubeconfig")
    assert "--deployment NAME" in refusal()
    assert "needs a pod's service account, or KUBECONFIG" in refusal("--deployment=a")
    assert 'cannot list resource "pods"' in refusal("--deployment=a", KUBECONFIG=str(powerless))


def test_a_bad_selector_is_refused_at_once(api):
    with pytest.raises(SetupError, match="the Kubernetes API refused"), PodWatch(api, "a in"):
        pass


def test_a_refusal_gives_the_servers_own_words(plane, namespace, monkeypatch, tmp_path):
    powerless = plane.kubeconfig_for(plane.token_of(namespace, "default"), tmp_path / "kubeconfig")
    monkeypatch.setenv("KUBECONFIG", str(powerless))
    api = Api(namespace)
    with pytest.raises(ApiError, match=r'refused: pods is forbidden: .* cannot list resource "pods"'):
        api.call(api.core.list_namespaced_pod)
    with pytest.raises(ApiError, match=r'refused: pods is forbidden: .* cannot watch resource "pods"'):
        next(api.watch(api.core.list_namespaced_pod, "1"))


def test_a_silent_server_holds_no_call_beyond_its_deadline(plane, monkeypatch, tmp_path):
    monkeypatch.setattr("foredraft_router.kubernetes.api._CALL_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        monkeypatch.setenv(
            "KUBECONFIG", str(write_kubeconfig(tmp_path / "config", url, plane.authority, "none"))
        )
        api = Api("default")
        with pytest.raises(ApiError, match=r"does not answer: .*timed out"):
            api.call(api.core.list_namespaced_pod)
        monkeypatch.setattr("foredraft_router.kubernetes.api._WATCH_SECONDS", 0)
        with pytest.raises(ApiError, match=r"does not answer: .*timed out"):
            next(api.watch(api.core.list_namespaced_pod, "1"))
