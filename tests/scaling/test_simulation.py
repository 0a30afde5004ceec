"""The simulated cluster, on small made-up traces."""

import random
from types import SimpleNamespace

import pytest

from foredraft_cli.simulate.cluster import Cluster, Setup
from foredraft_cli.simulate.comparison import Comparison
from foredraft_cli.simulate.costs import BUILT_IN, StepCost, read_costs
from foredraft_cli.simulate.hpa import Hpa
from foredraft_cli.simulate.outcome import Outcome
from foredraft_cli.simulate.trace import Arrival, multiply
from foredraft_proto.internal import member_pb2
from foredraft_router.routing.placement import RoutingPolicy
from foredraft_router.scaling import Bounds, Pool, PoolState, ScalingSettings
from support.rig import Rig, random_tokens

COSTS = read_costs(BUILT_IN)
SETTINGS = ScalingSettings(verifiers=Bounds(1, 1000), drafters=Bounds(0, 1000), scale_down_seconds=120)


def with_verifier(**changes):
    return COSTS.model_copy(update={"verifier": COSTS.verifier.model_copy(update=changes)})


def steady(start, end, rate, prompt=2000, output=30):
    sampler_input = random.Random(start).uniform
    return [
        Arrival(at, prompt, output)
        for at in sorted(sampler_input(start, end) for _ in range(int((end - start) * rate)))
    ]


def replay(trace, setup, costs=COSTS):
    return Outcome(Cluster(costs, setup).replay(trace), costs, SETTINGS)


def test_times_are_those_of_the_steps_worked_out_by_hand():
    costs = with_verifier(
        step_tokens=100, step_seconds=StepCost(fixed=0.01, row=0.001, output=0.0, read=0.0, pair=0.0)
    )
    first, second = replay([Arrival(0, 250, 21), Arrival(0.3, 50, 1)], Setup(1, 0), costs).record.requests
    assert first.first_token_at == pytest.approx(3 * 0.01 + 250 * 0.001)
    # The second joins when the first's second decoding step has ended, and its prompt slows the third.
    assert second.first_token_at == pytest.approx(0.28 + 2 * 0.011 + 0.061)
    assert first.ended_at == pytest.approx(0.28 + 20 * 0.011 + 0.05)


def test_it_schedules_as_a_real_verifier_does(target):
    """A real verifier, on a clock that each of its steps advances by the modelled cost."""
    step = StepCost(fixed=0.01, row=0.001, output=0.0005, read=0.0, pair=0.0)
    sampler_input = random.Random(0)
    trace = [
        Arrival(one.at, sampler_input.randint(10, 300), sampler_input.randint(2, 30))
        for one in steady(0, 8, 4)
    ]
    rig, clock = Rig(target, k=0, blocks=1024, step_tokens=64), SimpleNamespace(now=0.0)
    execute = rig.runner.execute

    def timed(segments, sampler_inputs):
        clock.now += (
            step.fixed
            + step.row * sum(len(one.tokens) for one in segments)
            + step.output * len(sampler_inputs)
        )
        return execute(segments, sampler_inputs)

    rig.runner.execute, times, coming = timed, [[] for _ in trace], list(enumerate(trace))
    while coming or len(rig.scheduler):
        if not rig.verifier.step():
            clock.now = coming[0][1].at
        while coming and coming[0][1].at <= clock.now:
            index, arrival = coming.pop(0)
            request = rig.submit(random_tokens(arrival.prompt_tokens, index), arrival.output_tokens).request
            request.emit = lambda output, own=times[index]: own.append(clock.now)

    simulated = replay(trace, Setup(1, 0), with_verifier(step_tokens=64, step_seconds=step)).record.requests
    assert max(one.first_token_seconds for one in simulated) > 0.5
    assert [one.first_token_at for one in simulated] == pytest.approx([own[0] for own in times])
    assert [one.ended_at for one in simulated] == pytest.approx([own[-1] for own in times])


def test_a_full_kv_cache_makes_requests_wait():
    trace = [Arrival(0, 500, 200)] * 2
    first, second = replay(trace, Setup(1, 0), with_verifier(kv_tokens=1000)).record.requests
    assert second.first_token_at > first.ended_at


def test_drafters_speed_decoding_up_only_if_their_guesses_are_good():
    def seconds(setup, costs=COSTS):
        return replay([Arrival(0, 100, 300)], setup, costs).token_seconds[0]

    plain = seconds(Setup(1, 0))
    assert seconds(Setup(1, 0, colocated=True)) < seconds(Setup(1, 1)) < 0.7 * plain
    assert seconds(Setup(1, 1), COSTS.model_copy(update={"acceptance": 0.05})) == plain


def test_the_autoscaler_follows_a_rise_and_a_fall_and_pays_for_loading_pods():
    trace = steady(0, 60, 1) + steady(60, 300, 12) + steady(300, 700, 0.5)
    comparison = Comparison(trace, with_verifier(loading_seconds=30.0), SETTINGS)
    scaled, fixed = comparison.autoscaled(1), replay(trace, Setup(1, 1))
    verifiers = {census.at: census.verifiers for census in scaled.record.replica_counts}
    assert verifiers[51] == verifiers[690] == 1 and verifiers[81] > 1 and verifiers[282] >= 4
    delays = {
        request.arrival.at: delay
        for request, delay in zip(scaled.record.requests, scaled.delays, strict=True)
    }
    assert max(delay for at, delay in delays.items() if at < 90) > 5
    assert max(delay for at, delay in delays.items() if 150 < at < 300) < 5
    assert scaled.within_target > 3 * fixed.within_target
    assert scaled.verifier_gpu_hours == pytest.approx(sum(list(verifiers.values())[:-1]) * 3 * 4 / 3600)


def test_drafters_sleep_through_a_lull_and_wake_after_it():
    outcome = Comparison(steady(0, 20, 1) + steady(300, 400, 1), COSTS, SETTINGS).autoscaled(1)
    drafters = {census.at: census.drafters for census in outcome.record.replica_counts}
    assert (drafters[9], drafters[291], drafters[321]) == (1, 0, 1)


def test_the_peak_fleet_is_the_smallest_that_copes_with_the_busiest_minute():
    trace = steady(0, 60, 14)
    peak = Comparison(trace, COSTS, SETTINGS).peak_verifiers()
    assert (
        replay(trace, Setup(peak, 2)).within_target >= 0.99 > replay(trace, Setup(peak - 1, 2)).within_target
    )


def test_the_real_placement_routes_and_finds_cached_prefixes(monkeypatch):
    # Seven conversations, of which each verifier can cache three.
    costs = with_verifier(kv_tokens=20_000)
    trace = [
        Arrival(2 * turn, 5121, 5, tuple(range(turn % 7 * 10, turn % 7 * 10 + 10))) for turn in range(70)
    ]
    assert replay(trace, Setup(4, 0), costs).cached_share > 0.8
    monkeypatch.setattr(RoutingPolicy, "best", lambda self, candidates, prefix: candidates[0])
    assert replay(trace, Setup(4, 0), costs).cached_share == 0


def test_placement_keeps_short_prompts_away_from_a_long_one_that_is_being_read():
    trace = [Arrival(0, 100_000, 5), *steady(0.1, 8, 3, prompt=500, output=500)]
    assert max(replay(trace, Setup(2, 0)).delays) < 1
    assert max(replay(trace, Setup(2, 0, round_robin=True)).delays) > 5


def test_a_thousand_pods_share_the_load():
    trace = multiply(steady(0, 2, 1, output=200), 300)
    outcome = Comparison(trace, COSTS, SETTINGS).autoscaled(1000)
    assert outcome.record.replica_counts[0][1:] == (1000, 500)
    assert len(outcome.delays) == 600 and max(outcome.delays) < 0.01


def test_the_hpa_baseline_keeps_to_the_documented_rule():
    hpa = Hpa(Bounds(1, 100), 4, lambda verifiers: 0)

    def decide(now, desired, requests):
        pod = member_pb2.DescribeResponse(member={"running": requests})
        decisions = hpa.decide(
            now, {Pool.VERIFIER: PoolState(desired=desired, ready=desired, pods={"all": pod})}
        )
        return decisions[Pool.VERIFIER].replicas if decisions else None

    assert [decide(0, 10, 43), decide(5, 10, 400), decide(15, 10, 60)] == [10, None, 15]
    assert [decide(now, 15, 4) for now in range(30, 345, 15)] == [15] * 20 + [1]
    assert decide(345, 1, 400) == 5
