import os
import shutil
import signal
import socket
import threading
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest

from foredraft.errors import SetupError, UnavailableError
from foredraft_engine.backends.choice import BackendChoice
from foredraft_engine.step import Segment
from foredraft_verifier.ranks.plan import Plan
from support.logits import error, load, our_logits
from support.processes import Cluster, Role, is_alive, run_json, wait_until
from support.ranks import on_ranks, ray_processes
from support.ray_cluster import RayCluster
from support.rig import random_tokens

STEP = [Segment([5, 6], [0], 0, 0, 1)]


def wait_until_gone(pids):
    wait_until(lambda: not any(map(is_alive, pids)), 30)


@pytest.mark.full
@pytest.mark.parametrize(
    ("harm", "cause", "decoding"),
    [
        (signal.SIGKILL, "died", False),
        (signal.SIGKILL, "died", True),
        (signal.SIGSTOP, "froze", True),
        (signal.SIGSTOP, "froze", False),
    ],
)
def test_a_rank_that_dies_or_freezes_is_named_and_ends_the_others(target, harm, cause, decoding):
    with on_ranks(target) as model:
        victim = model.ranks[1].pid
        everything = [one.pid for one in ray_processes(victim)]
        threading.Timer(0.3, os.kill, (victim, harm)).start()
        started = time.monotonic()
        with pytest.raises(UnavailableError, match=rf"rank 1 \(process {victim} on .*\) {cause}"):
            while time.monotonic() < started + 15:
                if decoding or model.problem():
                    model.execute(STEP, [])
                else:
                    time.sleep(0.05)
        assert time.monotonic() < started + 15
        assert cause in model.problem()
        with pytest.raises(UnavailableError):
            model.storage.read_blocks([0])
        wait_until_gone(everything)


@pytest.mark.full
def test_a_rank_that_dies_while_loading_is_named(target):
    ours, known = psutil.Process(), set(psutil.Process().children(recursive=True))
    everything = []

    def find_loading_rank():
        for one in set(ours.children(recursive=True)) - known:
            try:
                if "libtorch" in Path(f"/proc/{one.pid}/maps").read_text():
                    return one if "RankActor" in " ".join(one.cmdline()) else None
            except (OSError, psutil.Error):
                continue
        return None

    def kill():
        victim = wait_until(find_loading_rank, 120)
        everything.extend(one.pid for one in ray_processes(victim.pid))
        victim.kill()

    threading.Thread(target=kill, daemon=True).start()
    with pytest.raises(SetupError, match=r"did not start: rank \d \(process .*\) died"), on_ranks(target):
        pass
    assert everything
    wait_until_gone(everything)


@pytest.mark.full
def test_a_ranks_own_error_reaches_the_user(target, tmp_path):
    folder = shutil.copytree(target, tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"")
    with pytest.raises(SetupError, match=r"rank \d .*cannot read the weights in"), on_ranks(folder):
        pass


@pytest.mark.full
@pytest.mark.parametrize(("harm", "cause"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "was silent")])
def test_losing_rays_driver_is_a_problem_too(target, harm, cause):
    with on_ranks(target) as model:
        everything = ray_processes(model.ranks[0].pid)
        everything[0].send_signal(harm)
        assert f"Ray's driver {cause}" in wait_until(model.problem, 25)
    wait_until_gone([one.pid for one in everything])


@pytest.mark.full
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_ray_and_the_ranks_end_with_the_verifier(target, ending):
    with Role("verifier", target, "--tp=2", "--device=cpu", "--port=0") as verifier:
        assert verifier.address
        everything = psutil.Process(verifier.popen.pid).children(recursive=True)
        ranks = [one for one in everything if "RankActor" in " ".join(one.cmdline())]
        assert len(ranks) == 2
        home = Path(ray_processes(ranks[0].pid)[0].environ()["HOME"])
        ranks[0].suspend()
        verifier.popen.send_signal(ending)
        assert verifier.popen.wait(30) == (0 if ending == signal.SIGTERM else -signal.SIGKILL)
        wait_until_gone([one.pid for one in everything])
        assert not home.exists()


@pytest.mark.full
def test_ranks_run_on_two_nodes_and_leave_the_cluster_running(target, monkeypatch):
    tokens = random_tokens(40)
    with RayCluster(cpus=(1, 1)) as cluster:
        for name, value in cluster.credentials.items():
            monkeypatch.setenv(name, value)
        with on_ranks(target, ray=cluster.address) as model:
            assert len({rank.node_id for rank in model.ranks}) == 2
            assert error(our_logits(model, tokens), our_logits(load(target, None), tokens)) < 0.01
            os.kill(model.ranks[1].pid, signal.SIGSTOP)
            assert "froze" in wait_until(model.problem, 15)
        wait_until_gone([rank.pid for rank in model.ranks])
        assert [one.name() for one in cluster.process.children() if is_alive(one.pid)].count("raylet") == 2


@pytest.mark.full
def test_a_cluster_without_room_says_what_it_has(target, monkeypatch):
    with RayCluster(cpus=(2,)) as cluster:
        for name, value in cluster.credentials.items():
            monkeypatch.setenv(name, value)
        cause = "no room for 2 ranks .* one CPU and one GPU, and the cluster has 2 CPUs and 0 GPUs free"
        with pytest.raises(SetupError, match=cause), on_ranks(target, device="cuda", ray=cluster.address):
            pass


def test_a_node_beyond_loopback_is_refused_before_any_rank_listens(monkeypatch):
    from foredraft_verifier.ranks import rank_group

    ranks = rank_group.RankGroup(Plan("", 1, BackendChoice("cpu"), ray_address="127.0.0.1:1"), print)
    actor = mock.Mock(**{"address.remote.return_value": "192.0.2.1"})
    ranks._actors, ranks._place, ranks._finish = [actor], lambda: None, list
    monkeypatch.setattr(rank_group, "node_address", lambda: "127.0.0.1")
    with pytest.raises(SetupError, match=r"at 192\.0\.2\.1: .* Pass --insecure"):
        ranks.start("")
    assert not actor.start.remote.called


def test_a_cluster_that_is_not_there_is_named(target):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(SetupError, match=f"cannot reach Ray at {address}"), on_ranks(target, ray=address):
            pass


@pytest.mark.full
def test_a_pause_of_the_verifier_or_of_rays_driver_is_blamed_on_no_rank(target):
    with Cluster(target, "--tp=2", "--device=cpu", "--draft", target, "--placement=colocated") as cluster:
        verifier = psutil.Process(cluster.member("verifier").pid)
        (driver,) = verifier.children()
        ask = ("generate", "hi", f"--address={cluster.address}", "--seed=1", "--max-tokens=30")
        before = run_json(*ask, "--speculation=off")
        for paused, seconds in ((driver, 7), (verifier, 7)):
            paused.suspend()
            time.sleep(seconds)
            paused.resume()
        wait_until(cluster.is_idle)
        assert run_json(*ask)["token_ids"] == before["token_ids"]
        assert cluster.member("verifier").pid == verifier.pid
