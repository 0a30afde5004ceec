"""Blocks over a Gloo link from another process, which fails in every way."""

import json
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest import mock

import grpc
import psutil
import pytest
import torch
from typer.testing import CliRunner

from foredraft import ForedraftError
from foredraft.errors import SetupError
from foredraft_cli.doctor import peer
from foredraft_cli.main import app
from foredraft_kv.limits import PIECE_BYTES
from foredraft_kv.transfer import link
from foredraft_kv.transfer.connector import Connector
from foredraft_kv.transfer.link import DEADLINE_SECONDS
from foredraft_kv.transfer.receiver import Receiver
from foredraft_kv.transfer.sender import nccl_problem
from foredraft_proto.internal import transfer_pb2, transfer_pb2_grpc
from support.blocks import FAULT_SIGNALS, LARGE_BLOCK_BYTES, contents, keys_for
from support.processes import Forked, Role, wait_until

KEYS = keys_for(16)
CONNECTOR = Connector("127.0.0.1", torch.device("cpu"))


class Sender(Role):
    def __init__(self, port=0):
        program = "import sys; sys.path.append('.'); from support import blocks; blocks.main()"
        super().__init__(port, command=Forked(("-c", program)), cwd=Path(__file__).parents[1])
        self._faults = 0

    def next_send_will(self, fault):
        self._faults += 1
        self.popen.send_signal(FAULT_SIGNALS[fault])
        self.expect(f"fault {self._faults}: will {fault}")

    def freeze_during(self, pool, receiver):
        """Returns the future of a pull that the sender has agreed to, and has sent nothing for."""
        receive, waiting = link.LocalLink.receive, threading.Event()

        # No data flows before it is asked for, so the freeze cannot come too late.
        def freeze_and_receive(*arguments):
            self.expect("about to send")
            self.popen.send_signal(signal.SIGSTOP)
            wait_until(lambda: psutil.Process(self.popen.pid).status() == psutil.STATUS_STOPPED)
            work = receive(*arguments)
            waiting.set()
            return work

        self.next_send_will("dawdle")
        with mock.patch.object(link.LocalLink, "receive", freeze_and_receive):
            pulling = pool.submit(receiver.pull, KEYS[:2])
            assert waiting.wait(60), pulling
        return pulling


@pytest.fixture(scope="module")
def sender():
    with Sender() as running:
        yield running


def receiver_from(sender, block_bytes=LARGE_BLOCK_BYTES):
    return closing(Receiver(sender.address, block_bytes, CONNECTOR))


def assert_pulls(receiver, keys):
    assert torch.equal(receiver.pull(keys), contents(keys, LARGE_BLOCK_BYTES))


def test_large_prefixes_come_in_pieces_over_links_that_know_nothing_of_each_other(sender):
    with receiver_from(sender) as one, receiver_from(sender) as other, ThreadPoolExecutor(4) as pool:
        list(pool.map(assert_pulls, [one, other] * 4, [KEYS[at : at + 3] for at in range(8)]))
        assert len(one.pull(KEYS)) == 6
        assert len(one.pull([KEYS[0], b"absent", KEYS[2]])) == 1
        assert len(one.pull([b"absent"])) == 0
        assert one.transport == "gloo"
        assert not torch.distributed.is_initialized()
        hosts = {connection.laddr.ip for connection in psutil.Process(sender.popen.pid).net_connections()}
        assert hosts <= {"127.0.0.1", "::ffff:127.0.0.1"}


def test_nccl_needs_another_gpu_for_each_rank():
    assert not nccl_problem(["a", "b"], ["b", "a"])
    assert "same GPU" in nccl_problem(["a", "b"], ["c", "b"])
    assert "no GPU" in nccl_problem([""], ["a"])
    assert "no GPU" in nccl_problem(["a"], ["b", "c"])


def test_a_probe_gets_filler_of_any_layout_and_none_of_the_cache(sender):
    with closing(Receiver(sender.address, 64, CONNECTOR, probe=True)) as receiver:
        assert torch.equal(receiver.pull([KEYS[0], b"absent"]), torch.zeros(2, 64, dtype=torch.uint8))
    huge = Receiver(sender.address, PIECE_BYTES + 1, CONNECTOR, probe=True)
    with closing(huge), pytest.raises(ForedraftError, match="a probe's blocks may have 1 to"):
        huge.pull(KEYS[:1])


def test_doctor_reports_a_peers_transport_and_bandwidth(sender):
    address = sender.address.replace("127.0.0.1", "localhost")
    with mock.patch.object(peer, "Receiver", wraps=Receiver) as made:
        done = CliRunner().invoke(app, ["doctor", "--only=peer", f"--peer={address}", "--json"])
    (check,) = json.loads(done.stdout)["checks"]
    assert (done.exit_code, check["status"]) == (0, "ok"), check
    assert float(re.match(r"gloo carries ([\d.]+) GB/s", check["detail"])[1]) > 0
    assert made.call_args.args[2]._host == "127.0.0.1"
    assert "is not HOST:PORT" in CliRunner().invoke(app, ["doctor", "--peer=nowhere"]).output


def test_doctor_listens_beyond_loopback_only_if_told_to(sender, monkeypatch):
    monkeypatch.setattr(peer, "facing_host", lambda address: "192.0.2.1")
    with pytest.raises(SetupError, match="Pass --insecure"):
        peer.check_peer(sender.address, torch.device("cpu"), insecure=False)


def test_another_layout_is_refused(sender):
    with receiver_from(sender, 64) as receiver, pytest.raises(ForedraftError) as refusal:
        receiver.pull(KEYS)
    assert refusal.value.reason == "LAYOUT_MISMATCH"


def test_an_unknown_link_is_refused_on_the_control_channel(sender):
    with grpc.insecure_channel(sender.address) as channel, pytest.raises(grpc.RpcError, match="no such link"):
        request = transfer_pb2.PullRequest(link_id="made up", keys=KEYS)
        next(transfer_pb2_grpc.TransferServiceStub(channel).Pull(request, timeout=30))


def test_a_sender_that_fails_just_after_agreeing_says_why(sender):
    with receiver_from(sender) as receiver:
        sender.next_send_will("fail")
        with pytest.raises(ForedraftError, match="out of buffers"):
            receiver.pull(KEYS[:2])
        assert_pulls(receiver, KEYS[2:4])


def test_a_senders_reason_is_heard_when_its_link_closes_before_receiving_starts(sender):
    with receiver_from(sender) as receiver:
        sender.next_send_will("fail")
        closed = mock.patch.object(link.LocalLink, "receive", side_effect=RuntimeError("closed by peer"))
        with closed, pytest.raises(ForedraftError, match="out of buffers"):
            receiver.pull(KEYS[:2])
        assert_pulls(receiver, KEYS[2:4])


def test_a_sender_that_wakes_after_the_deadline_corrupts_nothing(sender):
    with receiver_from(sender) as receiver, ThreadPoolExecutor(1) as pool:
        try:
            started, pulling = time.monotonic(), sender.freeze_during(pool, receiver)
            assert isinstance(pulling.exception(60), ForedraftError)
            assert time.monotonic() - started < 3 * DEADLINE_SECONDS
        finally:
            sender.popen.send_signal(signal.SIGCONT)
        for at in range(2, 14, 2):
            assert_pulls(receiver, KEYS[at : at + 2])


@pytest.mark.full
def test_a_sender_dies_in_mid_transfer_and_another_takes_its_address():
    with Sender() as first, receiver_from(first) as cut, receiver_from(first) as idle:
        port = first.address.rpartition(":")[2]
        assert_pulls(idle, KEYS[:1])
        with ThreadPoolExecutor(1) as pool:
            pulling = first.freeze_during(pool, cut)
            first.popen.kill()
            assert isinstance(pulling.exception(60), ForedraftError)
        with Sender(port) as second:
            assert second.address == first.address
            assert_pulls(cut, KEYS[2:4])
            assert_pulls(idle, KEYS[4:6])
