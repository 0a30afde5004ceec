"""Loading and unloading adapters in a running cluster, and who may load and see them."""

import json
import shutil
import threading

import grpc
import pytest

from foredraft import Client, ModelNotFoundError
from foredraft_cli import main
from foredraft_common import adapters as adapter_files
from foredraft_proto.v1 import adapters_pb2
from foredraft_proto.v1.adapters_pb2_grpc import AdapterServiceStub
from foredraft_router.admission.local_callers import LocalCallers
from foredraft_router.lora import admin
from support.lora_cluster import get, lora_rig, post
from support.processes import Process, run

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
KEYS = {name: f"the-long-key-of-{name}" for name in ("ops", "legal", "other")}
FILE = f"""version = 1
tenants.ops = {{keys = ["{KEYS["ops"]}"], admin = true}}
tenants.legal.keys = ["{KEYS["legal"]}"]
tenants.other.keys = ["{KEYS["other"]}"]
adapters.law.tenants = ["legal", "one-that-is-gone"]
"""


def as_tenant(name):
    return {"authorization": f"Bearer {KEYS[name]}"} if name else {}


def roots(url, tenant=None):
    listed = get(url, "/v1/models", **as_tenant(tenant)).json()["data"]
    return {one["id"]: one["root"] for one in listed if one["parent"]}


@pytest.fixture
def verifier(servers, target):
    return servers.verifier(lora_rig(target))


@pytest.fixture
def command(capsys):
    def call(address, *arguments):
        main.app([*arguments, "--address", address], standalone_mode=False)
        return capsys.readouterr().out

    return call


def test_once_the_command_returns_every_router_serves_the_adapter(
    servers, target, verifier, adapters, command
):
    other, address = servers.router(target, [verifier]), servers.address
    servers.router(target, [verifier], lora_dir=adapters.folder)
    assert command(servers.address, "lora", "load", "sql", "a").startswith("loaded sql: rank 4")
    assert other.model_info().adapters == ["sql"]
    ask = ("generate", "Hi", "--max-tokens=8", "--seed=1", "--json")
    base, adapted = (json.loads(command(servers.address, *ask, *more)) for more in ((), ("--model=sql",)))
    assert base["token_ids"] != adapted["token_ids"]
    other.status()
    assert command(address, "lora", "list").splitlines()[1].split()[:3] == ["sql", "4", "1"]


@pytest.mark.usefixtures("one_router")
def test_changes_outlast_every_process_that_saw_them_and_give_way_to_a_new_flag(
    servers, target, verifier, adapters, command
):
    paths = adapters.paths
    servers.router(target, [verifier], loras=paths, lora_dir=adapters.folder)
    for change in (("load", "new", "c"), ("load", "a", "b"), ("unload", "b"), ("unload", "c")):
        command(servers.address, "lora", *change)
    servers.stop(servers.address)
    later = servers.verifier(lora_rig(target))
    servers.router(target, [verifier, later], loras=paths).status()
    assert roots(servers.url) == {"a": "b", "new": "c"}
    servers.stop(servers.address, verifier)
    client = servers.router(target, [later], loras=paths | {"c": paths["a"]})
    assert roots(servers.url) == {"a": "b", "c": paths["a"], "new": "c"}
    assert client.generate("abc", model="new", max_tokens=1).model == "new"
    with pytest.raises(ModelNotFoundError):
        client.generate("abc", model="b")
    listed = json.loads(command(servers.address, "lora", "list", "--json"))["adapters"]
    assert [one["name"] for one in listed] == ["a", "c", "new"]


@pytest.mark.usefixtures("one_router")
def test_vllms_routes_answer_as_vllms_do(servers, target, verifier, adapters):
    servers.router(target, [verifier], lora_dir=adapters.folder)
    body = {"lora_name": "sql", "lora_path": adapters.paths["a"]}
    assert post(servers.url, LOAD, body).text == "Success: LoRA adapter 'sql' added successfully."
    for change, field in (
        ({}, "load_inplace"),
        ({"lora_name": "tiny"}, "lora_name"),
        ({"lora_name": "a b"}, "lora_name"),
    ):
        refusal = post(servers.url, LOAD, body | change)
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, field)
    assert [post(servers.url, UNLOAD, {"lora_name": "sql"}).status_code for _ in range(2)] == [200, 404]


@pytest.mark.usefixtures("one_router")
def test_only_what_lies_under_the_folder_is_loaded(
    servers, target, verifier, adapters, tmp_path, monkeypatch
):
    inside, outside = tmp_path / "allowed", shutil.copytree(adapters.paths["a"], tmp_path / "allowed-not")
    shutil.copytree(outside, inside / "real")
    (inside / "latest").symlink_to("real")
    (inside / "linked").symlink_to(outside)
    (inside / "empty").mkdir()
    for file in (adapter_files.CONFIG, adapter_files.WEIGHTS):
        folder = shutil.copytree(outside, inside / file)
        (folder / file).unlink()
        (folder / file).symlink_to(outside / file)
    shutil.copytree(outside, tmp_path / "like" / "hub")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(adapter_files, "download", lambda *_: pytest.fail("no path here is the hub's"))

    def outcome(path):
        answer = post(servers.url, LOAD, {"lora_name": "x", "lora_path": str(path), "load_inplace": True})
        return "ok" if answer.is_success else answer.json()["error"]["code"]

    servers.router(target, [verifier], lora_dir=inside)
    escapes = [outside, "../allowed-not", inside / ".." / "allowed-not", "linked", "like/hub", "allowed-not"]
    for path in (*escapes, adapter_files.CONFIG, adapter_files.WEIGHTS, "", "~", "a\0b", "x" * 5000):
        assert outcome(path) == "path_not_allowed", path
    assert roots(servers.url) == {}
    assert list(map(outcome, ("latest", inside / "real", "empty"))) == ["ok", "ok", "adapter_not_found"]
    servers.router(target, [verifier])
    assert outcome(inside / "real") == "path_not_allowed"


@pytest.mark.usefixtures("one_router")
def test_a_slow_download_has_a_deadline_and_holds_up_no_request(
    servers, target, verifier, adapters, monkeypatch
):
    client, asked, done = servers.router(target, [verifier]), threading.Event(), threading.Event()

    def download(*_):
        asked.set()
        done.wait(30)
        return adapters.folder / "a"

    monkeypatch.setattr(adapter_files, "download", download)
    monkeypatch.setattr(admin, "LOAD_SECONDS", 0.3)
    request = adapters_pb2.LoadAdapterRequest(name="law", path="acme/law")
    with grpc.insecure_channel(servers.address) as channel:
        load = AdapterServiceStub(channel).LoadAdapter
        loading = load.future(request, timeout=30)
        assert asked.wait(30) and client.generate("abc", max_tokens=1).token_ids
        assert "not read within 0.3 seconds" in loading.details()
        done.set()
        monkeypatch.setattr(admin, "LOAD_SECONDS", 30)
        assert roots(servers.url) == {}
        assert load(request, timeout=30).adapter.path == "acme/law"


def test_without_keys_only_the_routers_own_machine_changes_adapters(
    servers, target, verifier, adapters, monkeypatch
):
    servers.router(target, [verifier], loras=adapters.paths)
    for header in ({"origin": "https://example.com"}, {"x-forwarded-for": "127.0.0.1"}):
        assert post(servers.url, UNLOAD, {"lora_name": "a"}, **header).status_code == 403
    monkeypatch.setattr(LocalCallers, "__contains__", lambda *_: False)
    assert post(servers.url, LOAD, {"lora_name": "x", "lora_path": "a"}).status_code == 403
    with grpc.insecure_channel(servers.address) as channel, pytest.raises(grpc.RpcError) as refusal:
        AdapterServiceStub(channel).UnloadAdapter(adapters_pb2.UnloadAdapterRequest(name="a"), timeout=30)
    assert refusal.value.code() == grpc.StatusCode.PERMISSION_DENIED
    assert roots(servers.url) == adapters.paths


@pytest.mark.usefixtures("one_router")
@pytest.mark.parametrize(("has_folder", "status"), [(False, 403), (True, 200)])
def test_a_key_that_all_clients_share_changes_adapters_from_afar_only_with_a_folder(
    servers, target, verifier, adapters, has_folder, status
):
    folder = adapters.folder if has_folder else None
    servers.router(target, [verifier], loras=adapters.paths, keys=[KEYS["ops"]], lora_dir=folder)
    headers = as_tenant("ops") | {"x-forwarded-for": "10.0.0.1"}
    assert post(servers.url, UNLOAD, {"lora_name": "a"}, **headers).status_code == status


@pytest.mark.usefixtures("one_router")
def test_a_limited_adapter_is_unknown_to_other_tenants(
    servers, target, verifier, adapters, tmp_path, monkeypatch, command
):
    (keys := tmp_path / "keys.toml").write_text(FILE)
    servers.router(
        target, [verifier], api_keys=keys, loras={"open": adapters.paths["a"]}, lora_dir=adapters.folder
    )
    url, ask = servers.url, {"prompt": "abc", "max_tokens": 1, "model": "law"}

    def seen_by_other():
        headers = as_tenant("other")
        monkeypatch.setenv("FOREDRAFT_API_KEY", KEYS["other"])
        with Client(servers.address) as client:
            return [
                *(post(url, path, ask, **headers).text for path in ("/v1/completions", "/tokenize")),
                *(get(url, path, **headers).text for path in ("/v1/models", "/v1/models/law")),
                post(url, UNLOAD, {"lora_name": "law"}, **headers).text,
                client.model_info().adapters,
                command(servers.address, "lora", "list").count("law"),
            ]

    before = seen_by_other()
    # An admin's key will do from any machine.
    monkeypatch.setattr(LocalCallers, "__contains__", lambda *_: False)
    body = {"lora_name": "law", "lora_path": "b"}
    assert [post(url, LOAD, body, **as_tenant(one)).status_code for one in (None, "legal", "ops")] == [
        401,
        403,
        200,
    ]
    assert seen_by_other() == before
    assert list(roots(url, "legal")) == ["law", "open"]
    for model in ("law", "open"):
        assert (
            post(url, "/v1/completions", ask | {"model": model}, **as_tenant("legal")).json()["model"]
            == model
        )
    for reader, name in ((None, ""), ("other", ""), ("legal", "law"), ("ops", "law")):
        lines = get(url, "/metrics", **as_tenant(reader)).text.splitlines()
        assert {line for line in lines if line.startswith("foredraft_adapter_requests")} == {
            f'foredraft_adapter_requests_total{{adapter="{one}"}} 1.0' for one in (name, "open")
        }


@pytest.mark.full
def test_serve_gives_an_adapter_to_all_of_its_routers(target, adapters):
    flags = (f"--lora=a={adapters.paths['a']}", f"--lora-dir={adapters.folder}", "--routers=2", "--threads=1")
    with Process("serve", target, *flags, "--port=0", "--http-port=0", "--redis=off") as server:
        address = server.expect(r"(\S+) \(gRPC\)")[1]
        assert run("lora", "load", "b", "b", "--address", address).returncode == 0
        with Client(address) as client:
            routers = [one.metrics_url for one in client.status().members if one.role == "router"]
        ask = {"prompt": "abc", "seed": 1, "ignore_eos": True, "return_token_ids": True}
        first, second = (
            [post(url, "/v1/completions", ask | {"model": name}).json()["choices"] for name in ("", "a", "b")]
            for url in (one.removesuffix("/metrics") for one in routers)
        )
    assert first == second and len({tuple(one[0]["token_ids"]) for one in first}) == 3
