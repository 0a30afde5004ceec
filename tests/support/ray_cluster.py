"""A real Ray cluster of several nodes that keeps to loopback and asks no metadata server."""

import shutil
import sys
from contextlib import ExitStack, suppress

import psutil

from foredraft_verifier.ranks import private_ray
from support.processes import Process

# Not `ray start`, which refuses to add a node to a cluster that is kept on loopback.
_HOST_NODES = """
import os, sys, time
from ray.cluster_utils import Cluster
from foredraft_verifier.ranks import private_ray

cluster = Cluster(shutdown_at_exit=False)
for cpus in sys.argv[1:]:
    cluster.add_node(
        num_cpus=int(cpus),
        num_gpus=0,
        resources=private_ray.NO_TPUS,
        node_ip_address=private_ray.LOOPBACK,
        object_store_memory=private_ray.OBJECT_STORE_BYTES,
        temp_dir=os.environ["HOME"],
        include_dashboard=False,
        dashboard_agent_listen_port=0,
    )
print("the head is at", cluster.address, flush=True)
parent = os.getppid()
while os.getppid() == parent:
    time.sleep(1)
"""


class RayCluster:
    """A node for each count of `cpus`. Pass `address` to `--ray`, with `credentials` in the environment."""

    def __init__(self, cpus=(1, 1)):
        self._cpus = cpus

    def __enter__(self):
        with ExitStack() as stack:
            home = private_ray.make_home()
            stack.callback(shutil.rmtree, home, ignore_errors=True)
            # Ray's test cluster writes its address under RAY_TMPDIR, into a folder that it does not make.
            (home / "ray").mkdir()
            environment = private_ray.environment(home) | {"RAY_TMPDIR": str(home)}
            self.credentials = {name: environment[name] for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN")}
            nodes = Process(*self._cpus, command=(sys.executable, "-c", _HOST_NODES), env=environment)
            self.address = nodes.expect(r"the head is at (\S+)\n", 120)[1]
            self.process = psutil.Process(nodes.popen.pid)
            stack.enter_context(nodes)
            stack.callback(kill_family, self.process)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()


def kill_family(parent):
    with suppress(psutil.NoSuchProcess):
        for process in [*parent.children(recursive=True), parent]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
