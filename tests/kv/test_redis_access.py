"""A real Redis with users, with TLS, and after a failover."""

import asyncio
import re
import subprocess
from pathlib import Path

import pytest
import torch
from prometheus_client import CollectorRegistry
from redis.exceptions import ConnectionError as Unreachable
from redis.exceptions import NoPermissionError

from foredraft.errors import SetupError
from foredraft_cli.doctor.findings import Status
from foredraft_cli.doctor.host import check_redis
from foredraft_common.membership import Leases
from foredraft_common.redis_link import RedisLink, connect
from foredraft_common.secret import ClusterSecret
from foredraft_kv.redis_tier import RedisTier
from foredraft_proto.v1 import generation_pb2
from support.certificates import self_signed
from support.processes import refusing_port, wait_until
from support.redis_server import SECRET, RedisServer

SECURITY = (Path(__file__).parents[2] / "docs" / "security.md").read_text()
PARAMS = re.search(r"ACL SETUSER foredraft on >PASSWORD (.*)", SECURITY)[1].split()


def link_to(url):
    return RedisLink(url, ClusterSecret(SECRET.encode()), CollectorRegistry())


def add_user(redis, without=None):
    params = [rule for rule in PARAMS if rule != without]
    redis.client.execute_command("ACL", "SETUSER", "pod", "reset", "on", ">a/b@c", *params)
    return redis.url.replace("//", "//pod:a%2Fb%40c@", 1)


def test_the_documented_user_may_do_all_that_pods_and_the_doctor_do(redis):
    url = add_user(redis)
    link = link_to(url)
    tier, leases = RedisTier(link, 64), Leases(link, "chat")
    block = torch.arange(64, dtype=torch.uint8)[None]
    assert tier.write([b"a"], block) and torch.equal(tier.read([b"a"]), block)
    assert tier.refresh_ttl([b"a", b"b"]) == [b"b"]
    redis.client.set(tier.name(b"a"), "spoiled")
    assert not len(tier.read([b"a"]))
    asyncio.run(leases.renew("one", generation_pb2.Member(address="127.0.0.1:1")))
    assert len(asyncio.run(leases.read())) == 1
    asyncio.run(leases.withdraw("one"))
    assert asyncio.run(leases.read()) == []
    assert check_redis(url)[0] == Status.ok
    assert redis.client.dbsize() == 0


def test_the_doctor_notices_any_rule_that_is_missing(redis):
    for rule in PARAMS:
        with pytest.raises(NoPermissionError):
            check_redis(add_user(redis, without=rule))
        assert all(redis.client.ttl(key) > 0 for key in redis.client.scan_iter()), rule


def test_a_user_that_may_not_ping_comes_back_after_an_outage(redis):
    link = link_to(add_user(redis, without="+ping"))
    redis.kill()
    assert link.call(lambda client: client.mget("foredraft:kv:a")) is None
    redis.start()
    add_user(redis, without="+ping")
    assert wait_until(lambda: link.call(lambda client: client.mget("foredraft:kv:a")), 10) == [None]


def test_writes_follow_the_address_to_a_new_primary(redis, program, tmp_path_factory):
    address = tmp_path_factory.mktemp("redis") / "primary"
    address.symlink_to(redis.url.removeprefix("unix://"))
    link = link_to(f"unix://{address}")
    assert link.call(lambda client: client.set("a", 1))
    with RedisServer(program("redis-server")) as successor, refusing_port() as port:
        address.unlink()
        address.symlink_to(successor.url.removeprefix("unix://"))
        redis.client.replicaof("127.0.0.1", port)
        wait_until(lambda: link.call(lambda client: client.set("a", 2)), 5)
        assert successor.client.get("a") == b"2"


@pytest.mark.parametrize("password", ["hush/x", "hush#x", "hush?x", "4711/x", "4711#x", "4711?x", "[hush]"])
def test_a_password_that_is_not_encoded_is_refused_and_not_shown(password):
    with pytest.raises(SetupError, match="percent-encode") as refusal:
        connect(f"rediss://pod:{password}@127.0.0.1:1")
    assert not re.search("hush|4711", str(refusal.value))


@pytest.mark.parametrize("url", ["redis://:a@b@[::1]:1/2", "redis://[::1]?password=a@b", "unix://:a@b@/c@d"])
def test_an_at_sign_that_is_read_right_is_let_through(url):
    assert connect(url).get_connection_kwargs()["password"] == "a@b"


def test_tls_checks_the_server_and_can_show_a_certificate(program, tmp_path):
    chain, key = self_signed(program("openssl"), tmp_path, "127.0.0.1")
    with refusing_port() as port:
        url = f"rediss://127.0.0.1:{port}"
    files = ["--tls-cert-file", chain, "--tls-key-file", key, "--tls-ca-cert-file", chain]
    places = ["--bind", "127.0.0.1", "127.0.0.2", "--port", "0", "--tls-port", str(port), "--save", ""]
    authority, own = f"?ssl_ca_certs={chain}", f"&ssl_certfile={chain}&ssl_keyfile={key}"
    command = [program("redis-server"), *places, *files]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as server:
        try:
            link = link_to(url + authority + own)
            wait_until(lambda: link.call(lambda client: client.ping()), 20)
            assert "values move" in check_redis(url + authority + own)[1]
            for bad, cause in [
                (url, "self.signed"),
                (url.replace(".1:", ".2:") + authority + own, "mismatch"),
                (url + authority, None),
            ]:
                with pytest.raises(Unreachable, match=cause):
                    check_redis(bad)
        finally:
            server.kill()
