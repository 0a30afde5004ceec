"""A release that uses a platform's values, on a real control plane. Its pods are admitted, but not run."""

import json
from pathlib import Path

import pytest
import yaml

from support.chart import define
from support.control_plane import CHART
from support.processes import wait_until

pytestmark = pytest.mark.full
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
ADAPTERS = {f"sql-{number}": f"/adapters/sql-{number}" for number in range(30)}
HOSTS = {"enabled": True, "host": "llm.example", "grpcHost": "grpc.example"}
BASE = {
    "model": {"name": "/weights/large"},
    "draftModel": {"name": "acme/small"},
    "prefill": {"enabled": True},
}
PLATFORM = {
    "commonLabels": {"team": "search"},
    "model": {"volume": {"persistentVolumeClaim": {"claimName": "weights"}}},
    "lora": {"volume": {"csi": {"driver": "buckets.example"}}, "adapters": ADAPTERS},
    "tlsSecret": "routers",
    "podTlsSecret": "pods",
    "envFrom": [{"configMapRef": {"name": "proxy"}}],
    "router": {
        "serviceAccountName": "ours",
        "disruptionBudget": {"minAvailable": "50%"},
        "service": {"type": "LoadBalancer", "loadBalancerSourceRanges": ["192.0.2.0/24"]},
        "args": ["--chat-template=/template/chat.jinja"],
        "volumes": [{"name": "template", "configMap": {"name": "template"}}],
        "volumeMounts": [{"name": "template", "mountPath": "/template"}],
    },
    "verifier": {
        "serviceAccountName": "chat-gpu",
        "schedulerName": "gangs",
        "envFrom": [{"secretRef": {"name": "bucket"}}],
        "initContainers": [{"name": "warm", "image": "warm:1"}],
        "disruptionBudget": {"maxUnavailable": 0},
    },
    "drafter": {"disruptionBudget": {"enabled": False}},
    "ingress": HOSTS | {"className": "nginx", "tlsSecret": "public"},
    "gateway": HOSTS | {"parentRefs": [{"name": "public"}], "modelHeader": "X-Model", "caConfigMap": "ca"},
    "extraObjects": [
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "ours"}},
        {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": "template"},
            "data": {"chat.jinja": TEMPLATE},
        },
        "apiVersion: v1\nkind: ServiceAccount\nmetadata:\n  name: {{ .Release.Name }}-gpu",
    ],
}


class Installed:
    def __init__(self, plane, folder):
        self.plane, self.namespace, self._folder = plane, plane.new_namespace(), folder

    def upgrade(self, values, *flags):
        (file := self._folder / "values.json").write_text(json.dumps(values))
        return self.plane.helm(self.namespace, "upgrade", "chat", CHART, "--install", "-f", file, *flags)

    def listed(self, resource, **query):
        items = self.plane.call("GET", self.namespace, resource, **query)["items"]
        return {one["metadata"]["name"].removeprefix("chat-"): one for one in items}

    def pod(self, component):
        """A labelled one, once Pod Security and its service account have let it in."""
        selector = f"team=search,app.kubernetes.io/component={component}"
        return next(iter(wait_until(lambda: self.listed("pods", labelSelector=selector), 60).values()))[
            "spec"
        ]


@pytest.fixture(scope="module")
def installed(plane, tmp_path_factory):
    """Upgraded from a release without these values, which the API server refuses if a selector changes."""
    for kind, spec in yaml.safe_load(Path(__file__).with_name("gateway_schemas.yaml").read_text()).items():
        define(plane, "gateway.networking.k8s.io/v1", kind, spec)
    release = Installed(plane, tmp_path_factory.mktemp("installed"))
    release.upgrade(BASE)
    assert "HTTP is at llm.example/v1 and gRPC at grpc.example" in release.upgrade(PLATFORM, "--reuse-values")
    return release


def test_pods_are_admitted_with_the_platforms_settings(installed):
    for component in ("verifier", "prefill"):
        spec = installed.pod(component)
        assert (spec["serviceAccountName"], spec["schedulerName"]) == ("chat-gpu", "gangs")
        assert [one["name"] for one in spec["initContainers"]] == ["warm"]
        assert spec["containers"][0]["envFrom"] == [*PLATFORM["envFrom"], *PLATFORM["verifier"]["envFrom"]]
    for component in ("router", "drafter", "autoscaler", "prepare"):
        assert installed.pod(component)["containers"][0]["envFrom"] == PLATFORM["envFrom"]
    assert "envFrom" not in installed.pod("redis")["containers"][0]
    assert installed.pod("router")["containers"][0]["args"][-1] == "--chat-template=/template/chat.jinja"
    assert installed.listed("configmaps")["template"]["data"] == {"chat.jinja": TEMPLATE}


def test_the_users_account_gets_the_routers_rights_and_no_more(installed):
    def may_list(account, resource):
        token = installed.plane.token_of(installed.namespace, account)
        url = f"/api/v1/namespaces/{installed.namespace}/{resource}"
        return installed.plane.http.get(url, headers={"Authorization": f"Bearer {token}"}).is_success

    assert installed.pod("router")["serviceAccountName"] == "ours"
    assert "router" not in installed.listed("serviceaccounts")
    assert may_list("ours", "pods") and not may_list("ours", "secrets") and not may_list("chat-gpu", "pods")


def test_each_pool_has_its_own_disruption_budget(installed):
    budgets = {
        name: (one["spec"].get("minAvailable"), one["spec"].get("maxUnavailable"))
        for name, one in installed.listed("poddisruptionbudgets").items()
    }
    assert budgets == {"router": ("50%", None), "verifier": (None, 0), "prefill": (None, 1)}


def test_every_way_in_leads_to_a_port_of_the_routers_service(installed):
    service = installed.listed("services")["router"]["spec"]
    assert (service["loadBalancerSourceRanges"], service["externalTrafficPolicy"]) == (
        ["192.0.2.0/24"],
        "Local",
    )
    ports = {one["name"]: one["port"] for one in service["ports"]}
    for name, host in (("http", "llm.example"), ("grpc", "grpc.example")):
        ingress = installed.listed("ingresses")[name]["spec"]
        assert (ingress["ingressClassName"], ingress["tls"]) == (
            "nginx",
            [{"hosts": [host], "secretName": "public"}],
        )
        backend = {"service": {"name": "chat-router", "port": {"name": name}}}
        assert all(one["backend"] == backend for one in ingress["rules"][0]["http"]["paths"])
        route = installed.listed(f"{name}routes")[name]["spec"]
        assert route["hostnames"] == [ingress["rules"][0]["host"]] == [host]
        assert all(
            rule["backendRefs"] == [{"name": "chat-router", "port": ports[name]}] for rule in route["rules"]
        )
    policy = installed.listed("backendtlspolicies")["router"]["spec"]
    assert policy["validation"]["hostname"] == f"chat-router.{installed.namespace}.svc"


def test_a_new_name_adapter_and_path_replace_only_the_routers(installed):
    before = installed.listed("deployments")
    changes = {
        "model": {"servedName": "new"},
        "lora": {"adapters": {"law": "acme/law"}},
        "gateway": {"modelHeader": "", "pathPrefix": "/new"},
    }
    installed.upgrade(changes, "--reuse-values")
    after = installed.listed("deployments")
    assert [name for name in before if before[name]["spec"] != after[name]["spec"]] == ["router"]
