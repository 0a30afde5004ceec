"""Sliding windows give their blocks back, and no bit of the logits or the stored KV changes."""

import random
from unittest import mock

import pytest
import torch

from foredraft_drafter.lookup import LookupProposer
from foredraft_engine.hidden_state_spec import HiddenStateSpec
from foredraft_engine.step import LinearBlocks, slots_of
from foredraft_kv import blocks_for
from foredraft_kv.cache_groups import blocks_needed
from support.rig import (
    Rig,
    SteadyCosts,
    assert_identical,
    draft_model,
    hostile_drafter,
    peak_blocks,
    perfect_drafter,
    random_tokens,
)
from support.window_models import WINDOW_FAMILIES, save_window_model

SHARED = random_tokens(70)
PROMPTS = [SHARED + random_tokens(count, seed=count) for count in (1, 10, 27, 90)]
ANSWER = 70
PARAMS = {"temperature": 1, "seed": 5}


@pytest.fixture(scope="module", params=WINDOW_FAMILIES)
def folder(request, tmp_path_factory):
    return save_window_model(tmp_path_factory.mktemp("windows"), request.param)


@pytest.fixture(scope="module")
def plain(folder):
    """A rig, and its answer to each prompt: alone, cold and without drafts."""
    rig = Rig(folder, k=0)
    return rig, [rig.generate(one, ANSWER, scope=bytes(at), **PARAMS) for at, one in enumerate(PROMPTS)]


def sequences(plain):
    return [one.request.seq_data.tokens for one in plain[1]]


def assert_as_plain(rig, results, plain):
    for result, expected in zip(results, plain[1], strict=True):
        assert_identical(rig, result, plain[0], expected)


def least_blocks(plain, tokens):
    return blocks_needed(plain[0].scheduler.pool.groups, tokens)


def test_giving_blocks_back_changes_no_bit(folder, plain):
    tokens, runner = sequences(plain)[-1][:-1], Rig(folder).runner
    logits = runner.forward([LinearBlocks(runner.config.cache, len(tokens)).segment(tokens, 0, ANSWER)])
    for length, row in enumerate(logits.numpy(), len(PROMPTS[-1])):
        assert plain[0].runner.logits[tuple(tokens[:length])] == {row.tobytes()}


@pytest.mark.parametrize(("step_tokens", "overlap"), [(7, False), (40, True), (256, False)])
def test_nor_do_batches_trees_and_a_warm_cache(folder, plain, step_tokens, overlap):
    drafter = hostile_drafter(*sequences(plain), seed=step_tokens)
    rig = Rig(folder, model=drafter, lookup=LookupProposer(), k=20, step_tokens=step_tokens, overlap=overlap)
    batched = [rig.submit(prompt, ANSWER, **PARAMS) for prompt in PROMPTS]
    rig.finish()
    warm = [rig.generate(prompt, ANSWER, **PARAMS) for prompt in PROMPTS]
    assert [one.steps[0].cached_tokens for one in warm] == [64, 64, 96, 144]
    for results in (batched, warm):
        assert_as_plain(rig, results, plain)
        assert sum(one.accepted for one in results) > 20


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(3, 20))]
)
def test_nor_do_preemptions_and_hand_overs_in_a_small_pool(folder, plain, seed):
    generator = random.Random(seed)
    rig = Rig(
        folder,
        model=hostile_drafter(*sequences(plain), seed=seed),
        k=7,
        blocks=least_blocks(plain, 230) * generator.choice([1, 2, 3]) + generator.randrange(4),
        step_tokens=generator.choice([16, 33, 256]),
        overlap=seed % 2,
    )
    results = [rig.submit(prompt, ANSWER, tenant=str(at % 2), **PARAMS) for at, prompt in enumerate(PROMPTS)]
    for interruption in ["handover", "preemption"] * 4:
        for _ in range(generator.randint(1, 5)):
            rig.verifier.step()
        request = generator.choice(rig.scheduler.running)
        if interruption == "preemption":
            rig.scheduler._preempt(request)
        else:
            request.computed_before = rig.verifier.hand_over(request)
            request.computed, request.interruption = 0, "handover"
            rig.verifier.add(request)
    rig.finish()
    assert sum(one.accepted for one in results)
    assert_as_plain(rig, results, plain)


def test_hidden_states_stay_in_the_full_blocks_while_windows_move(folder, plain):
    def hidden_states(rig):
        result = rig.submit(PROMPTS[-1], ANSWER, **PARAMS)
        while len(result.tokens) < 50:
            rig.verifier.step()
        states = rig.runner.read_hidden_states(slots_of(result.request.table.blocks, 0, 200))
        rig.finish()
        assert result.tokens == plain[1][-1].tokens
        return states.view(torch.int16), result

    spec = HiddenStateSpec((1,), 64)
    expected, _ = hidden_states(Rig(folder, k=0, hidden_states=spec))
    rig = Rig(folder, model=hostile_drafter(*sequences(plain)), k=20, hidden_states=spec)
    for cached in (0, 144):
        states, result = hidden_states(rig)
        assert torch.equal(states, expected)
        assert result.accepted and result.steps[0].cached_tokens == cached


def test_requests_that_outgrow_the_pool_together_all_end(folder, plain):
    prompts, pool = [random_tokens(3, seed) for seed in range(4)], plain[0].scheduler.pool
    rig = Rig(folder, blocks=least_blocks(plain, 100) + sum(group.parts for group in pool.groups))
    results = [rig.submit(prompt, 97, **PARAMS) for prompt in prompts]
    rig.finish()
    assert rig.scheduler.preemptions
    for prompt, result in zip(prompts, results, strict=True):
        assert_identical(rig, result, plain[0], plain[0].generate(prompt, 97, **PARAMS))


def test_a_request_that_waits_for_room_does_not_look_its_prefix_up_at_every_step(folder, plain):
    rig = Rig(folder, blocks=blocks_needed(plain[0].scheduler.pool.groups, 230) + 1)
    first = rig.submit(PROMPTS[-1], ANSWER, **PARAMS)
    while len(first.tokens) < 20:
        rig.verifier.step()
    second = rig.submit(PROMPTS[-2], ANSWER, **PARAMS)
    table = second.request.table
    with mock.patch.object(table, "match_prefix", wraps=table.match_prefix) as lookups:
        rig.finish()
    assert lookups.call_count <= 2
    assert_identical(rig, second, plain[0], plain[1][-2])


def test_the_longest_context_fits_with_chunks_that_shrink(folder, plain):
    blocks = least_blocks(plain, 640)
    rig, prompt = Rig(folder, blocks=blocks), random_tokens(630)
    assert rig.runner.context_length == (640 if rig.runner.config.cache.full else 2048)
    assert Rig(folder, blocks=blocks - 1).runner.context_length < 640
    assert_identical(rig, rig.generate(prompt, 10), plain[0], plain[0].generate(prompt, 10))


@pytest.mark.parametrize("window", [32, 64])
@pytest.mark.parametrize("long", ["prompt", "answer"])
def test_gemma_3_holds_a_third_of_the_kv_at_sixteen_windows(tmp_path, window, long):
    folder, length = save_window_model(tmp_path, "gemma 3", sliding_window=window), 16 * window
    prompt = random_tokens(length - 5 if long == "prompt" else 5)
    expected = Rig(folder, k=0).generate(prompt, length - len(prompt)).tokens
    rig = Rig(folder, model=perfect_drafter(prompt + expected), k=7, blocks=1024, step_tokens=2048)
    peak = peak_blocks(rig)
    result = rig.generate(prompt, len(expected))
    assert result.tokens == expected and result.accepted
    cache = rig.runner.config.cache
    assert blocks_for(length) < peak[0] <= length * cache.token_bytes() / (16 * cache.slot_bytes()) / 3


def test_a_decoding_request_needs_the_host_only_when_it_crosses_into_a_block(folder):
    rig = Rig(folder, k=0)
    table, calls = rig.submit(random_tokens(100), 161).request.table, []
    while rig.scheduler.queued or rig.scheduler.prefilling:
        rig.verifier.step()
    reserve, publish = table.reserve, table.publish
    table.reserve = lambda *sizes, **more: calls.append("reserve") or reserve(*sizes, **more)
    table.publish = lambda *sequence: calls.append("publish") or publish(*sequence)
    rig.finish()
    assert calls.count("reserve") == 10 and calls.count("publish") <= 21


@pytest.mark.parametrize("pool", ["roomy", "least"])
def test_a_draft_model_with_windows_drafts_within_them(folder, plain, pool):
    costs, blocks = SteadyCosts({1: 0.002, 8: 0.003}), least_blocks(plain, 256)
    drafter = draft_model(folder, 256 if pool == "roomy" else blocks, costs)
    rig, held = Rig(folder, model=drafter, k=7), []
    propose = drafter.propose
    drafter.propose = lambda *batch: (propose(*batch), held.append(drafter.pool.used))[0]
    results = [rig.generate(prompt, ANSWER, **PARAMS) for prompt in PROMPTS]
    assert_as_plain(rig, results, plain)
    # It is the target in int8, so it would be wrong only if its own cache were.
    assert all(one.accepted > ANSWER / 2 for one in results)
    assert max(held) <= 2 * blocks - 16 * bool(rig.runner.config.cache.full)
    assert drafter.pool.used == 0
