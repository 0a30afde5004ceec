"""Stands in for the scheduler, one node's kubelet and the Services of a namespace."""

import threading
from contextlib import suppress
from functools import partial

import httpx

from support.pod_process import PodProcess
from support.service_proxy import ServiceProxy

GPU = "nvidia.com/gpu"
_SYNC_SECONDS = 0.25


def _gpus_of(pod):
    return sum(int(one["resources"].get("limits", {}).get(GPU, 0)) for one in pod["spec"]["containers"])


class Kubelet:
    """`programs` maps a container's first argument to a command, and `claims` a claim's name to a folder.

    A pod stays Pending until enough of the pretend `gpus` are free. `pods` keeps those that have ended.
    """

    def __init__(self, plane, namespace, folder, programs, claims, gpus):
        self.plane, self.namespace, self.programs, self.claims = plane, namespace, programs, claims
        self.gpus, self.pods, self.service_hosts = gpus, {}, {}
        self._folder, self._proxies, self._gpus_held = folder, [], {}
        self._hosts = (f"{plane.network}.{number}" for number in range(2, 255))
        self._closed, self._failure = threading.Event(), None
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._thread.join(60)
        for pod in self.pods.values():
            pod.abort()
            lines = [line for line in pod.output.splitlines() if '"request_id"' not in line]
            print(f"--- {pod.name} at {pod.host} exited with {pod.exit_codes}", *lines[-40:], sep="\n")
        for proxy in self._proxies:
            proxy.close()
        for failure in filter(None, [self._failure, *(pod.failure for pod in self.pods.values())]):
            raise failure

    def selected(self, labels):
        return [pod for pod in self.pods.copy().values() if labels.items() <= pod.labels.items()]

    def _run(self):
        try:
            while not self._closed.wait(_SYNC_SECONDS):
                # A test may have stopped the API server, or a pod may be gone by now.
                with suppress(httpx.HTTPError):
                    self._sync_services()
                    self._sync_pods()
        except Exception as error:
            self._failure = error

    def _sync_services(self):
        for service in self.plane.call("GET", self.namespace, "services")["items"]:
            name, spec = f"{service['metadata']['name']}.{self.namespace}.svc", service["spec"]
            if name not in self.service_hosts and spec["clusterIP"] != "None":
                host = next(self._hosts)
                for port in spec["ports"]:
                    backends = partial(self._backends, spec["selector"], port["targetPort"])
                    self._proxies.append(ServiceProxy(host, port["port"], backends))
                self.service_hosts[name] = host

    def _backends(self, selector, port):
        return [
            (pod.host, pod.port(port)) for pod in self.selected(selector) if pod.ready and not pod.deleted
        ]

    def _sync_pods(self):
        listed = {
            pod["metadata"]["uid"]: pod for pod in self.plane.call("GET", self.namespace, "pods")["items"]
        }
        for uid, process in self.pods.items():
            process.deleted = uid not in listed or "deletionTimestamp" in listed[uid]["metadata"]
            if process.ended:
                self._gpus_held.pop(uid, None)
        for uid, pod in listed.items():
            fits = _gpus_of(pod) <= self.gpus - sum(self._gpus_held.values())
            if uid not in self.pods and "deletionTimestamp" not in pod["metadata"] and fits:
                name = pod["metadata"]["name"]
                binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": "node"}}
                self.plane.call("POST", self.namespace, f"pods/{name}/binding", binding)
                self._gpus_held[uid] = _gpus_of(pod)
                self.pods[uid] = PodProcess(self, pod, next(self._hosts), self._folder / uid)
