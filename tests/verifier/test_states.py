"""Recurrent state is cached, interrupted and speculated on, and no bit of the logits or the state changes."""

import random

import pytest
import torch

from foredraft_drafter.draft_model.proposer import Batch
from foredraft_drafter.lookup import LookupProposer
from foredraft_engine.hidden_state_spec import HiddenStateSpec
from foredraft_engine.proposer import Draft, DraftRequest
from foredraft_engine.step import LinearBlocks, slots_of
from foredraft_kv.cache_groups import blocks_needed
from foredraft_verifier.spec_decode.controller import FixedController
from support.hybrid_models import ANCHORS, EOS, START, THINK, save_hybrid_model
from support.rig import (
    Double,
    Rig,
    SteadyCosts,
    assert_identical,
    draft_model,
    hostile_drafter,
    perfect_drafter,
    random_tokens,
)

SYSTEM = [START, *random_tokens(68), EOS]
PROMPTS = [[*SYSTEM, START, *random_tokens(count, seed=count), EOS, THINK] for count in (1, 8, 40, 90)]
ANSWER = 70
# The bias makes openers common in answers.
PARAMS = {"temperature": 1, "seed": 5, "anchors": ANCHORS, "logit_bias": {THINK: 3.0}}
COSTS = {1: 0.002, 8: 0.003}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_hybrid_model(tmp_path_factory.mktemp("hybrid"))


def decode_plainly(folder, **backend):
    """A rig, and its answer to each prompt: alone, cold and without drafts."""
    rig = Rig(folder, k=0, **backend)
    return rig, [rig.generate(one, ANSWER, scope=bytes(at), **PARAMS) for at, one in enumerate(PROMPTS)]


@pytest.fixture(scope="module")
def plain(folder):
    return decode_plainly(folder)


def sequences(plain):
    return [one.request.seq_data.tokens for one in plain[1]]


def assert_as_plain(rig, results, plain):
    for result, expected in zip(results, plain[1], strict=True):
        assert_identical(rig, result, plain[0], expected)


def assert_as_cold(rig, plain, prompt, cached, count=8):
    result = rig.generate(prompt, count, **PARAMS)
    assert result.steps[0].cached_tokens == cached
    assert_identical(
        rig, result, plain[0], plain[0].generate(prompt, count, scope=random.randbytes(8), **PARAMS)
    )


def least_blocks(plain, tokens):
    return blocks_needed(plain[0].scheduler.pool.groups, tokens)


def hand_over(rig, request):
    if (computed := rig.verifier.hand_over(request)) is not None:
        request.computed_before, request.computed, request.interruption = computed, 0, "handover"
        rig.verifier.add(request)


def recomputed(rig, cause):
    return rig.metrics.registry.get_sample_value("foredraft_recomputed_tokens_total", {"cause": cause})


def test_saving_states_changes_no_bit(folder, plain):
    tokens, runner = sequences(plain)[-1][:-1], Rig(folder).runner
    segment = LinearBlocks(runner.config.cache, len(tokens)).segment(tokens, 0, ANSWER)
    for length, row in enumerate(runner.forward([segment]).numpy(), len(PROMPTS[-1])):
        assert plain[0].runner.logits[tuple(tokens[:length])] == {row.tobytes()}
    state = runner.executable.read_blocks(segment.states[: runner.config.cache.state_parts])
    assert torch.equal(state, plain[1][-1].state)
    assert THINK in plain[1][-1].tokens


def mix_everything(folder, plain, seed, **backend):
    generator = random.Random(seed)
    drafter = generator.choice(
        [hostile_drafter(*sequences(plain), seed=seed), perfect_drafter(*sequences(plain))]
    )
    rig = Rig(
        folder,
        model=drafter,
        lookup=LookupProposer(),
        k=generator.choice([1, 7, 20]),
        blocks=least_blocks(plain, 240) * generator.choice([1, 2, 3, 12]) + generator.randrange(4),
        step_tokens=generator.choice([5, 16, 33, 256]),
        overlap=seed % 2,
        **backend,
    )
    for _ in ("cold", "warm"):
        results = [rig.submit(one, ANSWER, tenant=str(at % 2), **PARAMS) for at, one in enumerate(PROMPTS)]
        for interrupt in [hand_over, lambda rig, request: rig.scheduler._preempt(request)] * 5:
            for _ in range(generator.randint(1, 6)):
                rig.verifier.step()
            if rig.scheduler.running:
                interrupt(rig, generator.choice(rig.scheduler.running))
        rig.finish()
        assert sum(one.accepted for one in results)
        assert_as_plain(rig, results, plain)


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(8, 60))]
)
def test_nor_do_drafts_chunks_batches_hits_preemptions_and_hand_overs(folder, plain, seed):
    mix_everything(folder, plain, seed)


@pytest.mark.parametrize(("family", "kv_int8"), [("qwen3.5", True), ("qwen3.5 moe", False)])
def test_nor_with_an_8_bit_cache_or_experts(tmp_path, family, kv_int8):
    folder = save_hybrid_model(tmp_path, family)
    mix_everything(folder, decode_plainly(folder, kv_int8=kv_int8), 3, kv_int8=kv_int8)


@pytest.mark.parametrize("count", range(50, 58))
def test_prefix_caching_with_speculation_restores_no_misaligned_state(folder, plain, count):
    """The answer ends anywhere in a run of accepted drafts."""
    tokens, rig = sequences(plain)[0], Rig(folder, model=perfect_drafter(*sequences(plain)), k=7)
    settings = PARAMS | {"anchors": type(ANCHORS)(ANCHORS.turns)}
    assert rig.generate(PROMPTS[0], count, **settings).accepted > 40
    end = len(PROMPTS[0]) + count
    assert_as_cold(rig, plain, [*tokens[:end], EOS, *random_tokens(20)], end - 1)


def test_an_end_token_that_was_drafted_stays_out_of_the_state(folder, plain):
    tokens, start = sequences(plain)[0], len(PROMPTS[0])
    end = next(at for at in range(start + 50, len(tokens)) if tokens[at] not in tokens[start:at])
    rig = Rig(folder, model=perfect_drafter(tokens), k=20)
    settings = PARAMS | {"anchors": type(ANCHORS)(), "end_token_ids": frozenset({tokens[end]})}
    assert rig.generate(PROMPTS[0], ANSWER, **settings).steps[-1].finish_reason == "stop"
    assert_as_cold(rig, plain, tokens[: end + 1], end)


def test_a_step_without_drafts_follows_accepted_drafts(folder, plain):
    perfect, turns = perfect_drafter(*sequences(plain)), iter(range(1000))
    rig = Rig(folder, model=Double(lambda request: perfect.draft(request) if next(turns) % 2 else Draft()))
    result = rig.generate(PROMPTS[0], ANSWER, **PARAMS)
    assert (result.steps[2].accepted, result.steps[3].drafted) == (4, 0)
    assert_identical(rig, result, plain[0], plain[1][0])


@pytest.mark.parametrize("count", [1, 2])
def test_a_chunk_under_three_tokens_leaves_a_shared_state_alone(folder, plain, count):
    rig = Rig(folder)
    rig.generate(SYSTEM, 1, **PARAMS)
    prompts = [SYSTEM[:64] + random_tokens(count, seed) for seed in range(1, 4)]
    results = [rig.submit(prompt, 4, **PARAMS) for prompt in prompts]
    rig.finish()
    for prompt, result in zip(prompts, results, strict=True):
        assert result.steps[0].cached_tokens == 64
        assert_identical(
            rig, result, plain[0], plain[0].generate(prompt, 4, scope=bytes(prompt[-1]), **PARAMS)
        )
    assert_as_cold(rig, plain, PROMPTS[1], 64)


@pytest.mark.parametrize("length", [64, 70])
def test_the_last_prompt_token_does_not_count_twice(folder, plain, length):
    rig, prompt = Rig(folder), random_tokens(length)
    request = rig.submit(prompt, 20).request
    rig.verifier.step()
    assert rig.verifier.hand_over(request) == length
    # The state after all of the prompt is cached now, and must not serve the prompt itself.
    assert_as_cold(rig, plain, prompt, (length - 1) // 16 * 16)
    assert_as_cold(rig, plain, [*prompt, 7], length)


@pytest.mark.parametrize("pool", ["roomy", "least"])
def test_a_hand_over_and_a_preemption_recompute_nothing(folder, plain, pool):
    blocks = 256 if pool == "roomy" else least_blocks(plain, 240)
    rig = Rig(folder, model=hostile_drafter(*sequences(plain)), step_tokens=37, blocks=blocks)
    result = rig.submit(PROMPTS[-1], ANSWER, **PARAMS)
    for interrupt in [hand_over, lambda rig, request: rig.scheduler._preempt(request)] * 6:
        rig.verifier.step()
        interrupt(rig, result.request)
    rig.finish()
    assert recomputed(rig, "handover") == recomputed(rig, "preemption") == 0
    assert_identical(rig, result, plain[0], plain[1][-1])


def test_requests_that_outgrow_the_pool_together_all_end(folder, plain):
    prompts = [random_tokens(3, seed) for seed in range(4)]
    rig = Rig(folder, blocks=least_blocks(plain, 100) + least_blocks(plain, 32))
    results = [rig.submit(prompt, 97, **PARAMS) for prompt in prompts]
    rig.finish()
    assert rig.scheduler.preemptions
    for prompt, result in zip(prompts, results, strict=True):
        assert_identical(rig, result, plain[0], plain[0].generate(prompt, 97, **PARAMS))


@pytest.mark.parametrize("seed", range(4))
def test_cancellations_leave_no_block_held_and_no_wrong_state_cached(folder, plain, seed):
    generator, drafter = random.Random(seed), hostile_drafter(*sequences(plain), seed=seed)
    blocks = least_blocks(plain, 240) * (1 + seed)
    rig = Rig(folder, model=drafter, k=7, blocks=blocks, step_tokens=33, overlap=seed % 2)
    for _ in range(6):
        results = [rig.submit(one, ANSWER, tenant=str(at % 2), **PARAMS) for at, one in enumerate(PROMPTS)]
        for result in generator.sample(results, len(results)):
            for _ in range(generator.randrange(5)):
                rig.verifier.step()
            rig.verifier.remove(result.request)
        rig.finish()
    results = [rig.submit(one, ANSWER, **PARAMS) for one in PROMPTS]
    rig.finish()
    assert_as_plain(rig, results, plain)


def test_saves_are_skipped_rather_than_preempting(folder, plain):
    blocks = sum(least_blocks(plain, len(one)) for one in sequences(plain)[2:]) + 1
    rig = Rig(folder, blocks=blocks, step_tokens=40)
    results = [rig.submit(one, ANSWER, scope=bytes(len(one)), **PARAMS) for one in PROMPTS[2:]]
    rig.finish()
    assert not rig.scheduler.preemptions
    assert_as_plain(rig, results, (plain[0], plain[1][2:]))


def test_the_longest_context_leaves_room_for_one_state(folder, plain):
    rig, prompt = Rig(folder, blocks=least_blocks(plain, 320)), random_tokens(310)
    assert rig.runner.context_length == 320
    assert Rig(folder, blocks=rig.runner.blocks - 1).runner.context_length == 304
    assert_identical(rig, rig.generate(prompt, 10), plain[0], plain[0].generate(prompt, 10))


def test_choices_wait_for_the_state_that_the_first_saves(folder, plain):
    rig = Rig(folder, step_tokens=100)
    results = [rig.submit(PROMPTS[-1], ANSWER, **PARAMS) for _ in range(3)]
    rig.finish()
    assert [one.steps[0].cached_tokens for one in results] == [0, 160, 160]
    assert_as_plain(rig, results, (plain[0], [plain[1][-1]] * 3))


def test_a_prompt_is_scored_alike_when_it_is_cached_and_interrupted(folder, plain):
    def scores(rig, interrupted):
        result = rig.submit(PROMPTS[-1], 1, prompt_logprobs=1, **PARAMS)
        while rig.verifier.step():
            if interrupted and result.request in rig.scheduler:
                hand_over(rig, result.request)
        return [one for step in result.steps for one in step.prompt_logprobs]

    rig, expected = Rig(folder, step_tokens=27), scores(Rig(folder), False)
    assert len(expected) == len(PROMPTS[-1]) - 1
    assert scores(rig, False) == scores(rig, True) == expected


def test_hidden_states_come_with_a_hit_within_a_block(folder, plain):
    def hidden_states(rig, prompt):
        result = rig.submit(prompt, 30, **PARAMS)
        rig.verifier.step()
        states = rig.runner.read_hidden_states(slots_of(result.request.table.blocks, 0, len(prompt)))
        rig.finish()
        return states.view(torch.int16), result.steps[0].cached_tokens

    spec, tokens = HiddenStateSpec((1,), 64), sequences(plain)[0]
    rig = Rig(folder, model=hostile_drafter(tokens), k=20, hidden_states=spec)
    assert rig.generate(PROMPTS[0], ANSWER, **PARAMS | {"anchors": type(ANCHORS)()}).accepted
    states, cached = hidden_states(rig, [*tokens, 5, 6])
    assert cached == len(tokens) - 1 and cached % 16
    assert torch.equal(states, hidden_states(Rig(folder, hidden_states=spec), [*tokens, 5, 6])[0])


def test_a_decoding_request_needs_the_host_for_its_state_only_at_an_opener(folder, plain):
    rig = Rig(folder, model=perfect_drafter(*sequences(plain)))
    result = rig.submit(PROMPTS[0], ANSWER, **PARAMS)
    rig.verifier.step()
    state, calls = result.request.table.state, []
    settle = state.settle
    state.settle = lambda *arguments: calls.append(1) or settle(*arguments)
    rig.finish()
    assert 0 < len(calls) <= result.tokens.count(THINK) + 1 < len(result.steps) / 2


@pytest.mark.parametrize("pool", ["roomy", "tight"])
def test_a_hybrid_model_drafts(folder, plain, pool):
    drafter = draft_model(
        folder, 256 if pool == "roomy" else 2 * least_blocks(plain, 160), SteadyCosts(COSTS)
    )
    rig = Rig(folder, model=drafter, k=7)
    results = [rig.generate(prompt, ANSWER, **PARAMS) for prompt in PROMPTS]
    assert_as_plain(rig, results, plain)
    # It is the target in int8, so it would be wrong only if its own state were.
    assert all(one.accepted > ANSWER * 0.6 for one in results)
    assert drafter.pool.used == 0


def test_a_draft_model_keeps_the_state_of_its_confirmed_tokens_through_interruptions(folder, plain):
    drafter, tokens = draft_model(folder, costs=SteadyCosts(COSTS)), sequences(plain)[-1]
    seq_data = Rig(folder).submit(PROMPTS[-1], 1, **PARAMS).request.seq_data
    batch = Batch([DraftRequest(1, seq_data, 4)], FixedController(7).draft_budget(1, 1, 64))
    execute, widest = drafter.runner.execute, []

    def interrupt_at_the_end(segments, sampling):
        """By then a chain has written its state."""
        outputs = execute(segments, sampling)
        widest.extend(len(one.parents) for one in segments)
        if drafter.interrupt_guard._interruptible and len(widest) % 2:
            raise InterruptedError
        return outputs

    drafter.runner.execute = interrupt_at_the_end
    for count in (0, 1, 3, 2, 40, 1):
        seq_data.tokens += tokens[len(seq_data.tokens) :][:count]
        drafter.begin_ahead(batch)
        for _ in range(6):
            drafter.draft_ahead([batch], 1)
    session, runner = drafter._sessions[1], draft_model(folder).runner
    assert session.computed > len(PROMPTS[-1]) + 40 and max(widest) > 3
    segment = LinearBlocks(runner.config.cache, len(tokens)).segment(tokens[: session.computed], 0, 0)
    runner.forward([segment])
    expected = runner.executable.read_blocks(segment.states[: runner.config.cache.state_parts])
    assert torch.equal(drafter.runner.executable.read_blocks(session.table.state.current), expected)
