"""When a link uses NCCL, and what that may cost. Gloo carries the links that here claim to be NCCL."""

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from prometheus_client import CollectorRegistry

from foredraft import ForedraftError
from foredraft_common import rpc
from foredraft_kv import groups
from foredraft_kv.limits import MAX_NCCL_LINKS, NCCL_LINK_CTAS
from foredraft_kv.metrics import KvMetrics
from foredraft_kv.transfer import connector, link
from foredraft_kv.transfer.connector import Connector
from foredraft_kv.transfer.link import GLOO, NCCL, Link, LocalLink
from foredraft_kv.transfer.receiver import Receiver
from foredraft_kv.transfer.sender import TransferService
from support.blocks import contents, keys_for, local_blocks
from support.processes import wait_until

KEYS, CPU = keys_for(4), torch.device("cpu")


class OnGpu(Connector):
    def __init__(self, gpu):
        super().__init__("127.0.0.1", CPU)
        self.gpus = lambda on_ranks: [gpu]


@pytest.fixture
def nccl(monkeypatch):
    """Links connect while `ready` is set, and fail while there is a `problem`."""
    state = SimpleNamespace(ready=threading.Event(), problem="", pieces=0, links=[])
    state.ready.set()

    class Pretended(Link):
        def __init__(self, *place):
            super().__init__(NCCL)
            self.inner = LocalLink(GLOO, *place)
            self.receive = self.inner.receive
            state.links.append(self)

        def meet(self, theirs):
            if state.problem:
                raise RuntimeError(state.problem)
            entries, is_up = self.inner.meet(theirs)
            return entries, is_up and state.ready.is_set()

        def send(self, *piece):
            if state.problem:
                raise RuntimeError(state.problem)
            state.pieces += 1
            self.inner.send(*piece)

        def close(self):
            self.closed = True
            self.inner.close()

        receive = None

    monkeypatch.setattr(
        connector,
        "LocalLink",
        lambda kind, *place: Pretended(*place) if kind == NCCL else LocalLink(kind, *place),
    )
    return state


@pytest.fixture
def address(nccl):
    """Of a sender on the GPU `a`."""
    local, stop, started = local_blocks(4), threading.Event(), []
    local.copy_in(KEYS, contents(KEYS))

    async def serve():
        server = rpc.Server(rpc.Endpoint(port=0), [TransferService.NAME])
        with closing(
            TransferService(local, OnGpu("a"), KvMetrics(CollectorRegistry()), lambda: True)
        ) as service:
            service.add_to(server)
            async with server.running():
                started.append(server.address)
                await asyncio.to_thread(stop.wait, 300)

    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(asyncio.run, serve())
        wait_until(lambda: started or serving.done())
        yield started[0]
        stop.set()


def pull_twice(receiver):
    """Returns the transport of the second pull, which follows the attempt to connect NCCL."""
    for _ in range(2):
        transport = receiver.transport
        assert torch.equal(receiver.pull(KEYS), contents(KEYS))
        receiver.wait_for_nccl()
    return transport


def test_gloo_carries_pieces_for_as_long_as_nccl_takes_to_connect(nccl, address):
    nccl.ready.clear()
    with closing(Receiver(address, 32, OnGpu("b"))) as receiver:
        for _ in range(3):
            assert torch.equal(receiver.pull(KEYS), contents(KEYS))
        wait_until(lambda: len(nccl.links) == 2)
        assert (receiver.transport, nccl.pieces) == (GLOO, 0)
        nccl.ready.set()
        receiver.wait_for_nccl()
        assert (pull_twice(receiver), nccl.pieces, len(nccl.links)) == (NCCL, 2, 2)


@pytest.mark.parametrize(("gpu", "problem"), [("b", "unhandled system error"), ("a", "same GPU")])
def test_gloo_stays_where_nccl_cannot_connect(nccl, address, gpu, problem):
    nccl.problem = problem if gpu == "b" else ""
    with closing(Receiver(address, 32, OnGpu(gpu))) as receiver:
        assert pull_twice(receiver) == GLOO
        assert problem in receiver.nccl_problem
        # It was tried once, and left nothing behind on this side.
        assert nccl.links[0].closed and len(nccl.links) <= 2


def test_gloo_takes_over_from_a_link_that_broke(nccl, address):
    with closing(Receiver(address, 32, OnGpu("b"))) as receiver:
        assert pull_twice(receiver) == NCCL
        nccl.problem = "remote error"
        with pytest.raises(ForedraftError, match="remote error"):
            receiver.pull(KEYS)
        assert pull_twice(receiver) == GLOO
        assert [one.closed for one in nccl.links] == [True, True]


def test_a_pod_has_only_so_many_nccl_links_and_an_idle_one_gives_way(nccl, address):
    receivers = [Receiver(address, 32, OnGpu("b")) for _ in range(MAX_NCCL_LINKS + 2)]
    *first, last = receivers
    assert list(map(pull_twice, first)) == [NCCL] * MAX_NCCL_LINKS + [GLOO]
    assert "links are in use" in first[-1].nccl_problem
    # The sender's end of the first.
    nccl.links[1].used_at -= 1000
    assert pull_twice(last) == NCCL
    assert nccl.links[1].closed
    assert torch.equal(first[0].pull(KEYS), contents(KEYS))
    for receiver in receivers:
        receiver.close()


def test_no_failure_of_a_group_may_end_the_process_and_a_link_is_bounded(monkeypatch):
    seen = {}
    kind = mock.Mock(side_effect=lambda *arguments: seen.update(os.environ))
    monkeypatch.setattr(groups.distributed, "ProcessGroupNCCL", kind, raising=False)
    names = ["ASYNC_ERROR_HANDLING", "DUMP_ON_TIMEOUT", "ENABLE_MONITORING"]
    # As Ray and some base images set them.
    with mock.patch.dict(os.environ, {f"TORCH_NCCL_{name}": "1" for name in names}):
        groups.nccl_group(None, 0, 2, "127.0.0.1", link_ctas=NCCL_LINK_CTAS)
    assert [seen[f"TORCH_NCCL_{name}"] for name in names] == ["0"] * 3
    assert 55 <= int(seen["TORCH_NCCL_NONBLOCKING_TIMEOUT"]) <= link.CONNECT_SECONDS[NCCL]
    config = kind.call_args.args[3].config
    assert (config.blocking, config.max_ctas) == (0, NCCL_LINK_CTAS)


def test_a_silent_peer_holds_up_no_stream_and_a_group_that_comes_up_late_is_aborted(monkeypatch):
    monkeypatch.setattr(link, "DEADLINE_SECONDS", 0.01)
    group, connected = mock.Mock(), threading.Event()
    group.recv().is_completed.return_value = False
    monkeypatch.setattr(LocalLink, "_connect_nccl", lambda *_: connected.wait(60) and group)
    early, late = (LocalLink(NCCL, link.RECEIVER, "127.0.0.1", CPU) for _ in range(2))
    early.close()
    connected.set()
    wait_until(lambda: group.abort.call_count == 1 and late.meet({})[1])
    with pytest.raises(RuntimeError, match="did not take part"):
        late.receive(1, 1, 1)()
    assert not group.recv().wait.called
    # NCCL calls aborted work completed, whatever has arrived.
    arrival = late.receive(1, 1, 2)
    late.close()
    group.recv().is_completed.return_value = True
    with pytest.raises(RuntimeError, match="closed during a transfer"):
        arrival()
