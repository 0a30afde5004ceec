"""What ranks get from a real Ray that is told of GPUs. They load nothing, so none need exist."""

import json
import shutil
import sys
from contextlib import contextmanager

import psutil
import pytest

from foredraft_verifier.ranks import private_ray
from support.processes import Process, wait_until
from support.ray_cluster import kill_family

_PLACE_RANKS = """
import json, os, sys, time
import ray
from foredraft_engine.backends.choice import BackendChoice
from foredraft_verifier.ranks import driver
from foredraft_verifier.ranks.plan import Plan
from foredraft_verifier.ranks.rank_group import RankGroup

def look(actor):
    os.write(1, f"NCCL INFO from process {os.getpid()} ends\\n".encode())
    return {name: value for name, value in os.environ.items() if name.startswith(("CUDA", "NCCL", "TRITON"))}

plan = Plan("", 2, BackendChoice("cuda", "cuda"), ray_address=sys.argv[1] or None)
driver._start_private_ray(plan, os.environ["HOME"])
team = RankGroup(plan, lambda progress: None)
team._place()
print("ranks have", json.dumps(ray.get([actor.__ray_call__.remote(look) for actor in team._actors])))
sys.stdout.flush()
time.sleep(120)
"""


@contextmanager
def placed(address="", **node_variables):
    """Yields the driver and each rank's variables. An `address` only makes Ray count as a user's."""
    home = private_ray.make_home()
    variables = private_ray.environment(home) | {"CUDA_VISIBLE_DEVICES": "GPU-f00,7,2"} | node_variables
    with Process(address, command=(sys.executable, "-c", _PLACE_RANKS), env=variables) as driver:
        family = psutil.Process(driver.popen.pid)
        try:
            yield driver, json.loads(driver.expect(r"ranks have (.*\])", 100)[1])
        finally:
            kill_family(family)
            shutil.rmtree(home, ignore_errors=True)


@pytest.mark.full
def test_private_ranks_get_a_listed_gpu_each_and_the_users_variables_and_can_be_heard(monkeypatch):
    users = {"NCCL_DEBUG": "INFO", "TRITON_CACHE_DIR": "/kernels"}
    for name, value in (users | {"FOREDRAFT_DEBUG": "1"}).items():
        monkeypatch.setenv(name, value)
    with placed() as (driver, ranks):
        assert {rank["CUDA_VISIBLE_DEVICES"] for rank in ranks} == {"GPU-f00", "7"}
        assert all(users.items() <= rank.items() for rank in ranks)
        assert {rank["NCCL_NVLS_ENABLE"] for rank in ranks} == {"0"}
        wait_until(lambda: driver.output.count(" ends\n") == 2, 20)


@pytest.mark.full
def test_ranks_get_a_gpu_each_and_no_nvls_whatever_a_clusters_nodes_say():
    nodes = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1", "NCCL_NVLS_ENABLE": "1"}
    with placed("127.0.0.1:1", **nodes) as (_, ranks):
        assert {rank["NCCL_NVLS_ENABLE"] for rank in ranks} == {"0"}
        assert {rank["CUDA_VISIBLE_DEVICES"] for rank in ranks} == {"GPU-f00", "7"}


def test_nccl_is_held_to_loopback_only_where_the_pod_is(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "eth1")
    hosts = ("127.0.0.2", "192.0.2.1")
    assert [private_ray.environment(tmp_path, host)["NCCL_SOCKET_IFNAME"] for host in hosts] == ["lo", "eth1"]
