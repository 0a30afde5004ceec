"""Adapters, volumes, certificates and a platform's own settings, as rendered."""

import json

import pytest

from support.chart import EVERYTHING, GATEWAY, INGRESS, container_of, flags_of, parse, pod_of, pods_of

VOLUME = "lora.volume.persistentVolumeClaim.claimName=adapters"


def mounted(objects, name):
    """By path: the volume's source, and the rest of the mount."""
    volumes = {one["name"]: one for one in pod_of(objects["Deployment", name])["spec"].get("volumes", ())}
    mounts = container_of(objects, name).get("volumeMounts", ())
    return {
        one["mountPath"]: (
            {key: value for key, value in volumes[one["name"]].items() if key != "name"},
            {key: value for key, value in one.items() if key not in ("name", "mountPath")},
        )
        for one in mounts
    }


def test_weights_and_adapters_are_read_only_and_apart_from_the_download_cache(render):
    objects = render(*EVERYTHING, VOLUME, "model.volume.hostPath.path=/mnt/weights")
    claim = {"persistentVolumeClaim": {"claimName": "adapters", "readOnly": True}}
    for name in ("router", "verifier", "prefill", "drafter"):
        folders = mounted(objects, name)
        assert folders["/weights"] == ({"hostPath": {"path": "/mnt/weights"}}, {"readOnly": True})
        assert folders["/models"] == ({"emptyDir": {}}, {})
        assert folders.get("/adapters") == (None if name == "drafter" else (claim, {"readOnly": True}))


def test_another_adapter_concerns_only_routers(render):
    before = render(*EVERYTHING, VOLUME)
    after = render(*EVERYTHING, VOLUME, "lora.adapters.sql=/adapters/sql,lora.adapters.law=acme/law")
    assert [key for key in before if before[key] != after[key]] == [("Deployment", "router")]
    given = [one for one in container_of(after, "router")["args"] if one.startswith("--lora")]
    assert given == ["--lora=law=acme/law", "--lora=sql=/adapters/sql", "--lora-dir=/adapters"]


@pytest.mark.parametrize(
    ("settings", "slots", "rank"),
    [
        ((), None, None),
        ((VOLUME,), "8", "64"),
        (("lora.adapters.law=acme/law",), "8", "64"),
        (("lora.folder=/weights/adapters", "lora.maxRank=16"), "8", "16"),
        (("lora.maxLoras=2",), "2", "64"),
    ],
)
def test_verifiers_make_room_for_adapters_once_any_are_configured(render, settings, slots, rank):
    objects = render(*EVERYTHING, *settings)
    for name in ("verifier", "prefill"):
        flags = flags_of(container_of(objects, name))
        assert (flags.get("--max-loras"), flags.get("--max-lora-rank")) == (slots, rank)
    assert "--max-loras" not in flags_of(container_of(objects, "drafter"))


def test_the_commands_take_the_charts_adapter_flags(render, tmp_path):
    objects = render(*EVERYTHING, "lora.adapters.law=acme/law", f"lora.folder={tmp_path}")
    assert parse(container_of(objects, "verifier")["args"])["max_loras"] == 8
    assert str(parse(container_of(objects, "router")["args"])["lora_dir"]) == str(tmp_path)


def test_every_pod_that_calls_another_gets_the_whole_certificate_and_probes_that_need_none(render):
    plain, objects = render(*EVERYTHING), render(*EVERYTHING, "podTlsSecret=pods")
    for name in ("router", "verifier", "prefill", "drafter", "autoscaler"):
        variables = {one["name"]: one.get("value") for one in container_of(objects, name)["env"]}
        mount = mounted(objects, name)[variables["FOREDRAFT_POD_TLS"]]
        assert mount == ({"secret": {"secretName": "pods"}}, {"readOnly": True})
    assert sum("pod-tls" in json.dumps(pod) for pod in pods_of(objects)) == 5

    def probes(name):
        return [container_of(objects, name)[f"{kind}Probe"] for kind in ("startup", "liveness", "readiness")]

    for name in ("verifier", "prefill", "drafter"):
        assert [one["httpGet"] for one in probes(name)] == [
            {"path": path, "port": 8000, "scheme": "HTTP"} for path in ("/health", "/health", "/ready")
        ]
    assert not any("grpc" in one for name in ("verifier", "drafter", "autoscaler") for one in probes(name))
    old, new = (flags_of(container_of(one, "router"))["--deployment"] for one in (plain, objects))
    assert old != new


def test_common_labels_reach_every_object_and_pod_but_no_selector(render):
    extra = 'extraObjects=[{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "own"}}]'
    objects = render(
        *(*EVERYTHING, INGRESS, GATEWAY, "commonLabels.team=a,commonLabels.tier=a"),
        "monitoring.labels.tier=b,verifier.podLabels.tier=b",
        flags=["--set-json", extra],
    )
    assert {one["metadata"]["labels"]["team"] for one in [*objects.values(), *pods_of(objects)]} == {"a"}
    for one in (objects["ServiceMonitor", "monitoring"], pod_of(objects["Deployment", "verifier"])):
        assert one["metadata"]["labels"]["tier"] == "b"
    # An upgrade cannot change these.
    for name in ("router", "verifier", "prefill", "drafter", "autoscaler", "redis"):
        assert objects["Deployment", name]["spec"]["selector"]["matchLabels"] == {
            "app.kubernetes.io/name": "foredraft",
            "app.kubernetes.io/instance": "chat",
            "app.kubernetes.io/component": name,
        }


@pytest.mark.parametrize("override", ["nameOverride=large", "fullnameOverride=chat-large"])
def test_an_override_takes_the_place_of_the_releases_name_everywhere(render, override):
    settings = (*EVERYTHING, INGRESS, GATEWAY)
    renamed, named = render(*settings, override), render(*settings, release="chat-large")
    assert list(renamed.values()) == list(named.values())


def test_values_that_an_upgrade_with_reuse_values_leaves_unset_change_nothing(render):
    unset = ("lora", "ingress", "gateway", "commonLabels", "envFrom", "extraObjects", "model.volume")
    unset += ("nameOverride", "fullnameOverride", "podTlsSecret", "router.service.loadBalancerSourceRanges")
    assert render(*EVERYTHING, *(f"{key}=null" for key in unset)) == render(*EVERYTHING)
