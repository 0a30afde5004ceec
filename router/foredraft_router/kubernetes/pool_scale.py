"""One pool's Deployment, as the autoscaler reads and sets it."""

import asyncio
import logging
from collections.abc import Sequence
from datetime import UTC, datetime

from kubernetes.client import AppsV1Api, CoreV1Event, V1EventSource, V1ObjectMeta, V1ObjectReference

from foredraft_router.kubernetes.api import NOT_FOUND, Api, ApiError
from foredraft_router.kubernetes.pods import DELETION_COST, Pod
from foredraft_router.scaling import Decision, PoolState

_log = logging.getLogger(__name__)
_LONGEST_MESSAGE = 1024
# The ReplicaSet controller learns of costs and of counts through separate watches.
_COST_PROPAGATION_SECONDS = 0.5


class PoolScale:
    def __init__(self, api: Api, deployment: str, reporter: str) -> None:
        self._api = api
        self._deployment = deployment
        self._reporter = reporter
        self._apps = AppsV1Api(api.client)
        self._uid: str | None = None
        self._explained: tuple[int, bool, bool] | None = None

    async def read(self) -> int:
        scale = await asyncio.to_thread(
            self._api.call, self._apps.read_namespaced_deployment_scale, self._deployment
        )
        assert scale.metadata
        self._uid = scale.metadata.uid
        # Zero is left out.
        return (scale.spec.replicas or 0) if scale.spec else 0

    async def mark_costs(self, pods: Sequence[Pod], decision: Decision) -> None:
        """Tells Kubernetes which pods to remove first."""
        costs = {pod: str(decision.removal_costs.get(pod.name, 0)) for pod in pods}
        changed = {pod.name: cost for pod, cost in costs.items() if cost != pod.deletion_cost}
        await asyncio.gather(*(asyncio.to_thread(self._mark_cost, *one) for one in changed.items()))
        if changed:
            await asyncio.sleep(_COST_PROPAGATION_SECONDS)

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
        self._api.patch(
            self._apps.patch_namespaced_deployment_scale, self._deployment, {"spec": {"replicas": replicas}}
        )

    def _mark_cost(self, pod: str, cost: str) -> None:
        try:
            self._api.patch(
                self._api.core.patch_namespaced_pod, pod, {"metadata": {"annotations": {DELETION_COST: cost}}}
            )
        except ApiError as error:
            # An admission rule may refuse this for good, and a busy pod that goes still hands its work over.
            if error.status != NOT_FOUND:
                _log.warning("%s may be removed out of turn: %s", pod, error)

    def _record(self, reason: str, message: str) -> None:
        now = datetime.now(UTC).replace(microsecond=0)
        event = CoreV1Event(
            metadata=V1ObjectMeta(generate_name=f"{self._deployment}."),
            involved_object=V1ObjectReference(
                api_version="apps/v1",
                kind="Deployment",
                name=self._deployment,
                namespace=self._api.namespace,
                uid=self._uid,
            ),
            type="Normal",
            reason=reason,
            message=message[:_LONGEST_MESSAGE],
            source=V1EventSource(component="foredraft-autoscaler"),
            reporting_instance=self._reporter,
            first_timestamp=now,
            last_timestamp=now,
            count=1,
        )
        self._api.call(self._api.core.create_namespaced_event, body=event)
