"""What real pods report, what the policy makes of it, and what one router holds."""

import asyncio
import time

import grpc
import pytest

from foredraft import AsyncClient
from foredraft.channels import CHANNEL_OPTIONS
from foredraft_engine.proposer import Draft
from foredraft_proto.internal import member_pb2, member_pb2_grpc
from foredraft_router.scaling import Bounds, Policy, Pool, PoolState, ScalingSettings
from foredraft_verifier.load_meter import LoadMeter
from foredraft_verifier.spec_decode.controller import AdaptiveController
from support.local_cluster import Servers
from support.processes import wait_until
from support.rig import MEMORY_BOUND, Double, Rig, SteadyCosts, perfect_drafter, random_tokens

PROMPTS = [random_tokens(8, seed) for seed in range(4)]
OUTPUT_TOKENS = 60


def describe(address):
    with grpc.insecure_channel(address, options=CHANNEL_OPTIONS) as channel:
        return member_pb2_grpc.MemberServiceStub(channel).Describe(member_pb2.DescribeRequest(), timeout=30)


def decide_drafters(target, model, costs, drafters):
    """Runs a real verifier under its real controller, and shows the policy each step as a second."""
    rig = Rig(target, model=model, controller=AdaptiveController(SteadyCosts(costs)))
    policy = Policy(
        ScalingSettings(
            verifiers=Bounds(1, 1),
            drafters=Bounds(0, 4),
            window_seconds=20,
            loading_seconds=1,
            scale_down_seconds=1,
        )
    )
    results = [rig.submit(prompt, OUTPUT_TOKENS) for prompt in PROMPTS]
    idle = member_pb2.DescribeResponse(load={})
    for now in range(OUTPUT_TOKENS - 10):
        rig.verifier.step()
        pod = member_pb2.DescribeResponse(member={"running": 4}, load={"totals": rig.metrics.load.totals})
        pools = {
            Pool.VERIFIER: PoolState(desired=1, ready=1, pods={"v": pod}),
            Pool.DRAFTER: PoolState(desired=drafters, ready=drafters, pods={"d": idle} if drafters else {}),
        }
        decision = policy.decide(now, pools)[Pool.DRAFTER]
        if any(result.request.room < 4 for result in results):
            break
    return decision


def test_a_drafter_so_slow_that_the_controller_stops_asking_reads_as_a_shortage(target):
    right = perfect_drafter(
        *(prompt + Rig(target, k=0).generate(prompt, OUTPUT_TOKENS).tokens for prompt in PROMPTS)
    )
    asked = []

    def mostly_late(request):
        asked.append(request.id)
        time.sleep(0.01)
        return Draft.chain(right.draft(request).tokens[:1], [0.99]) if len(asked) <= 8 else Draft()

    decision = decide_drafters(target, Double(mostly_late), {1: 0.01, 24: 0.01, 48: 0.02}, drafters=1)
    assert 0 < len(asked) < 4 * 25
    assert decision.replicas == 2 and "do not come" in decision.reason


def test_a_drafter_whose_guesses_are_wrong_does_not_pay(target):
    decision = decide_drafters(
        target, Double(lambda request: Draft.chain([1], [0.9])), MEMORY_BOUND, drafters=1
    )
    assert decision.replicas == 0 and "does not pay" in decision.reason


@pytest.mark.parametrize(("costs", "wanted"), [(MEMORY_BOUND, 1), ({1: 0.1, 64: 6.4}, 0)])
def test_drafters_wake_only_for_verifiers_with_cheap_rows(target, costs, wanted):
    assert decide_drafters(target, None, costs, drafters=0).replicas == wanted


def test_a_lone_request_is_little_work_and_a_full_step_is_all_work():
    meter = LoadMeter()
    meter.count_step(0.02, 1, 1, 256)
    meter.count_step(0.03, 1, 9, 256)
    assert meter.totals.work_seconds < 0.05 * meter.totals.step_seconds
    before = meter.totals.work_seconds
    meter.count_step(0.1, 256, 256, 256)
    assert meter.totals.work_seconds - before == pytest.approx(0.1)


def test_describe_and_the_metrics_tell_the_same_load(target):
    with Servers() as servers:
        verifier = servers.verifier(Rig(target))
        servers.router(target, [verifier]).generate(random_tokens(300), max_tokens=11, ignore_eos=True)
        load, metrics = describe(verifier).load, servers.metrics(verifier)
    assert (load.totals.rows, load.totals.turns, load.totals.turn_tokens, load.batch_slots) == (
        310,
        10,
        10,
        64,
    )
    assert metrics("turns_total") == 10
    assert 0 < metrics("work_seconds_total") == load.totals.work_seconds < load.totals.step_seconds


@pytest.mark.full
def test_one_router_holds_a_thousand_open_streams(target):
    rigs, held = [Rig(target, k=0) for _ in range(2)], [True]
    for rig in rigs:
        # No stream can end before all are open.
        rig.verifier.step = lambda step=rig.verifier.step: not held and step()

    async def stream_all(servers):
        async with AsyncClient(servers.address, timeout=240, resume_timeout=0) as client:
            streams = [
                client.stream([5, 6, 7], max_tokens=2, temperature=0, ignore_eos=True) for _ in range(1000)
            ]
            answers = asyncio.gather(*(stream.result() for stream in streams))
            await asyncio.to_thread(
                wait_until, lambda: answers.done() or sum(len(rig.scheduler) for rig in rigs) == 1000, 120
            )
            assert not answers.done(), answers.result()
            assert servers.metrics(servers.address)("open_requests") == 1000
            loads = [describe(verifier).load for verifier in verifiers]
            assert sum(load.backlog_tokens for load in loads) == 3000
            assert sum(load.kv_blocks_wanted for load in loads) == 1000
            held.clear()
            # A call wakes a verifier that had found nothing to do.
            for verifier in verifiers:
                await asyncio.to_thread(servers.router(target, [verifier]).generate, [5], max_tokens=1)
            return await answers

    with Servers() as servers:
        verifiers = [servers.verifier(rig, max_requests=1001) for rig in rigs]
        servers.router(target, verifiers, request_seconds=240)
        answers = asyncio.run(stream_all(servers))
    assert [answer.token_ids for answer in answers] == [Rig(target, k=0).generate([5, 6, 7], 2).tokens] * 1000
