"""Tenants share a verifier's slots, blocks and rows."""

from support.rig import Rig, random_tokens


def steps_until_first_token(rig, result):
    for steps in range(1, 1000):
        rig.verifier.step()
        if result.tokens:
            return steps
    raise AssertionError("it never started")


def test_a_full_batch_gives_way_until_the_shares_are_equal_and_no_text_changes(target):
    rig = Rig(target, k=0, step_tokens=8)
    greedy = [rig.submit([10 + at], 40, tenant="greedy") for at in range(20)]
    rig.verifier.step()
    modest = [rig.submit([50 + at], 40, tenant="modest") for at in range(6)]
    for _ in range(5):
        rig.verifier.step()
    assert [len(one.tokens) for one in modest] == [5, 5, 5, 5, 0, 0]
    assert rig.scheduler.preemptions == 4
    rig.finish()
    alone = Rig(target, k=0)
    for result in (*greedy[:9], *modest):
        assert result.tokens == alone.generate(result.request.seq_data.tokens[:1], 40).tokens


def test_long_prompts_leave_another_tenant_half_of_a_step(target):
    rig = Rig(target, k=0, step_tokens=32)
    for seed in range(4):
        rig.submit(random_tokens(400, seed), 2, tenant="greedy")
    rig.verifier.step()
    assert steps_until_first_token(rig, rig.submit(random_tokens(30, 9), 2, tenant="modest")) == 2


def test_slow_steps_are_kept_short_once_a_second_tenant_has_called(target):
    rig = Rig(target, k=0)
    rig.slowed(0).verifier.prefill_cost.seconds_per_token = 0.1 / 64.5

    def read_in_one_step(seed):
        result = rig.submit(random_tokens(400, seed), 1, tenant="greedy")
        rig.verifier.step()
        computed = result.request.computed
        rig.finish()
        return computed

    assert read_in_one_step(0) == 256
    rig.generate([5], 1, tenant="modest")
    assert read_in_one_step(1) == 64


def test_a_full_cache_gives_way(target):
    rig = Rig(target, k=0, blocks=24)
    for seed in range(8):
        rig.submit(random_tokens(100, seed), 12, tenant="greedy")
    rig.verifier.step()
    assert steps_until_first_token(rig, rig.submit(random_tokens(60, 9), 2, tenant="modest")) == 1
    rig.finish()


def test_a_request_that_waits_for_blocks_holds_up_no_small_one_of_another_tenant(target):
    rig = Rig(target, k=0, blocks=24)
    first = rig.submit(random_tokens(100), 60, tenant="first")
    huge = rig.submit(random_tokens(340, 1), 2, tenant="huge")
    rig.verifier.step()
    assert steps_until_first_token(rig, rig.submit([7], 2, tenant="modest")) == 1
    rig.finish()
    assert (len(first.tokens), len(huge.tokens), rig.scheduler.preemptions) == (60, 2, 0)


def test_a_stream_of_small_requests_does_not_starve_another_tenants_large_one(target):
    rig = Rig(target, k=0, blocks=24)
    rig.submit(random_tokens(40), 9, tenant="busy")
    rig.verifier.step()
    large = rig.submit(random_tokens(340, 1), 2, tenant="large")
    for seed in range(12):
        rig.submit(random_tokens(20, seed + 2), 9, tenant="busy")
        rig.verifier.step()
    assert large.tokens
