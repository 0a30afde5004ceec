"""`serve --routers`: several routers behind one pair of ports."""

import os
import signal
import socket
from contextlib import ExitStack
from dataclasses import replace

import httpx
import pytest

from foredraft import Client, ForedraftError
from foredraft.errors import SetupError
from foredraft_cli.shared_ports import metrics_endpoints, reserved
from foredraft_common.rpc import Endpoint
from support.metrics import scrape
from support.processes import Cluster, is_alive, run, wait_until

LONG = {"max_tokens": 60_000, "ignore_eos": True}


def test_a_reserved_port_takes_routers_and_no_other_server_even_while_no_router_runs():
    with reserved([Endpoint()]) as (port,):
        endpoint = Endpoint(port=port)
        for _ in range(2):
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection((endpoint.host, port), 5)
            with pytest.raises(SetupError, match="already in use"), reserved([endpoint]):
                pass
            with replace(endpoint, shared=True).bind(), replace(endpoint, shared=True).bind():
                socket.create_connection((endpoint.host, port), 5).close()
    endpoint.check()


def test_the_port_of_a_server_that_has_just_ended_can_be_shared():
    with Endpoint().bind() as earlier, socket.create_connection(earlier.getsockname(), 5):
        endpoint = Endpoint(port=earlier.getsockname()[1])
        earlier.accept()[0].close()
    with reserved([endpoint]) as ports:
        replace(endpoint, shared=True).check()
    assert ports == [endpoint.port]


def test_metrics_ports_count_up_from_the_given_one():
    assert [one.port for one in metrics_endpoints(Endpoint(port=8000), 3, 9100)] == [9100, 9101, 9102]
    for routers, port, cause in ((1, 9100, "needs --routers"), (2, 65535, "no room")):
        with pytest.raises(SetupError, match=cause):
            metrics_endpoints(Endpoint(), routers, port)


def routers_of(client):
    """The one that answers comes first."""
    return [member for member in client.status().members if member.role == "router"]


def client_of_each(stack, address):
    clients = {}

    def connect():
        client = stack.enter_context(Client(address, resume_timeout=0))
        clients.setdefault(routers_of(client)[0].pid, client)
        return len(clients) == 2

    wait_until(connect)
    return clients


@pytest.fixture(scope="module")
def shared(endless):
    with Cluster(endless, "--routers=2", "--threads=1") as cluster:
        yield cluster


@pytest.mark.full
def test_both_ports_reach_every_router_and_each_has_its_own_metrics(shared):
    with ExitStack() as stack:
        clients = client_of_each(stack, shared.address)
        for client in clients.values():
            client.generate("abc", max_tokens=2)
            routers = routers_of(client)
            assert {one.pid for one in routers} == clients.keys()

    def answered():
        return [scrape(one.metrics_url)("requests_total", outcome="ok") for one in routers]

    def post():
        body = {"prompt": "abc", "max_tokens": 2}
        httpx.post(f"{shared.url}/v1/completions", json=body, trust_env=False).raise_for_status()
        return min(answered()) > 1

    assert answered() == [1, 1]
    wait_until(post)
    assert httpx.get(f"{shared.url}/metrics", trust_env=False).status_code == 404
    table = run("status", "--address", shared.address).stdout
    assert all(one.metrics_url in table for one in routers) and "2 routers share" in shared.output


@pytest.mark.full
def test_another_serve_cannot_join_the_ports(shared, endless):
    for flag, taken in (("--port", shared.address), ("--http-port", shared.url)):
        port = taken.rpartition(":")[2]
        done = run("serve", endless, "--routers=2", "--port=0", "--http-port=0", f"{flag}={port}")
        assert done.returncode == 1 and "already in use" in done.stderr


@pytest.mark.full
def test_controls_work_whichever_router_they_reach(shared):
    with ExitStack() as stack:
        clients = client_of_each(stack, shared.address).values()
        for state, off in (("off", ["transfer"]), ("on", [])):
            assert run("switch", "transfer", state, "--address", shared.address).returncode == 0
            assert [list(client.status().switched_off) for client in clients] == [off, off]
        for client in clients:
            stream = client.stream("abc", **LONG)
            next(stream)
            request_id = [one for one in shared.records if one["message"] == "request started"][-1][
                "request_id"
            ]
            assert run("cancel", request_id, "--address", shared.address).returncode == 0
            with pytest.raises(ForedraftError) as ending:
                stream.result()
            assert ending.value.reason == "CANCELLED_BY_OPERATOR"


@pytest.mark.full
def test_a_draining_router_leaves_the_ports_and_comes_back_with_its_metrics_address(shared):
    with ExitStack() as stack:
        (pid, leaving), (other, staying) = client_of_each(stack, shared.address).items()
        url = routers_of(leaving)[0].metrics_url
        with leaving.stream("abc", **LONG) as stream:
            next(stream)
            os.kill(pid, signal.SIGTERM)
            wait_until(lambda: routers_of(staying)[1].problem == "it is draining")
            # Its own client reconnects too.
            wait_until(lambda: routers_of(leaving)[0].pid == other)
            for _ in range(10):
                assert httpx.get(f"{shared.url}/health", trust_env=False).status_code == 200
                with Client(shared.address) as client:
                    assert routers_of(client)[0].pid == other
            assert scrape(url)("open_requests") == 1 and next(stream).token_ids
        wait_until(lambda: not is_alive(pid))
        gone = routers_of(staying)[1]
        assert (gone.ready, gone.metrics_url) == (False, url)
        wait_until(lambda: routers_of(staying)[1].ready)
        assert routers_of(staying)[1].metrics_url == url
        assert pid not in client_of_each(stack, shared.address)


@pytest.mark.full
def test_sigterm_drains_every_router_and_ctrl_c_cuts_that_short(endless):
    with Cluster(endless, "--routers=2", "--threads=1") as cluster, ExitStack() as stack:
        pids = [member.pid for member in cluster.members()]
        clients = client_of_each(stack, cluster.address).values()
        urls = [routers_of(client)[0].metrics_url for client in clients]
        streams = [client.stream("abc", **LONG) for client in clients]
        body = {"prompt": "abc", "stream": True, **LONG}
        post = httpx.stream("POST", f"{cluster.url}/v1/completions", json=body, trust_env=False)
        streams.append(stack.enter_context(post).iter_lines())
        assert all(map(next, streams))
        cluster.popen.terminate()
        wait_until(lambda: all(scrape(url)("draining") for url in urls))
        assert sum(scrape(url)("open_requests") for url in urls) == 3
        cluster.popen.send_signal(signal.SIGINT)
        assert cluster.popen.wait(30) == 0
        assert not any(map(is_alive, pids))
