"""What the chart renders, and what the API server makes of it."""

import json
from importlib.metadata import version

import pytest
import yaml

from support.chart import (
    EVERYTHING,
    GATEWAY,
    MODEL,
    container_of,
    define,
    flags_of,
    parse,
    plural_of,
    pod_of,
    pods_of,
)
from support.control_plane import CHART
from support.health import is_serving
from support.processes import Role

KEDA = ("autoscaling.mode=keda", "autoscaling.prometheusUrl=http://prometheus")
CUSTOM_KINDS = ("ServiceMonitor", "PrometheusRule", "ScaledObject", "Certificate")


@pytest.mark.parametrize("example", sorted(CHART.glob("examples/*.yaml")), ids=lambda path: path.stem)
def test_an_example_passes_lint_and_a_dry_run_at_the_restricted_level(
    helm, render, plane, namespace, example
):
    linted = helm("lint", "--strict", CHART, "--values", example)
    assert linted.returncode == 0, linted.stdout
    objects = render(flags=["--values", example, "--namespace", namespace])
    # Only a Pod is refused for its security, and only if its account exists.
    pods = [{"apiVersion": "v1", "kind": "Pod"} | pod for pod in pods_of(objects)]
    for pod in pods:
        pod["metadata"]["name"] = "trial"
    for one in [*objects.values(), *pods]:
        if one["kind"] in CUSTOM_KINDS:
            define(plane, one["apiVersion"], one["kind"])
        group = f"{'apis' if '/' in one['apiVersion'] else 'api'}/{one['apiVersion']}"
        resource = plural_of(one["kind"])
        query = {"fieldValidation": "Strict"} | ({} if one["kind"] == "ServiceAccount" else {"dryRun": "All"})
        answer = plane.http.post(f"/{group}/namespaces/{namespace}/{resource}", json=one, params=query)
        assert answer.status_code == 201 and "warning" not in answer.headers, (answer.headers, answer.text)
    del pods[0]["spec"]["securityContext"]["runAsNonRoot"]
    assert "PodSecurity" in plane.http.post(f"/api/v1/namespaces/{namespace}/pods", json=pods[0]).text


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ("draftModel.name=a", "model.name is required"),
        (f"{MODEL},verifer.replicas=2", "verifer"),
        (f"{MODEL},verifier.tensorParalel=2", "tensorParalel"),
        (f"{MODEL},sharedMemory=1Gi", "sharedMemory"),
        (f"{MODEL},router.sharedMemory=1Gi", "sharedMemory"),
        (f"{MODEL},verifier.resources.limit.cpu=1", "limit"),
        (f"{MODEL},verifier.minReplicas=0", "verifier/minReplicas"),
        (f"{MODEL},drafter.minReplicas=5", "drafter.minReplicas is above"),
        (f"{MODEL},autoscaling.mode=hpa", "autoscaling/mode"),
        (f"{MODEL},autoscaling.mode=keda", "autoscaling.prometheusUrl"),
        (f"{MODEL},redis.url=redis://a,redis.urlSecret=b", "not both"),
        (f"{MODEL},insecure=true,apiKeysSecret=keys", "insecure or apiKeysSecret"),
        (f"{MODEL},insecure=no", "insecure"),
        (f"{MODEL},monitoring.apiKeySecret=key", "needs monitoring.serviceMonitor"),
        (f"{MODEL},model.generationConfig=vllm", "model/generationConfig"),
        (f"{MODEL},model.servedName={{a,a}}", "model/servedName"),
        (f"{MODEL},model.weights=int4", "model/weights"),
        (f"{MODEL},model.kvStatistics=/models/s", "model.kvStatistics needs model.kvBudget"),
        ("model.name=m,draftModel.name=m,draftModel.restartsVerifiers=false", "MTP head needs"),
        ("model.name=/models/a,model.revision=main", "model.name is a folder"),
        (f"{MODEL},fullnameOverride=Chat.1", "fullnameOverride"),
        (f"{MODEL},commonLabels.app\\.kubernetes\\.io/name=a", "selectors rely on"),
        (f"{MODEL},model.volume.claimName=a", "model/volume"),
        (f"{MODEL},model.servedName=a,lora.adapters.a=acme/a", "a name of the model itself"),
        (
            f"{MODEL},router.disruptionBudget.minAvailable=1,router.disruptionBudget.maxUnavailable=0",
            "not both",
        ),
        (f"{MODEL},router.service.loadBalancerSourceRanges={{10.0.0.0/8}}", "needs router.service.type"),
        (f"{MODEL},ingress.enabled=true", "needs ingress.host"),
        (f"{MODEL},ingress.host=https://a.example", "ingress/host"),
        (f"{MODEL},gateway.enabled=true,gateway.host=a.example", "needs gateway.parentRefs"),
        (f"{MODEL},{GATEWAY},gateway.grpcHost=llm.example", "gateway.grpcHost must differ"),
        (f"{MODEL},{GATEWAY},tlsSecret=tls", "gateway.caConfigMap"),
    ],
)
def test_a_bad_value_is_named(helm, settings, named):
    done = helm("template", "chat", CHART, "--set", settings)
    assert done.returncode and named in done.stderr


def test_rendering_is_deterministic_and_holds_no_secret(helm, render):
    arguments = ("template", "chat", CHART, "--set", ",".join(EVERYTHING))
    assert helm(*arguments).stdout == helm(*arguments).stdout != ""
    objects = render(MODEL)
    for name in ("secrets", "api-key"):
        assert not {"data", "stringData"} & objects["Secret", name].keys()
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version("foredraft")


def test_with_a_commit_and_secrets_of_ones_own_nothing_is_left_to_prepare(render):
    commit, digest = "c" * 40, f"sha256:{'d' * 64}"
    objects = render(
        *(MODEL, f"model.revision={commit}", "existingSecret=mine", "redis.urlSecret=cache"),
        *(f"image.digest={digest}", "image.pullSecrets={registry}", "apiKeysSecret=keys"),
    )
    assert not {"Job", "Secret"} & {kind for kind, _ in objects} and ("Deployment", "redis") not in objects
    verifier = container_of(objects, "verifier")
    assert (
        flags_of(verifier)["--revision"] == flags_of(container_of(objects, "router"))["--revision"] == commit
    )
    sources = [one.get("valueFrom", {}).get("secretKeyRef") for one in verifier["env"]]
    assert [(one["name"], one["key"]) for one in sources if one] == [
        ("mine", "cluster-secret"),
        ("cache", "url"),
        ("mine", "cluster-secret"),
    ]
    for pod in pods_of(objects):
        assert pod["spec"]["imagePullSecrets"] == [{"name": "registry"}]
        assert pod["spec"]["containers"][0]["image"] == f"foredraft@{digest}"


def models_named(objects, name):
    """A role's models, as its command reads them once the Job has pinned each to `NAME@REVISION`."""
    (job,) = (one for (kind, _), one in objects.items() if kind == "Job")
    asked = parse(pod_of(job)["spec"]["containers"][0]["args"])
    pins = {
        asked["deployment"]: f"{asked['model']}@{asked['revision']}",
        asked["draft_key"]: f"{asked['draft']}@{asked['draft_revision']}",
    }
    container = container_of(objects, name)
    entries = {one["name"]: one.get("valueFrom", {}).get("configMapKeyRef") for one in container["env"]}
    commits = {f"$({variable})": pins[entry["key"]] for variable, entry in entries.items() if entry}
    given = parse(container["args"])
    revisions = {"model": "revision", "features_for": "features_revision"}
    revisions |= {flag: f"{flag}_revision" for flag in ("draft", "target")}
    return {
        flag: (given[flag], commits.get(given[revision], given[revision]))
        for flag, revision in revisions.items()
        if given.get(flag)
    }


def test_every_pool_names_a_drafter_that_may_read_hidden_states_and_its_target_at_one_commit(render):
    settings = (*EVERYTHING, "model.revision=v1", "draftModel.revision=v2")
    large, small = ("acme/large", "acme/large@v1"), ("acme/small", "acme/small@v2")
    remote = render(*settings)
    colocated = render(*settings, "draftModel.placement=colocated")
    assert models_named(remote, "drafter") == {"model": small, "target": large}
    for objects, name in ((remote, "verifier"), (remote, "prefill"), (colocated, "prefill")):
        assert models_named(objects, name) == {"model": large, "features_for": small}
    assert models_named(colocated, "verifier") == {"model": large, "draft": small}
    assert ("Deployment", "drafter") not in colocated
    assert "drafter" not in str(container_of(colocated, "autoscaler")["args"])


def test_the_models_own_name_puts_its_mtp_head_in_drafter_pods_at_the_models_commit(render):
    objects = render(*EVERYTHING, "model.revision=v1", "draftModel.name=acme/large")
    large = ("acme/large", "acme/large@v1")
    assert models_named(objects, "drafter") == {"model": large, "target": large}
    assert models_named(objects, "verifier") == {"model": large, "features_for": large}


@pytest.mark.parametrize(
    ("setting", "off"),
    [("model.mtp=null", False), ("draftModel.placement=colocated", False), ("model.mtp=false", True)],
)
def test_without_a_draft_model_verifiers_use_an_mtp_head_unless_it_is_off(render, setting, off):
    objects = render(MODEL, setting)
    assert parse(container_of(objects, "verifier")["args"])["no_mtp"] == off
    assert ("Deployment", "drafter") not in objects


@pytest.mark.parametrize("unset", [(), ("draftModel.placement=null",)])
def test_a_draft_model_that_only_drafters_read_restarts_only_them(render, unset):
    unset = (*unset, "draftModel.restartsVerifiers=false")
    before = render(*EVERYTHING, *unset)
    after = render(*EVERYTHING, *unset, "draftModel.name=acme/other", "draftModel.revision=v2")
    assert [key for key in before if before[key] != after.get(key)] == [("Deployment", "drafter")]
    assert models_named(after, "drafter") == {"model": ("acme/other", "v2")}
    assert all(
        parse(container_of(after, name)["args"])["no_mtp"] for name in ("verifier", "prefill", "drafter")
    )


@pytest.mark.parametrize(("value", "share"), [("auto", None), ("0", 0), ("0.25", 0.25)])
def test_the_expert_cache_reaches_the_verifiers_and_makes_no_other_deployment(render, value, share):
    objects = render(*EVERYTHING, f"verifier.expertCache={value}")
    assert [
        parse(container_of(objects, name)["args"])["expert_cache"] for name in ("verifier", "prefill")
    ] == [share] * 2
    assert container_of(objects, "router") == container_of(render(*EVERYTHING), "router")


def test_a_setting_that_changes_the_text_makes_another_deployment_of_the_same_commit(render, tmp_path):
    (statistics := tmp_path / "statistics").touch()
    changes = {
        "weights": ("model.weights=int8", "int8"),
        "kv_cache_dtype": ("model.kvCacheDtype=int8", "int8"),
        "kv_budget": ("model.kvBudget=2000000", 2_000_000),
        "kv_statistics": (f"model.kvBudget=2000000,model.kvStatistics={statistics}", statistics),
    }
    default = render(*EVERYTHING)
    names = {flags_of(container_of(default, "router"))["--deployment"]}
    for flag, (setting, value) in changes.items():
        objects = render(*EVERYTHING, setting)
        router, *verifiers = (container_of(objects, name) for name in ("router", "verifier", "prefill"))
        assert [parse(one["args"])[flag] for one in verifiers] == [value, value]
        (name,) = {
            flags_of(one)["--deployment"] for one in (router, *verifiers, container_of(objects, "drafter"))
        }
        names.add(name)
        assert router["env"] == container_of(default, "router")["env"]
    assert len(names) == 5


def test_ranks_get_their_gpus_and_a_sized_shared_memory(render):
    objects = render(
        *(*EVERYTHING, "verifier.tensorParallel=2", "verifier.sharedMemory=3Gi", "drafter.device=cpu"),
        *(
            "verifier.resources.limits.rdma/hca=1",
            "verifier.nodeSelector.pool=a",
            "prefill.nodeSelector.zone=b",
        ),
    )
    for name, placed in (("verifier", {"pool": "a"}), ("prefill", {"zone": "b"})):
        spec, container = pod_of(objects["Deployment", name])["spec"], container_of(objects, name)
        assert container["resources"]["limits"] == {"nvidia.com/gpu": 2, "rdma/hca": 1}
        assert (flags_of(container)["--tp"], spec["nodeSelector"]) == ("2", placed)
        assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "3Gi"}} in spec["volumes"]
        assert {"name": "shm", "mountPath": "/dev/shm"} in container["volumeMounts"]
        assert ("--prefill-only" in container["args"]) == (name == "prefill")
    assert "resources" not in container_of(objects, "drafter")


@pytest.mark.parametrize("name", ["router", "verifier", "prefill", "drafter"])
def test_probes_and_deadlines_leave_room_for_loading_and_draining(render, name):
    objects = render(*EVERYTHING, "drainSeconds=900", "model.loadSeconds=2001")
    deployment, container = objects["Deployment", name], container_of(objects, name)
    probes = {kind: container[f"{kind}Probe"] for kind in ("startup", "readiness", "liveness")}
    assert all(probe["timeoutSeconds"] >= 5 for probe in probes.values())
    assert probes["startup"]["periodSeconds"] * probes["startup"]["failureThreshold"] >= 2001
    assert probes["startup"]["grpc"]["service"] == probes["liveness"]["grpc"]["service"] == "liveness"
    before = container["lifecycle"]["preStop"]["sleep"]["seconds"] if "lifecycle" in container else 0
    grace = pod_of(deployment)["spec"]["terminationGracePeriodSeconds"]
    assert flags_of(container)["--drain-timeout"] == "900" and grace > before + 900
    assert deployment["spec"]["progressDeadlineSeconds"] > grace + 2001
    assert objects["PodDisruptionBudget", name]["spec"]["selector"] == deployment["spec"]["selector"]


def test_service_links_are_off_and_would_do_no_harm(render, target):
    for pod in pods_of(render(*EVERYTHING)):
        assert pod["spec"]["enableServiceLinks"] is False
        assert pod["spec"]["containers"][0]["securityContext"]["readOnlyRootFilesystem"]
    names = ("FOREDRAFT_PORT", "FOREDRAFT_REDIS_PORT", "FOREDRAFT_ROUTER_PORT", "REDIS_PORT")
    links = dict.fromkeys(names, "tcp://127.0.0.1:1")
    with Role("verifier", target, "--port=0", "--threads=1", "--device=cpu", env=links) as verifier:
        assert is_serving(verifier.address)


def test_keys_and_tls_reach_the_routers_and_the_pod_token_every_pod_that_calls_one(render):
    def variables(container):
        return {one["name"] for one in container["env"]}

    models, roles = ("model.name=m", "draftModel.name=d"), ("router", "verifier", "drafter", "autoscaler")
    plain = render(*models, "insecure=true")
    guarded = render(*models, "apiKeysSecret=keys", "tlsSecret=certificate")
    # `helm upgrade --reuse-values` leaves a new value unset.
    for objects in (plain, guarded, render(*models), render(*models, "insecure=null")):
        containers = [container_of(objects, role) for role in roles]
        assert {"FOREDRAFT_POD_TOKEN" in variables(one) for one in containers} == {objects is not plain}
        assert {"--insecure" in one["args"] for one in containers} == {objects is plain}
        assert ("--api-keys" in flags_of(containers[0])) == (objects is not plain)
    assert ("Secret", "api-key") not in plain | guarded
    router = container_of(guarded, "router")
    volumes = pod_of(guarded["Deployment", "router"])["spec"]["volumes"]
    secrets = {one["name"]: one["secret"]["secretName"] for one in volumes if "secret" in one}
    folders = {one["mountPath"]: secrets.get(one["name"]) for one in router["volumeMounts"]}
    files = [flags_of(router)[flag] for flag in ("--api-keys", "--tls-cert", "--tls-key")]
    assert [folders[file.rpartition("/")[0]] for file in files] == ["keys", "certificate", "certificate"]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert "grpc" not in router[probe] and router[probe]["httpGet"]["scheme"] == "HTTPS"
    assert variables(guarded["Pod", "test"]["spec"]["containers"][0]) >= {
        "FOREDRAFT_API_KEY",
        "FOREDRAFT_TLS",
    }


def test_pods_with_and_without_the_token_are_different_deployments(render):
    plain, guarded = (
        flags_of(container_of(render(MODEL, f"insecure={value}"), "router"))["--deployment"]
        for value in ("true", "false")
    )
    # The first is what earlier releases of the chart called it.
    assert plain == "chat-a534dfb96608" != guarded


def test_a_key_is_made_even_if_nothing_else_is_left_to_prepare(render):
    objects = render("model.name=/models/a", "existingSecret=mine")
    (job,) = (one for (kind, _), one in objects.items() if kind == "Job")
    asked = parse(pod_of(job)["spec"]["containers"][0]["args"])
    assert (asked["api_key_secret"], asked["secret"]) == ("chat-api-key", None)
    assert [rule["resourceNames"] for rule in objects["Role", "prepare"]["rules"]] == [["chat-api-key"]]


@pytest.mark.parametrize(
    ("settings", "verifier", "drafter"),
    [
        ((), {"cpu": 3, "memory": "12Gi"}, {"cpu": 2, "memory": "8Gi"}),
        (("verifier.tensorParallel=4",), {"cpu": 9, "memory": "36Gi"}, {"cpu": 2, "memory": "8Gi"}),
        (
            ("verifier.resources.requests.cpu=0", "drafter.resources.limits.memory=1Gi"),
            {"cpu": 0, "memory": "12Gi"},
            {"cpu": 2},
        ),
    ],
)
def test_gpu_pods_request_what_the_values_leave_open(render, settings, verifier, drafter):
    objects = render(*EVERYTHING, *settings)
    pools = (container_of(objects, name) for name in ("verifier", "prefill", "drafter"))
    assert [one["resources"]["requests"] for one in pools] == [verifier, verifier, drafter]


def test_routers_prefer_different_nodes_unless_told_otherwise(render):
    router = render(MODEL)["Deployment", "router"]
    (spread,) = pod_of(router)["spec"]["topologySpreadConstraints"]
    assert spread["labelSelector"] == router["spec"]["selector"]
    assert spread["topologyKey"] == "kubernetes.io/hostname"
    assert spread["whenUnsatisfiable"] == "ScheduleAnyway"
    for own in ([], [{"topologyKey": "zone"}]):
        objects = render(MODEL, flags=[f"--set-json=router.topologySpreadConstraints={json.dumps(own)}"])
        assert pod_of(objects["Deployment", "router"])["spec"]["topologySpreadConstraints"] == own


def test_served_names_and_neutral_sampling_concern_only_routers(render):
    before = render(*EVERYTHING)
    after = render(*EVERYTHING, "model.servedName={chat,gpt-4o}", "model.generationConfig=none")
    assert [key for key in before if before[key] != after[key]] == [("Deployment", "router")]
    given = parse(container_of(after, "router")["args"])
    assert (list(given["served_name"]), given["generation_config"]) == (["chat", "gpt-4o"], "none")


def test_only_routers_are_scraped_with_a_key_and_only_if_one_is_named(render):
    def endpoints(*settings):
        listed = render(*EVERYTHING, *settings)["ServiceMonitor", "monitoring"]["spec"]["endpoints"]
        assert [one["relabelings"][0]["regex"] for one in listed] == ["router", "router"]
        return {one["relabelings"][0]["action"]: one for one in listed}

    plain, keyed = endpoints(), endpoints("monitoring.apiKeySecret=chat-api-key", "tlsSecret=tls")
    assert not {"authorization", "scheme"} & plain["keep"].keys() and keyed["drop"] == plain["drop"]
    assert keyed["keep"]["authorization"] == {"credentials": {"name": "chat-api-key", "key": "api-key"}}
    assert keyed["keep"]["scheme"] == "https"


def test_every_selector_names_the_release(render):
    objects = render(*EVERYTHING, "verifier.podLabels.app\\.kubernetes\\.io/instance=x", release="other")
    selectors = [
        one["spec"][key]
        for one in objects.values()
        for key in ("selector", "podSelector")
        if key in one.get("spec", ())
    ]
    labels = [
        *(one.get("matchLabels", one) for one in selectors),
        *(one["metadata"]["labels"] for one in pods_of(objects)),
    ]
    assert len(selectors) > 15
    assert {(one["app.kubernetes.io/name"], one["app.kubernetes.io/instance"]) for one in labels} == {
        ("foredraft", "other")
    }


def test_only_the_releases_own_pods_reach_the_internal_ports(render):
    objects = render(MODEL, "networkPolicy.scrapers[0].ipBlock.cidr=10.1.0.0/16")
    internal, clients = (objects["NetworkPolicy", name]["spec"] for name in ("internal", "clients"))
    ours, scrapers = internal["ingress"]
    assert "ports" not in ours
    # A drafter pulls hidden states from a verifier, and either may be the one to open the link.
    assert {"verifier", "drafter"} <= set(ours["from"][0]["podSelector"]["matchExpressions"][0]["values"])
    assert [peer["podSelector"]["matchLabels"] for peer in ours["from"]] == [
        internal["podSelector"]["matchLabels"]
    ]
    assert [one["port"] for one in scrapers["ports"]] == [8000]
    assert clients["podSelector"] == objects["Deployment", "router"]["spec"]["selector"]
    assert [one["port"] for rule in clients["ingress"] for one in rule["ports"]] == [50051, 8000]


@pytest.mark.parametrize(
    ("settings", "scalers"),
    [
        ((), {"Lease", "HorizontalPodAutoscaler"}),
        (KEDA, {"ScaledObject", "HorizontalPodAutoscaler"}),
        (("autoscaling.mode=off",), set()),
        (("autoscaling.mode=false",), set()),
    ],
)
def test_a_replica_count_has_one_owner(render, settings, scalers):
    objects = render(*EVERYTHING, *settings)
    assert {kind for kind, _ in objects} & {"Lease", "HorizontalPodAutoscaler", "ScaledObject"} == scalers
    for name in ("router", "verifier", "prefill", "drafter"):
        assert ("replicas" in objects["Deployment", name]["spec"]) == (not scalers)


@pytest.mark.parametrize("scrapers", [[], [{"podSelector": {}}]])
def test_the_notes_say_when_prometheus_is_shut_out(helm, scrapers):
    done = helm(
        *("install", "chat", CHART, "--dry-run=client", "--set", ",".join(EVERYTHING)),
        f"--set-json=networkPolicy.scrapers={json.dumps(scrapers)}",
    )
    assert done.returncode == 0, done.stderr
    assert ("networkPolicy.scrapers" in done.stdout.partition("NOTES:")[2]) == (not scrapers)


def test_keda_gets_a_number_for_drafters_that_were_left_at_no_pods(render):
    drafters = render(*EVERYTHING, *KEDA)["ScaledObject", "drafter"]["spec"]
    (trigger,) = drafters["triggers"]
    own, _, otherwise = trigger["metadata"]["query"].partition(" or ")
    assert drafters["minReplicaCount"] == 1 and 'container="drafter"' in own
    assert otherwise.startswith("0 * sum(") and 'container="verifier"' in otherwise


def test_every_query_is_scoped_to_the_release(render):
    objects = render(*EVERYTHING, *KEDA, flags=["--namespace=prod"])
    (dashboard,) = objects["ConfigMap", "monitoring"]["data"].values()
    queries = [
        *(target["expr"] for panel in json.loads(dashboard)["panels"] for target in panel["targets"]),
        *(rule["expr"] for rule in objects["PrometheusRule", "monitoring"]["spec"]["groups"][0]["rules"]),
        *(
            trigger["metadata"]["query"]
            for pool in ("verifier", "prefill", "drafter")
            for trigger in objects["ScaledObject", pool]["spec"]["triggers"]
        ),
    ]
    for query in queries:
        assert query.count('{namespace="prod",service="chat-metrics"') == query.count("foredraft_") > 0
        assert "$" not in query
    watched = objects["ServiceMonitor", "monitoring"]["spec"]["selector"]["matchLabels"]
    assert watched.items() <= objects["Service", "metrics"]["metadata"]["labels"].items()
