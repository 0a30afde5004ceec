"""Discovery from a release's pods."""

from collections.abc import Sequence

from foredraft_common.membership import Listing, check_deployment
from foredraft_proto.v1 import generation_pb2
from foredraft_router.kubernetes.pods import DRAFTER, VERIFIER, PodWatch


class PodDirectory:
    """Lists one deployment's pods, ready or not: a terminating pod still has streams to finish."""

    def __init__(self, watch: PodWatch, deployment: str) -> None:
        check_deployment(deployment)
        self._watch = watch
        self._deployment = deployment

    async def read(self) -> Sequence[Listing]:
        return [
            Listing(
                generation_pb2.ROLE_DRAFTER if pod.component == DRAFTER else generation_pb2.ROLE_VERIFIER,
                pod.address,
                self._deployment,
            )
            for pod in self._watch.pods
            if pod.address and pod.deployment == self._deployment
        ]

    def has_half_the_verifiers(self) -> bool:
        """Whether a change of model has come far enough for this deployment to take all the traffic."""
        ours = [
            pod.deployment == self._deployment
            for pod in self._watch.pods
            if pod.component == VERIFIER and pod.ready and not pod.terminating
        ]
        return any(ours) and 2 * sum(ours) >= len(ours)
