"""The policy, on made-up Describe answers and a made-up clock."""

import itertools

import pytest

from foredraft.errors import SetupError
from foredraft_proto.internal import member_pb2
from foredraft_router.scaling import Bounds, Policy, Pool, PoolState, ScalingSettings

# What a pool's totals grow by in a second.
CALM = {
    "work_seconds": 0.2,
    "step_seconds": 1,
    "rows": 2000,
    "turns": 200,
    "turn_seconds": 4,
    "turn_tokens": 400,
    "draftable_turns": 200,
    "drafted_turns": 200,
    "draft_gain_tokens": 200,
    "draft_wait_seconds": 0.2,
}
NO_DRAFTS = {"drafted_turns": 0, "draft_gain_tokens": 0, "draft_wait_seconds": 0}


class Cluster:
    """Obeys the policy. A load is the whole pool's, and is split evenly among the ready pods."""

    def __init__(self, verifiers=1, drafters=1, prefill=None, **settings):
        defaults = {
            "verifiers": Bounds(1, 20),
            "drafters": Bounds(0, 8),
            "prefill": Bounds(1, 4) if prefill else None,
            "window_seconds": 10,
            "loading_seconds": 20,
            "scale_down_seconds": 60,
            "drafter_retry_seconds": 300,
        }
        self.policy = Policy(ScalingSettings(**defaults | settings))
        self.desired = {Pool.VERIFIER: verifiers, Pool.DRAFTER: drafters}
        self.desired |= {Pool.PREFILL: prefill} if prefill else {}
        self.pods = {pool: [] for pool in self.desired}
        self.now, self.counts, self._ids = 0, [], itertools.count()

    def run(self, seconds, *, nodes=99, stuck="pending", silent=(), drafter=None, prefill=None, **verifier):
        loads = {
            Pool.VERIFIER: CALM | {"running": 8} | verifier,
            Pool.DRAFTER: drafter,
            Pool.PREFILL: prefill,
        }
        for _ in range(seconds):
            self.now += 1
            states = {}
            for pool, desired in self.desired.items():
                pods = self._advance(pool, min(desired, nodes), loads[pool] or {})
                answers = {} if pool in silent else {pod.instance_id: pod for pod in pods}
                waiting = {stuck: desired - len(pods)}
                states[pool] = PoolState(desired=desired, ready=len(pods), pods=answers, **waiting)
            self.decisions = self.policy.decide(self.now, states)
            self.desired = {pool: decision.replicas for pool, decision in self.decisions.items()}
            self.counts.append(tuple(self.desired.values()))
        return self.counts[-1]

    def _advance(self, pool, ready, load):
        pods = self.pods[pool] = self.pods[pool][:ready]
        pods += [
            member_pb2.DescribeResponse(instance_id=str(next(self._ids))) for _ in range(ready - len(pods))
        ]
        for pod in pods:
            for name in CALM:
                setattr(pod.load.totals, name, getattr(pod.load.totals, name) + load.get(name, 0) / ready)
            pod.member.running, pod.member.kv_blocks_total = load.get("running", 0) // ready, 1000
            pod.load.batch_slots, pod.load.backlog_tokens = 64, load.get("backlog", 0) // ready
            pod.load.kv_blocks_wanted = load.get("kv", 0) // ready
        return pods


@pytest.mark.parametrize(
    ("load", "words"),
    [
        ({"work_seconds": 2.5, "step_seconds": 3}, "work fills 2.5 pods"),
        ({"backlog": 600_000}, "tokens wait"),
        ({"kv": 3000}, "KV cache of 3.0 pods"),
        ({"running": 160}, "160 requests"),
        ({"work_seconds": 0.65, "turn_seconds": 92}, "230 ms for a target of 100 ms"),
    ],
)
def test_each_shortage_of_verifiers_adds_only_verifiers_until_it_is_over(load, words):
    cluster = Cluster()
    assert cluster.run(30, **load) == (4, 1)
    assert words in cluster.decisions[Pool.VERIFIER].reason
    assert cluster.run(55) == (4, 1)
    assert cluster.run(20) == (1, 1)


def test_a_burst_that_would_miss_the_first_token_target_adds_verifiers():
    def after_burst(target):
        cluster = Cluster(first_token_seconds=target)
        cluster.run(20)
        return cluster.run(1, backlog=100_000)[0]

    assert after_burst(2) > after_burst(30) == 1


def test_a_burst_that_the_pool_copes_with_keeps_its_pods_and_adds_none():
    cluster = Cluster(verifiers=2)
    for _ in range(5):
        cluster.run(30)
        cluster.run(1, backlog=110_000)
    assert set(cluster.counts) == {(2, 1)}


def test_a_token_target_that_an_idle_pod_would_miss_adds_nothing():
    assert Cluster(token_seconds=0.001).run(30) == (1, 1)


@pytest.mark.parametrize(
    "load", [{"draft_wait_seconds": 1.2}, {"drafter": {"work_seconds": 2}}, NO_DRAFTS], ids=str
)
def test_each_shortage_of_drafters_adds_only_drafters_until_it_is_over(load):
    cluster = Cluster()
    cluster.run(20)
    verifiers, drafters = cluster.run(100, **load)
    assert verifiers == 1 and drafters >= 3
    assert cluster.run(300) == (1, 1)


def test_drafters_never_outnumber_the_requests():
    assert Cluster().run(100, running=3, **NO_DRAFTS) == (1, 3)


@pytest.mark.parametrize("load", [{"turns": 0, "draftable_turns": 0}, {"draftable_turns": 4}], ids=str)
def test_drafters_sleep_while_there_is_no_room_for_drafts_and_wake_when_there_is(load):
    cluster = Cluster()
    assert cluster.run(80, **load | NO_DRAFTS) == (1, 0)
    assert cluster.run(3, **NO_DRAFTS) == (1, 1)


def test_useless_drafters_sleep_and_are_tried_again():
    cluster = Cluster()
    assert cluster.run(70, draft_gain_tokens=2) == (1, 0)
    assert "does not pay" in cluster.decisions[Pool.DRAFTER].reason
    assert cluster.run(295, **NO_DRAFTS) == (1, 0)
    assert cluster.run(7, **NO_DRAFTS) == (1, 1)


def test_the_prefill_pool_scales_on_its_own_load():
    assert Cluster(prefill=1).run(30, prefill={"work_seconds": 2}) == (1, 3, 1)


def test_bounds_hold_and_are_named():
    cluster = Cluster(verifiers=1, drafters=0)
    cluster.policy = Policy(ScalingSettings(verifiers=Bounds(2, 3), drafters=Bounds(1, 1)))
    assert cluster.run(1) == (2, 1)
    assert cluster.run(30, work_seconds=9, **NO_DRAFTS) == (3, 1)
    assert "the maximum" in cluster.decisions[Pool.VERIFIER].reason


def test_loading_pods_count_as_coming():
    cluster = Cluster()
    assert cluster.run(200, nodes=1, stuck="loading", work_seconds=1, **NO_DRAFTS) == (2, 2)


def test_nothing_is_added_behind_pending_pods():
    cluster = Cluster(verifiers=2)
    assert cluster.run(30, nodes=1, work_seconds=5)[0] == 2
    assert "1 still wait for a node" in cluster.decisions[Pool.VERIFIER].reason
    assert cluster.run(2, work_seconds=5)[0] > 2


def test_a_swinging_load_does_not_flap():
    cluster = Cluster()
    for _ in range(10):
        cluster.run(20, work_seconds=3)
        cluster.run(40)
    verifiers = [count for count, _ in cluster.counts]
    assert verifiers == sorted(verifiers) and verifiers[-1] == 5


def test_without_data_it_holds_still_and_then_waits_before_shrinking():
    cluster = Cluster(verifiers=5, drafters=3)
    assert cluster.run(300, silent=[Pool.VERIFIER]) == (5, 3)
    assert all("no data" in decision.reason for decision in cluster.decisions.values())
    assert cluster.run(55) == (5, 3)
    assert cluster.run(100) == (1, 1)


def test_idle_pods_are_the_cheapest_to_remove():
    pods = {name: member_pb2.DescribeResponse() for name in ("idle", "light", "heavy")}
    for name, running, blocks in (("light", 1, 10), ("heavy", 1, 900)):
        pods[name].member.running, pods[name].member.kv_blocks_used = running, blocks
    policy = Policy(ScalingSettings(verifiers=Bounds(1, 3)))
    decision = policy.decide(0, {Pool.VERIFIER: PoolState(desired=3, ready=3, pods=pods)})[Pool.VERIFIER]
    assert (
        0
        == decision.removal_costs["idle"]
        < decision.removal_costs["light"]
        < decision.removal_costs["heavy"]
    )


@pytest.mark.parametrize(
    "bad",
    [
        {"verifiers": Bounds(0, 2)},
        {"drafters": Bounds(3, 2)},
        {"window_seconds": 0},
        {"token_seconds": float("nan")},
        {"utilization": 70},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(bad):
    with pytest.raises(SetupError, match=next(iter(bad))):
        ScalingSettings(**{"verifiers": Bounds(1, 2)} | bad)
