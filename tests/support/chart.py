"""Reads what the chart renders."""

import functools

import typer

from foredraft_cli.main import app
from support.processes import wait_until

MODEL = "model.name=acme/large"
EVERYTHING = (
    *(MODEL, "draftModel.name=acme/small", "prefill.enabled=true"),
    *(f"monitoring.{part}=true" for part in ("serviceMonitor", "alerts", "dashboard")),
)
INGRESS = "ingress.enabled=true,ingress.host=llm.example"
GATEWAY = "gateway.enabled=true,gateway.host=llm.example,gateway.parentRefs[0].name=public"


def pod_of(workload):
    return workload if workload["kind"] == "Pod" else workload["spec"]["template"]


def pods_of(objects):
    return [pod_of(one) for one in objects.values() if one["kind"] in ("Deployment", "Job", "Pod")]


def container_of(objects, name):
    return pod_of(objects["Deployment", name])["spec"]["containers"][0]


def flags_of(container):
    return dict(one.split("=", 1) for one in container["args"] if "=" in one)


@functools.cache
def commands():
    return typer.main.get_command(app).commands


def parse(arguments):
    _, name, *rest = arguments
    return commands()[name].make_context(name, rest).params


def plural_of(kind):
    return f"{kind.lower()}s".replace("cys", "cies").replace("sss", "sses")


def define(plane, api_version, kind, spec=None):
    """Stands in for an operator's definition. Without a schema for its `spec`, it takes anything."""
    (group, version), plural = api_version.split("/"), plural_of(kind)
    fields = {"properties": {"spec": spec}} if spec else {"x-kubernetes-preserve-unknown-fields": True}
    schema = {"openAPIV3Schema": {"type": "object"} | fields}
    definition = {
        # A group under k8s.io needs this.
        "metadata": {
            "name": f"{plural}.{group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved"},
        },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }
    answer = plane.http.post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", json=definition)
    assert answer.status_code in (201, 409), answer.text
    wait_until(lambda: plane.http.get(f"/apis/{group}/{version}/{plural}").is_success)
