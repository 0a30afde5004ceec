"""A release's verifier and drafter pods, kept up to date by a watch."""

import logging
import threading
from dataclasses import dataclass
from typing import Self

from foredraft.rpc import Endpoint
from foredraft_router.kubernetes.api import GONE, Api, ApiError, Json, version_of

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
    def read(cls, pod: Json) -> Self:
        metadata, status = pod["metadata"], pod.get("status", {})
        ports = [
            port["containerPort"]
            for container in pod["spec"]["containers"]
            for port in container.get("ports", ())
            if port.get("name") == _PORT_NAME
        ]
        # A pod that has ended keeps its address in its status, though another may have it by now.
        runs = status.get("phase") == "Running" and status.get("podIP") and ports
        return cls(
            metadata["name"],
            metadata["labels"][_COMPONENT_LABEL],
            metadata["labels"].get(_DEPLOYMENT_LABEL, ""),
            str(Endpoint(status["podIP"], ports[0])) if runs else "",
            bool(pod["spec"].get("nodeName")),
            any(one["type"] == "Ready" and one["status"] == "True" for one in status.get("conditions", ())),
            # One that was evicted stays listed, and is as good as gone.
            "deletionTimestamp" in metadata or status.get("phase") in ("Failed", "Succeeded"),
            metadata.get("annotations", {}).get(DELETION_COST, "0"),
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
        listed = self._api.get("pods", labelSelector=self._selector)
        self._pods = {pod.name: pod for pod in map(Pod.read, listed["items"])}
        self._version, self.is_current = version_of(listed), True

    def _watch(self) -> None:
        for kind, pod in self._api.watch("pods", self._version, labelSelector=self._selector):
            if self._closed.is_set():
                return
            if kind == "DELETED":
                self._pods.pop(pod["metadata"]["name"], None)
            elif kind != "BOOKMARK":
                self._pods[pod["metadata"]["name"]] = Pod.read(pod)
            self._version = version_of(pod)
