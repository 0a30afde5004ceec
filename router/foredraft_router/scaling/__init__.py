"""Decides how many pods each pool needs. It knows nothing of Kubernetes and never reads a clock.

    policy = Policy(ScalingSettings(verifiers=Bounds(1, 8), drafters=Bounds(0, 4)))
    # Every few seconds, and several times within `window_seconds`:
    decisions = policy.decide(time.monotonic(), {Pool.VERIFIER: PoolState(...), Pool.DRAFTER: PoolState(...)})

A new `Policy`, as after a change of leader, shrinks nothing until it has watched for `scale_down_seconds`.
"""

from foredraft_router.scaling.policy import Policy
from foredraft_router.scaling.settings import Bounds, ScalingSettings
from foredraft_router.scaling.state import Decision, Pool, PoolState

__all__ = ["Bounds", "Decision", "Policy", "Pool", "PoolState", "ScalingSettings"]
