"""One pool's Deployment, as the autoscaler reads and sets it."""

import asyncio
import logging
from collections.abc import Sequence
from datetime import UTC, datetime

from foredraft_router.kubernetes.api import NOT_FOUND, Api, ApiError, Json
from foredraft_router.kubernetes.pods import DELETION_COST, Pod
from foredraft_router.scaling import Decision, PoolState

_log = logging.getLogger(__name__)
_LONGEST_MESSAGE = 1024
# The ReplicaSet controller learns of costs and of counts through separate watches.
_COSTS_TRAVEL_SECONDS = 0.5


class PoolScale:
    def __init__(self, api: Api, deployment: str, reporter: str) -> None:
        self._api = api
        self._deployment = deployment
        self._reporter = reporter
        self._scale: Json = {}
        self._explained: tuple[int, bool, bool] | None = None

    async def read(self) -> int:
        self._scale = await asyncio.to_thread(self._api.get, f"deployments/{self._deployment}/scale")
        # Zero is left out.
        return int(self._scale.get("spec", {}).get("replicas", 0))

    async def mark_costs(self, pods: Sequence[Pod], decision: Decision) -> None:
        """Tells Kubernetes which pods to remove first."""
        costs = {pod: str(decision.removal_costs.get(pod.name, 0)) for pod in pods}
        news = {pod.name: cost for pod, cost in costs.items() if cost != pod.deletion_cost}
        await asyncio.gather(*(asyncio.to_thread(self._mark_cost, *one) for one in news.items()))
        if news:
            await asyncio.sleep(_COSTS_TRAVEL_SECONDS)

    async def apply(self, state: PoolState, decision: Decision) -> None:
        """Staying is explained too, but only when the count, the lack of room or the lack of data changes."""
        situation = (decision.replicas, state.pending > 0, not state.pods)
        if decision.replicas != state.desired:
            await asyncio.to_thread(self._set, decision.replicas)
            reason = "ScaledUp" if decision.replicas > state.desired else "ScaledDown"
        elif situation != self._explained:
            reason = "Holding"
        else:
            return
        self._explained = situation
        _log.info("%s: %s", self._deployment, decision.reason)
        await asyncio.to_thread(self._record, reason, decision.reason)

    def _set(self, replicas: int) -> None:
        # Not tied to the version that was read: a Deployment's status changes too often for that.
        self._api.patch(f"deployments/{self._deployment}/scale", {"spec": {"replicas": replicas}})

    def _mark_cost(self, pod: str, cost: str) -> None:
        try:
            self._api.patch(f"pods/{pod}", {"metadata": {"annotations": {DELETION_COST: cost}}})
        except ApiError as error:
            # An admission rule may refuse this for good, and a busy pod that goes still hands its work over.
            if error.status != NOT_FOUND:
                _log.warning("%s may be removed out of turn: %s", pod, error)

    def _record(self, reason: str, message: str) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        subject = {key: self._scale["metadata"][key] for key in ("name", "namespace", "uid")}
        event = {
            "metadata": {"generateName": f"{self._deployment}."},
            "involvedObject": {"apiVersion": "apps/v1", "kind": "Deployment", **subject},
            "type": "Normal",
            "reason": reason,
            "message": message[:_LONGEST_MESSAGE],
            "source": {"component": "foredraft-autoscaler"},
            "reportingInstance": self._reporter,
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        self._api.create("events", event)
