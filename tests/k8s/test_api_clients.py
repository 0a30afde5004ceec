"""Discovery, leader election and permissions, against a real API server. No pod runs here."""

import asyncio
import logging
import time
from types import SimpleNamespace

import pytest
from kubernetes.config import incluster_config

from foredraft.errors import SetupError
from foredraft_router.kubernetes import autoscaler
from foredraft_router.kubernetes.api import Api, ApiError
from foredraft_router.kubernetes.directory import PodDirectory
from foredraft_router.kubernetes.leader import LeaderElector
from foredraft_router.kubernetes.pods import PodWatch
from foredraft_router.scaling import Bounds, Decision, Pool, ScalingSettings
from support.control_plane import CHART, bare_environment
from support.processes import run, wait_until

SELECTOR = "app.kubernetes.io/instance=chat"


@pytest.fixture
def namespace(plane):
    """Without a security level, so that a Pod takes few lines."""
    name = plane.call("POST", "", "namespaces", {"metadata": {"generateName": "test-"}})["metadata"]["name"]
    wait_until(lambda: plane.call("GET", name, "serviceaccounts")["items"])
    return name


@pytest.fixture
def api(plane, namespace, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(plane.kubeconfig))
    return Api(namespace)


def add_pod(api, number, component="verifier", release="chat", deployment="new", phase="Running"):
    labels = {
        "app.kubernetes.io/instance": release,
        "app.kubernetes.io/component": component,
        "foredraft/deployment": deployment,
    }
    container = {"name": "main", "image": "none", "ports": [{"name": "grpc", "containerPort": 7}]}
    api.create(
        "pods", {"metadata": {"name": f"p{number}", "labels": labels}, "spec": {"containers": [container]}}
    )
    status = {
        "phase": phase,
        "podIP": f"127.0.0.{number}",
        "conditions": [{"type": "Ready", "status": "True"}],
    }
    api.patch(f"pods/p{number}/status", {"status": status})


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


def test_discovery_survives_an_expired_watch(api, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    # The API server's history starts after version 1, so the first watch is refused as too old.
    versions, real_watch = iter(["1"]), api.watch
    monkeypatch.setattr(
        api, "watch", lambda path, version, **query: real_watch(path, next(versions, version), **query)
    )
    with PodWatch(api, SELECTOR) as watch:
        wait_until(lambda: "has expired" in caplog.text and "watching pods again" in caplog.text)
        add_pod(api, 2)
        wait_until(lambda: listed(PodDirectory(watch, "new")) == {2})


def test_one_candidate_leads_until_it_resigns_or_falls_silent(api):
    api.create("leases", {"metadata": {"name": "lead"}})
    first, second = (LeaderElector(api, "lead", name, 3) for name in ("first", "second"))
    wait_until(first.campaign)
    for _ in range(8):
        time.sleep(0.5)
        first.campaign()
        assert not second.campaign()
    wait_until(second.campaign)
    assert not first.leads and not first.campaign()
    second.resign()
    assert not second.leads and "holderIdentity" not in api.get("leases/lead")["spec"]
    wait_until(first.campaign)


@pytest.fixture
def scaler(api, plane, monkeypatch):
    """Three verifiers are wanted, and one exists. The policy is a double that asks for `wanted`."""
    plane.helm(api.namespace, "install", "chat", CHART, "--set=model.name=acme/large")
    wait_until(lambda: api.get("deployments/chat-verifier")["status"].get("replicas"))
    api.create("resourcequotas", {"metadata": {"name": "full"}, "spec": {"hard": {"pods": "0"}}})
    api.patch("resourcequotas/full/status", {"status": {"hard": {"pods": "0"}, "used": {"pods": "0"}}})
    trial = {"metadata": {"name": "trial"}, "spec": {"containers": [{"name": "main", "image": "none"}]}}
    url = f"/api/v1/namespaces/{api.namespace}/pods?dryRun=All"
    wait_until(lambda: "exceeded quota" in plane.http.post(url, json=trial).text)
    api.patch("deployments/chat-verifier/scale", {"spec": {"replicas": 3}})
    rig = SimpleNamespace(now=0.0, wanted=3, seen=[])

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


def refuse(monkeypatch, api, method, resource):
    allowed = getattr(api, method)

    def call(path, *arguments, **named):
        if path.startswith(resource):
            raise ApiError("not now", 403)
        return allowed(path, *arguments, **named)

    monkeypatch.setattr(api, method, call)


def test_pods_that_a_quota_refuses_count_as_pending(scaler):
    scaler.round()
    ((_, state),) = scaler.seen
    assert (state.desired, state.pending) == (3, 3)


def test_a_pool_shrinks_though_its_pods_may_not_be_patched(scaler, api, monkeypatch, caplog):
    refuse(monkeypatch, api, "patch", "pods")
    scaler.wanted = 1
    scaler.round()
    assert api.get("deployments/chat-verifier/scale")["spec"]["replicas"] == 1
    assert "out of turn" in caplog.text


def test_the_policy_remembers_across_a_failed_call_but_not_across_a_long_gap(scaler, api):
    scaler.round()
    with pytest.MonkeyPatch.context() as briefly, pytest.raises(ApiError):
        refuse(briefly, api, "get", "leases")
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
        for path in paths:
            try:
                api.get(path)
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
