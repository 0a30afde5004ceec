"""A release's verifier and drafter pods, kept up to date by a watch."""

import logging
import threading
from dataclasses import dataclass
from typing import Self

from kubernetes.client import V1Pod, V1PodStatus

from foredraft_common.rpc import Endpoint
from foredraft_router.kubernetes.api import GONE, Api, ApiError, version_of

_log = logging.getLogger(__name__)
VERIFIER, PREFILL, DRAFTER = COMPONENTS = ("verifier", "prefill", "drafter")
DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
_COMPONENT_LABEL = "app.kubernetes.io/component"
_DEPLOYMENT_LABEL = "foredraft/deployment"
_PORT_NAME = "grpc"
_RETRY_SECONDS = 1.0


@dataclass(frozen=True)
class Pod:
    """`deployment` stands for the release and its model. `address` is empty unless the pod runs."""

    name: str
    component: str
    deployment: str
    address: str
    scheduled: bool
    ready: bool
    terminating: bool
    deletion_cost: str

    @classmethod
    def read(cls, pod: V1Pod) -> Self:
        metadata, spec, status = pod.metadata, pod.spec, pod.status or V1PodStatus()
        assert metadata and metadata.name and metadata.labels and spec
        ports = [
            port.container_port
            for container in spec.containers
            for port in container.ports or ()
            if port.name == _PORT_NAME
        ]
        # A pod that has ended keeps its address in its status, though another may have it by now.
        host = status.pod_ip if status.phase == "Running" else None
        return cls(
            metadata.name,
            metadata.labels[_COMPONENT_LABEL],
            metadata.labels.get(_DEPLOYMENT_LABEL, ""),
            str(Endpoint(host, ports[0])) if host and ports else "",
            bool(spec.node_name),
            any(one.type == "Ready" and one.status == "True" for one in status.conditions or ()),
            # One that was evicted stays listed, and is as good as gone.
            bool(metadata.deletion_timestamp) or status.phase in ("Failed", "Succeeded"),
            (metadata.annotations or {}).get(DELETION_COST, "0"),
        )


class PodWatch:
    """While the API server is away, `pods` stays as it was and `is_current` is false."""

    def __init__(self, api: Api, selector: str) -> None:
        self.is_current = False
        self._api = api
        self._selector = f"{selector},{_COMPONENT_LABEL} in ({','.join(COMPONENTS)})"
        self._pods: dict[str, Pod] = {}
        self._version = ""
        self._closed = threading.Event()

    @property
    def pods(self) -> list[Pod]:
        return list(self._pods.copy().values())

    def __enter__(self) -> Self:
        """Raises if the pods cannot be listed, as with a bad selector or a missing permission."""
        self._list()
        threading.Thread(target=self._follow, name="pod watch", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()

    def _follow(self) -> None:
        while not self._closed.is_set():
            try:
                if not self.is_current:
                    self._list()
                    _log.info("watching pods again")
                self._watch()
            except ApiError as error:
                if error.status == GONE:
                    _log.info("the watch on pods has expired")
                elif self.is_current:
                    _log.warning("going on with the pods last seen: %s", error)
                self.is_current = False
            self._closed.wait(_RETRY_SECONDS)

    def _list(self) -> None:
        listed = self._api.call(self._api.core.list_namespaced_pod, label_selector=self._selector)
        self._pods = {pod.name: pod for pod in map(Pod.read, listed.items)}
        self._version, self.is_current = version_of(listed), True

    def _watch(self) -> None:
        list_pods = self._api.core.list_namespaced_pod
        for event in self._api.watch(list_pods, self._version, label_selector=self._selector):
            if self._closed.is_set():
                return
            # The client makes no model of a bookmark.
            metadata = event["raw_object"]["metadata"]
            if event["type"] == "DELETED":
                self._pods.pop(metadata["name"], None)
            elif event["type"] != "BOOKMARK":
                self._pods[metadata["name"]] = Pod.read(event["object"])
            self._version = metadata["resourceVersion"]
