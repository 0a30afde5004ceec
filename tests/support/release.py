"""A Helm release of a tiny model, and a client that keeps it busy."""

import base64
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from foredraft import Client
from support.control_plane import CHART
from support.metrics import scrape
from support.processes import wait_until

_POLL_SECONDS = 0.25
# Two cores cannot show scaling, so a step takes as long as the pod's environment says.
_PACED = """
import os, sys, time
if seconds := float(os.environ.get("STEP_SECONDS", 0)):
    from foredraft_engine.runner import Runner
    execute = Runner.execute
    def paced(*arguments):
        due = time.monotonic() + seconds * (len(arguments[1]) if "EACH_REQUEST" in os.environ else 1)
        result = execute(*arguments)
        time.sleep(max(0, due - time.monotonic()))
        return result
    Runner.execute = paced
from foredraft_cli.main import main
main()
"""
PACED_COMMAND = (sys.executable, "-c", _PACED)
# The last --device wins, so these pods ask for GPUs and compute without.
POD_FLAGS = ["--device=cpu", "--threads=1", "--kv-cache-tokens=65536"]
_VALUES = {
    "model": {"name": "/models/first", "cache": {"persistentVolumeClaim": {"claimName": "models"}}},
    "env": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
    "router": {"replicas": 1, "maxConnectionAgeSeconds": 1},
    "verifier": {"args": POD_FLAGS},
    "drafter": {"args": POD_FLAGS},
    "autoscaling": {"mode": "off"},
}


def paced(seconds, *, each_request=False):
    each = [{"name": "EACH_REQUEST", "value": "1"}] if each_request else []
    return [{"name": "STEP_SECONDS", "value": str(seconds)}, *each]


def _merged(base, changes):
    both = (key for key in changes if isinstance(base.get(key), dict) and changes[key] is not None)
    return base | changes | {key: _merged(base[key], changes[key]) for key in both}


class Release:
    """`name` begins the objects' names. Helm knows the release by it too, unless there is a `helm_name`."""

    def __init__(self, kubelet, name, folder, helm_name=None):
        self.name, self.kubelet, self._helm_name = name, kubelet, helm_name or name
        self._values, self._file = _VALUES, folder / f"{name}.json"

    def helm(self, command, *arguments):
        return self.kubelet.plane.helm(self.kubelet.namespace, command, self._helm_name, *arguments)

    def apply(self, **changes):
        """Installs or upgrades, without waiting."""
        self._values = _merged(self._values, changes)
        self._file.write_text(json.dumps(self._values))
        return self.helm("upgrade", CHART, "--install", "--values", self._file)

    def get(self, path, **query):
        return self.kubelet.plane.call("GET", self.kubelet.namespace, path, **query)

    def pods(self, component):
        """Those whose process has not ended."""
        labels = {"app.kubernetes.io/instance": self.name, "app.kubernetes.io/component": component}
        return [pod for pod in self.kubelet.selected(labels) if not pod.ended]

    def metrics(self, pod):
        return scrape(f"http://{pod.host}:8000/metrics")

    @property
    def host(self):
        return self.kubelet.service_hosts[f"{self.name}-router.{self.kubelet.namespace}.svc"]

    @property
    def api_key(self):
        """The one that the chart makes, once its Job has run."""
        data = self.wait(lambda: self.get(f"secrets/{self.name}-api-key").get("data", {}).get("api-key"))
        return base64.b64decode(data).decode()

    def client(self, api_key=None):
        """It does not resume, so that it hides no failure."""
        key = self.api_key if api_key is None else api_key
        return Client(f"{self.host}:50051", api_key=key, timeout=240, resume_timeout=0)

    def wait(self, condition, seconds=240):
        """Fails at once if a pod has crashed."""

        def holds():
            time.sleep(_POLL_SECONDS)
            for pod in self.kubelet.selected({}):
                assert not pod.failure and (pod.deleted or not any(pod.exit_codes)), pod.failure or pod.output
            return condition()

        return wait_until(holds, seconds)

    def settle(self):
        """Waits until every Deployment has rolled out, and the old pods are gone."""

        def has_rolled_out(deployment):
            status, wanted = deployment["status"], deployment["spec"]["replicas"]
            counts = {status.get(key, 0) for key in ("replicas", "updatedReplicas", "readyReplicas")}
            running = len(self.pods(deployment["metadata"]["labels"]["app.kubernetes.io/component"]))
            current = status.get("observedGeneration") == deployment["metadata"]["generation"]
            return current and counts == {wanted} == {running}

        selector = f"app.kubernetes.io/instance={self.name}"
        self.wait(lambda: all(map(has_rolled_out, self.get("deployments", labelSelector=selector)["items"])))


class Load:
    """Calls `ask` over and over on several threads. Leaving the context raises the first failure."""

    def __init__(self, ask, threads=2, pause=0.05):
        self.answers, self._stop = [], threading.Event()
        self._pool = ThreadPoolExecutor(threads)
        self._loops = [self._pool.submit(self._repeat, ask, pause) for _ in range(threads)]

    def _repeat(self, ask, pause):
        while not self._stop.wait(pause):
            self.answers.append(ask())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._pool.shutdown(wait=False)
        for loop in self._loops:
            loop.result(240)
