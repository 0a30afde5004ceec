"""The ways into a release from outside the cluster, as rendered."""

from unittest.mock import MagicMock

import pytest

from foredraft_cli.flag_groups import RouterFlags
from foredraft_router.admission.limits import MAX_BODY_BYTES
from foredraft_router.entrypoints.http.app import create_app
from support.chart import GATEWAY, INGRESS, MODEL
from support.control_plane import CHART

NGINX = "nginx.ingress.kubernetes.io/"
HEADER = "X-Gateway-Model-Name"


def is_under(path, prefix):
    return f"{path}/".startswith(f"{prefix}/")


def route(releases, path, model=None):
    """The Service and path that a Gateway gives a request: the longest prefix wins, then the most headers."""
    found = [
        ((len(match["path"]["value"]), "headers" in match), match["path"]["value"], rule)
        for objects in releases
        for (kind, _), one in objects.items()
        if kind == "HTTPRoute"
        for rule in one["spec"]["rules"]
        for match in rule["matches"]
        if is_under(path, match["path"]["value"])
        and all(header == {"name": HEADER, "value": model} for header in match.get("headers", ()))
    ]
    if not found:
        return None
    _, prefix, rule = max(found, key=lambda one: one[0])
    for one in rule.get("filters", ()):
        path = one["urlRewrite"]["path"]["replacePrefixMatch"] + path.removeprefix(prefix)
    return rule["backendRefs"][0]["name"], path


def test_a_proxy_passes_on_every_route_of_the_router_but_its_metrics(render):
    objects = render(MODEL, INGRESS, GATEWAY)
    prefixes = [one["path"] for one in objects["Ingress", "http"]["spec"]["rules"][0]["http"]["paths"]]
    served = {one.path for one in create_app(MagicMock()).routes}
    assert {path for path in served if not any(is_under(path, one) for one in prefixes)} == {"/metrics"}
    assert {path for path in served if not route([objects], path)} == {"/metrics"}
    assert not {("Ingress", "grpc"), ("GRPCRoute", "grpc")} & objects.keys()


def test_a_proxy_holds_back_no_token_and_cuts_off_no_request_that_a_router_allows(render):
    objects = render(MODEL, INGRESS, GATEWAY)
    annotations = objects["Ingress", "http"]["metadata"]["annotations"]
    assert annotations[f"{NGINX}proxy-buffering"] == "off"
    assert annotations[f"{NGINX}proxy-body-size"] == f"{MAX_BODY_BYTES >> 20}m"
    limits = [rule["timeouts"]["request"][:-1] for rule in objects["HTTPRoute", "http"]["spec"]["rules"]]
    assert min(map(int, [*limits, annotations[f"{NGINX}proxy-read-timeout"]])) > RouterFlags.request_timeout


@pytest.mark.parametrize(("tls", "protocols"), [("", ["HTTP", "GRPC"]), ("tls", ["HTTPS", "GRPCS"])])
def test_each_ingress_names_its_protocol_and_takes_the_users_annotations(render, tls, protocols):
    objects = render(
        *(MODEL, INGRESS, "ingress.grpcHost=grpc.example", f"tlsSecret={tls}", "ingress.grpcAnnotations.b=b"),
        "ingress.annotations.nginx\\.ingress\\.kubernetes\\.io/proxy-body-size=2m",
    )
    both = [objects["Ingress", name]["metadata"]["annotations"] for name in ("http", "grpc")]
    assert [one[f"{NGINX}backend-protocol"] for one in both] == protocols
    assert [(one[f"{NGINX}proxy-body-size"], one.get("b")) for one in both] == [("2m", None), ("2m", "b")]


@pytest.mark.parametrize(
    "way", [INGRESS, GATEWAY, "router.service.type=LoadBalancer", "router.service.type=NodePort"]
)
def test_exposing_a_release_without_keys_must_be_asked_for(helm, render, way):
    refused = helm("template", "chat", CHART, "--set", f"{MODEL},{way},insecure=true")
    assert refused.returncode and "exposeWithoutKeys" in refused.stderr
    assert ("Service", "router") in render(MODEL, way, "insecure=true", "exposeWithoutKeys=true")


def test_the_network_policy_admits_the_ways_in_that_are_enabled(render):
    def admitted(*settings):
        (rule,) = render(MODEL, *settings)["NetworkPolicy", "clients"]["spec"]["ingress"]
        _test_pod, _own_namespace, *others = rule["from"]
        return others

    named, block = "networkPolicy.proxies[0].ipBlock.cidr=10.0.0.0/8", {"ipBlock": {"cidr": "10.0.0.0/8"}}
    assert admitted(named) == []
    assert admitted(INGRESS) == [{"namespaceSelector": {}}]
    assert admitted(GATEWAY, named) == [block]
    ranges = "router.service.type=LoadBalancer,router.service.loadBalancerSourceRanges={10.0.0.0/8}"
    assert admitted(ranges) == [block]


def test_two_releases_share_a_url_by_the_models_name(render):
    adapters = [f"lora.adapters.sql-{number}=acme/sql" for number in range(25)]
    releases = (
        render(MODEL, GATEWAY),
        render(
            *(
                MODEL,
                GATEWAY,
                f"gateway.modelHeader={HEADER}",
                "model.servedName={code,acme/code}",
                *adapters,
            ),
            release="code",
        ),
    )
    path = "/v1/chat/completions"
    for name in ("code", "acme/code", *(f"sql-{number}" for number in range(25))):
        assert route(releases, path, name) == ("code-router", path)
    assert route(releases, path, "chat") == route(releases, path) == ("chat-router", path)


def test_two_releases_share_a_host_by_path(render):
    releases = render(MODEL, GATEWAY), render(MODEL, GATEWAY, "gateway.pathPrefix=/code", release="code")
    assert route(releases, "/code/v1/models") == ("code-router", "/v1/models")
    assert route(releases, "/v1/models") == ("chat-router", "/v1/models")
    assert route(releases, "/code/metrics") is None
