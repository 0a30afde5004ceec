"""Mutual TLS between pods, and certificates that are replaced under running servers."""

import codecs
import shutil
import ssl
from contextlib import closing
from types import SimpleNamespace

import grpc
import httpx
import pytest
import torch

from foredraft import Client, UnavailableError
from foredraft.errors import SetupError
from foredraft_cli.endpoints import pod_endpoints
from foredraft_common import tls
from foredraft_common.model_files import tokenizer_hash
from foredraft_common.pod_channels import open_pod_channel
from foredraft_common.rpc import Endpoint
from foredraft_kv.transfer.connector import Connector
from foredraft_kv.transfer.receiver import Receiver
from foredraft_proto.internal import member_pb2, member_pb2_grpc
from foredraft_router.kubernetes.load_scraper import LoadScraper
from foredraft_verifier.spec_decode.remote_proposer import RemoteProposer
from support.certificates import SECRET_FILES, Authority
from support.processes import wait_until
from support.rig import PatientController, Rig, draft_model

PROMPT, SETTINGS = [5, 6, 7], {"max_tokens": 24, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def authorities(program, tmp_path_factory):
    return [Authority(program("openssl"), tmp_path_factory.mktemp(name)) for name in ("first", "second")]


@pytest.fixture
def secret(authorities, tmp_path, monkeypatch):
    monkeypatch.setattr(tls, "_RELOAD_SECONDS", 0)
    monkeypatch.setenv(tls.POD_TLS_VARIABLE, str(tmp_path / "secret"))
    return authorities[0].issue(tmp_path / "secret")


def answers(channel):
    with channel:
        try:
            return bool(member_pb2_grpc.MemberServiceStub(channel).Describe(member_pb2.DescribeRequest(), 30))
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.UNAVAILABLE
            return False


def answers_caller(address, trusting, holding=None):
    own = [(holding / name).read_bytes() for name in SECRET_FILES[1:]] if holding else []
    credentials = grpc.ssl_channel_credentials((trusting / "ca.crt").read_bytes(), *own)
    options = [("grpc.ssl_target_name_override", tls.POD_NAME), ("grpc.enable_http_proxy", 0)]
    return answers(grpc.secure_channel(address, credentials, options))


def test_pods_work_together_and_refuse_callers_without_the_certificate(
    servers, target, plain, secret, authorities, tmp_path
):
    stranger = authorities[1].issue(tmp_path / "stranger")
    with closing(RemoteProposer(tokenizer_hash(target))) as remote:
        verifier = servers.verifier(Rig(target, model=remote, controller=PatientController(3)))
        drafter = servers.drafter(draft_model(target))
        # This client has no certificate.
        client = servers.router(target, [verifier], [drafter])
        wait_until(lambda: client.generate(PROMPT, **SETTINGS).speculation.accepted > 8)
        assert list(client.generate(PROMPT, **SETTINGS).token_ids) == plain(PROMPT, 24)
        for address in (verifier, drafter):
            assert answers_caller(address, secret, holding=secret)
            assert not answers_caller(address, secret)
            assert not answers_caller(address, secret, holding=stranger)
            assert not answers(grpc.insecure_channel(address))


def test_a_router_uses_no_pod_of_another_authority(
    servers, target, secret, authorities, tmp_path, monkeypatch
):
    verifier = servers.verifier(Rig(target))
    monkeypatch.setenv(tls.POD_TLS_VARIABLE, str(authorities[1].issue(tmp_path / "other")))
    with pytest.raises(UnavailableError, match="the TLS handshake failed"):
        servers.router(target, [verifier]).generate(PROMPT, **SETTINGS)


def test_servers_and_long_lived_channels_follow_a_new_authority(
    servers, target, secret, authorities, tmp_path
):
    verifier = servers.verifier(Rig(target))
    client, scraper = servers.router(target, [verifier]), LoadScraper()
    pods = [SimpleNamespace(name="pod", address=verifier, deployment="")]
    with closing(Receiver(verifier, 64, Connector("127.0.0.1", torch.device("cpu")), probe=True)) as receiver:

        def all_reach_it():
            wait_until(lambda: client.status().ready and servers.call(scraper.scrape(pods)), 20)
            assert len(client.generate(PROMPT, **SETTINGS).token_ids) == 24
            assert len(receiver.pull([bytes(32)])) == 1

        all_reach_it()
        old = shutil.copytree(secret, tmp_path / "old")
        authorities[1].issue(secret)
        assert answers(open_pod_channel(verifier))
        assert not answers_caller(verifier, secret, holding=old)
        all_reach_it()
        # The connections break, and the certificate that they were made with is no longer accepted.
        servers.stop(verifier)
        servers.verifier(Rig(target), port=int(verifier.rpartition(":")[2]))
        all_reach_it()
        servers.call(scraper.close())


def test_both_public_ports_take_a_new_certificate_and_keep_their_connections(
    servers, target, authorities, tmp_path, monkeypatch
):
    monkeypatch.setattr(tls, "_RELOAD_SECONDS", 0)
    folder = authorities[0].issue(tmp_path / "public", "IP:127.0.0.1")
    endpoint = Endpoint(tls=tls.Certificate(folder / "tls.crt", folder / "tls.key"))
    servers.router(target, [servers.verifier(Rig(target))], endpoint=endpoint)

    def health(authority):
        trust = ssl.create_default_context(cafile=authority)
        return httpx.get(f"{servers.url}/health", verify=trust, trust_env=False).status_code

    old = shutil.copy(folder / "ca.crt", tmp_path)
    with Client(servers.address, tls=old) as earlier:
        assert earlier.status().ready and health(old) == 200
        authorities[1].issue(folder, "IP:127.0.0.1")
        with Client(servers.address, tls=folder / "ca.crt") as later:
            assert later.status().ready and health(folder / "ca.crt") == 200
        assert earlier.status().ready
    with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
        health(old)


@pytest.mark.parametrize("file", SECRET_FILES)
@pytest.mark.parametrize("damage", ["half-written", "empty", "missing", "mismatched"])
def test_a_bad_file_keeps_the_old_certificate_and_is_logged_once(
    secret, authorities, tmp_path, caplog, file, damage
):
    certificate, path = tls.pod_certificate(), secret / file
    old, other = certificate.current(), (authorities[1].issue(tmp_path / "other") / file).read_bytes()
    if damage == "missing":
        path.resolve().unlink()
    else:
        path.write_bytes({"half-written": path.read_bytes()[:150], "empty": b"", "mismatched": other}[damage])
    assert all(certificate.current() is old for _ in range(3))
    assert caplog.text.count("keeping the earlier certificate") == 1
    path.unlink()
    authorities[1].issue(secret)
    assert certificate.current().chain == (secret / "tls.crt").read_bytes() != old.chain


def test_files_saved_on_windows_work(servers, target, secret):
    for path in (secret / name for name in SECRET_FILES):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert answers(open_pod_channel(servers.verifier(Rig(target))))


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"name": "DNS:other"}, "Hostname mismatch"),
        ({"usages": "serverAuth"}, "certificate purpose"),
        ({"key": "ed25519"}, "cannot use Ed25519"),
        ({"key": "ec -pkeyopt ec_paramgen_curve:P-521"}, "cannot use P-521"),
    ],
)
def test_a_certificate_that_pods_would_refuse_stops_the_start(secret, authorities, wrong, cause):
    authorities[0].issue(secret, **wrong)
    with pytest.raises(SetupError, match=cause):
        pod_endpoints("127.0.0.1", [0], insecure=True)


def test_the_certificate_counts_as_credentials(secret, monkeypatch):
    assert pod_endpoints("0.0.0.0", [0], insecure=False)[0].insecure
    monkeypatch.setenv(tls.POD_TLS_VARIABLE, "")
    with pytest.raises(SetupError, match="is empty"):
        pod_endpoints("0.0.0.0", [0], insecure=False)
    monkeypatch.delenv(tls.POD_TLS_VARIABLE)
    assert not pod_endpoints("0.0.0.0", [0], insecure=False)[0].insecure


def test_probes_need_no_certificate_and_a_draining_pod_is_alive_but_not_ready(servers, target, secret):
    pods = servers.verifier(Rig(target)), servers.drafter(draft_model(target))
    with httpx.Client(trust_env=False, verify=False) as http:

        def probes():
            urls = [f"{servers.url_of(pod)}/{path}" for pod in pods for path in ("health", "ready")]
            return [http.get(url).status_code for url in urls]

        assert probes() == [200] * 4
        for draining in list(map(servers.drain, pods)):
            draining.result(30)
        assert probes() == [200, 503] * 2
    assert servers.metrics(pods[0])("draining") == 1
