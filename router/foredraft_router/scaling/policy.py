"""The scaling policy for all pools."""

from collections.abc import Mapping

from foredraft_proto.internal import member_pb2
from foredraft_router.scaling.drafter_need import DrafterNeed
from foredraft_router.scaling.history import History
from foredraft_router.scaling.settings import ScalingSettings
from foredraft_router.scaling.stabilizer import Stabilizer
from foredraft_router.scaling.state import Decision, Pool, PoolState
from foredraft_router.scaling.verifier_need import verifier_need

# What moving a request costs besides its blocks, in blocks.
_REQUEST_COST = 16
_HIGHEST_COST = 2**31 - 1


class Policy:
    def __init__(self, settings: ScalingSettings) -> None:
        self._settings = settings
        pools = {
            Pool.VERIFIER: settings.verifiers,
            Pool.PREFILL: settings.prefill,
            Pool.DRAFTER: settings.drafters,
        }
        # An idle pod is kept for at least as long as a new one would take to load.
        hold_seconds = max(settings.scale_down_seconds, settings.loading_seconds)
        self._stabilizers = {
            pool: Stabilizer(bounds, hold_seconds) for pool, bounds in pools.items() if bounds
        }
        self._histories = {pool: History(settings.window_seconds) for pool in Pool}
        # Too few drafters cost only speed, so their pool ignores bursts shorter than a pod's loading.
        self._histories[Pool.DRAFTER] = History(max(settings.window_seconds, settings.loading_seconds))
        self._drafter_need = DrafterNeed(settings)

    def decide(self, now: float, pools: Mapping[Pool, PoolState]) -> dict[Pool, Decision]:
        """Answers for each of `pools` that the settings have bounds for. `now` is seconds on any clock."""
        known = {
            pool: history.observe(now, pools.get(pool, PoolState(desired=0, ready=0)))
            for pool, history in self._histories.items()
        }
        decisions = {}
        for pool, stabilizer in self._stabilizers.items():
            if state := pools.get(pool):
                history = self._histories[pool]
                if not known[pool] and (state.ready or pool != Pool.DRAFTER):
                    count = stabilizer.hold(now, state, _explain_missing_data(state))
                elif pool != Pool.DRAFTER:
                    count = stabilizer.follow(
                        now, state, verifier_need(history, self._settings, state.desired)
                    )
                elif not known[Pool.VERIFIER]:
                    count = stabilizer.hold(now, state, "there is no data from the verifiers")
                else:
                    need = self._drafter_need.assess(now, state, history, self._histories[Pool.VERIFIER])
                    count = stabilizer.follow(now, state, need)
                decisions[pool] = Decision(
                    *count, {name: _removal_cost(pod) for name, pod in state.pods.items()}
                )
        return decisions


def _explain_missing_data(state: PoolState) -> str:
    reporting = sum(pod.HasField("load") for pod in state.pods.values())
    return f"there is no data to go by, with {state.ready} ready and {reporting} reporting their load"


def _removal_cost(pod: member_pb2.DescribeResponse) -> int:
    if not pod.member.running:
        return 0
    return min(_HIGHEST_COST, pod.member.running * _REQUEST_COST + pod.member.kv_blocks_used)
