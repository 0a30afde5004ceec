"""The rule of Kubernetes' HorizontalPodAutoscaler with its default behaviour, as a baseline."""

import math
from collections import deque
from collections.abc import Callable, Mapping

from foredraft_router.scaling import Bounds, Decision, Pool, PoolState

_PERIOD_SECONDS = 15
_TOLERANCE = 0.1
_STABILIZATION_SECONDS = 300
# In one period it may double the pods, or add this many.
_LEAST_GROWTH = 4


class Hpa:
    """Sizes verifiers for `target` requests on each, queued ones included. Drafters follow the verifiers."""

    def __init__(self, bounds: Bounds, target: float, drafters_for: Callable[[int], int]) -> None:
        self._bounds, self._target, self._drafters_for = bounds, target, drafters_for
        self._recommendations: deque[int] = deque(maxlen=_STABILIZATION_SECONDS // _PERIOD_SECONDS + 1)
        self._due_at = 0.0

    def decide(self, now: float, pools: Mapping[Pool, PoolState]) -> dict[Pool, Decision]:
        if now < self._due_at:
            return {}
        self._due_at += _PERIOD_SECONDS
        state = pools[Pool.VERIFIER]
        requests = sum(pod.member.running for pod in state.pods.values())
        ratio = requests / state.desired / self._target
        wanted = state.desired if abs(ratio - 1) <= _TOLERANCE else math.ceil(state.desired * ratio)
        self._recommendations.append(wanted if self._recommendations else max(wanted, state.desired))
        if wanted > state.desired:
            wanted = min(wanted, state.desired + max(state.desired, _LEAST_GROWTH))
        else:
            wanted = min(state.desired, max(self._recommendations))
        verifiers = self._bounds.clamp(wanted)
        counts = {Pool.VERIFIER: verifiers, Pool.DRAFTER: self._drafters_for(verifiers)}
        return {
            pool: Decision(count, f"To {count}: {requests} requests.", {}) for pool, count in counts.items()
        }
