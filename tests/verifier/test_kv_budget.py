"""Under a KV budget the text depends on the budget, and on nothing else that it did not depend on before."""

import re
import runpy
from pathlib import Path

import pytest
import torch

from foredraft_engine.kv_budget import KvBudget
from foredraft_engine.step import Segment
from foredraft_kv.keys import chain_keys, root_key
from foredraft_kv.local_blocks import LocalBlocks
from support.budgets import calibrated_budget
from support.rig import Rig, hostile_drafter, peak_blocks, perfect_drafter, random_tokens

BENCHMARK = str(Path(__file__).parents[2] / "benchmarks" / "kv_budget.py")
SHARED = random_tokens(330)
# Compactions fall after 160, 288 and 416 tokens: in prompts, in answers, and just where a prompt ends.
PROMPTS = [SHARED[:length] for length in (5, 100, 159, 160, 161, 288, 330)] + [random_tokens(140, seed=1)]
LENGTH = 430


@pytest.fixture(scope="module")
def budget(target, tmp_path_factory):
    return calibrated_budget(target, tmp_path_factory.mktemp("statistics") / "target.safetensors")


def submit(rig, at):
    return rig.submit(PROMPTS[at], LENGTH - len(PROMPTS[at]), temperature=1, seed=at, logprobs=2)


def alone(target, budget, at):
    rig = Rig(target, k=0, budget=budget)
    result = submit(rig, at)
    rig.finish()
    return result


@pytest.fixture(scope="module")
def plain(target, budget):
    return [alone(target, budget, at) for at in range(len(PROMPTS))]


def texts(results):
    return [one.request.seq_data.tokens for one in results]


def assert_same(result, expected):
    assert result.samples == expected.samples
    assert torch.equal(result.kv, expected.kv)


def counted(rig, name, **labels):
    return rig.metrics.registry.get_sample_value(f"foredraft_{name}_total", labels)


def watch_published_blocks(rig):
    """Returns a check that no published block has changed since it was first seen."""
    pool, storage, contents = rig.scheduler.pool, rig.runner.storage, {}

    def check():
        for key, publication in pool._cached_blocks.items():
            now = storage.read_blocks([publication.block])
            assert torch.equal(contents.setdefault(key, now), now)

    return check


def test_the_text_is_the_full_caches_until_the_first_compaction_and_not_after_it(target, budget, plain):
    full, window = (alone(target, other, 1).samples for other in (None, KvBudget(32)))
    # Token 160 is chosen from all 160 slots.
    assert plain[1].samples[:61] == full[:61] == window[:61]
    assert len({one[61].logprob for one in (plain[1].samples, full, window)}) == 3


def test_positions_go_on_counting_while_slots_start_again(target):
    rig = Rig(target, k=0, budget=KvBudget(32))
    result, runner = rig.generate(SHARED[:161], 1), Rig(target).runner
    runner.forward([Segment(SHARED[:160], range(10), 0, 0, 0)])
    for slot, source in enumerate(range(132, 160), 4):
        runner.executable.copy_slot(source, slot)
    logits = runner.forward([Segment(SHARED[160:161], range(10), 32, 160, 1)])
    assert rig.runner.logits[tuple(SHARED[:161])] == {logits.numpy().tobytes()}
    assert len(result.kv) == 33


@pytest.mark.parametrize(
    ("drafter", "settings"),
    [
        (perfect_drafter, {"k": 64}),
        (perfect_drafter, {"k": 5, "step_tokens": 23, "blocks": 10}),
        (hostile_drafter, {"k": 9, "step_tokens": 100, "blocks": 23}),
        (hostile_drafter, {"k": 9, "step_tokens": 300, "blocks": 36, "overlap": True}),
    ],
)
def test_no_bit_depends_on_drafts_chunks_the_batch_or_the_pool(target, budget, plain, drafter, settings):
    rig = Rig(target, model=drafter(*texts(plain)), budget=budget, **settings)
    results, check = [submit(rig, at) for at in range(len(PROMPTS))], watch_published_blocks(rig)
    while rig.verifier.step():
        check()
    rig.finish()
    for result, expected in zip(results, plain, strict=True):
        assert_same(result, expected)
        assert result.accepted > 20
    assert counted(rig, "compactions") >= 3 * len(PROMPTS)


def test_an_8_bit_cache_is_compacted_with_its_scales(target, budget):
    rigs = [Rig(target, k=0, budget=one, kv_int8=True) for one in (None, budget)]
    # What each head keeps of 160 tokens, and the one that follows.
    full, kept = (rig.generate(SHARED[:161], 1).kv.permute(1, 2, 0, 3, 4).flatten(3) for rig in rigs)
    assert (kept[:, :, :32, None] == full[:, :, None]).all(-1).any(-1).all()
    expected = submit(rigs[1], 1)
    rigs[1].finish()
    rig = Rig(target, model=hostile_drafter(*texts([expected])), step_tokens=23, budget=budget, kv_int8=True)
    result = submit(rig, 1)
    rig.finish()
    assert_same(result, expected)
    assert result.accepted > 20


def test_a_preempted_request_replays_its_compactions(target, budget, plain):
    rig = Rig(target, k=0, blocks=12, budget=budget)
    late = rig.submit(PROMPTS[1], LENGTH - 100, temperature=1, seed=1, logprobs=2, batch=True)
    while late.request.computed < 400:
        rig.verifier.step()
    urgent = submit(rig, 7)
    rig.finish()
    assert_same(late, plain[1])
    assert_same(urgent, plain[7])
    assert (rig.scheduler.preemptions, counted(rig, "compactions")) == (1, 2 + 3 + 3)


def test_a_prefix_outlives_its_compaction_and_hits_stop_before_it(target, budget, plain):
    rig, offered = Rig(target, budget=budget), []
    rig.scheduler.pool.on_offload = offered.extend
    for cached in (0, 144):
        result = submit(rig, 6)
        rig.finish()
        assert_same(result, plain[6])
        assert result.steps[0].cached_tokens == cached
    keys = chain_keys(root_key(rig.runner.fingerprint, b""), SHARED[:144])
    assert set(rig.scheduler.pool._cached_blocks) == set(offered) == set(keys)


def test_a_tight_pool_keeps_the_start_of_a_compacted_prefix(target, budget):
    # The request takes ten blocks, which leaves room for three of its prefix.
    rig = Rig(target, k=0, blocks=13, budget=budget)
    assert [rig.generate(SHARED, 1).steps[0].cached_tokens for _ in range(2)] == [0, 48]


@pytest.mark.parametrize("blocks", [12, 13, 40])
def test_a_request_that_shares_a_prefix_is_unharmed_by_anothers_compaction(target, budget, plain, blocks):
    rig = Rig(target, k=0, blocks=blocks, budget=budget)
    first, check = submit(rig, 2), watch_published_blocks(rig)
    rig.verifier.step()
    # It holds six of the first's blocks. The first needs copies of two, for which a pool of 12 has no room.
    second = submit(rig, 1)
    for _ in range(2):
        rig.verifier.step()
    assert (first.request.evicted, rig.scheduler.preemptions) == (128, blocks < 13)
    while rig.verifier.step():
        check()
    assert_same(first, plain[2])
    assert_same(second, plain[1])
    assert second.steps[0].cached_tokens == 96


@pytest.mark.parametrize("computed", [150, 159, 160, 161, 300])
def test_a_request_goes_on_at_another_verifier(target, budget, plain, computed):
    old, new = Rig(target, k=0, budget=budget), Rig(target, k=0, budget=budget)
    before = submit(old, 1)
    while before.request.computed < computed:
        old.verifier.step()
    assert old.verifier.hand_over(before.request) == computed
    source, receiver = (LocalBlocks(rig.scheduler.pool, rig.runner.storage) for rig in (old, new))
    keys = list(old.scheduler.pool._cached_blocks)
    receiver.copy_in(keys, source.copy_out(keys))
    after = submit(new, 1)
    after.request.seq_data.tokens += before.tokens
    after.request.computed_before, after.request.interruption = computed, "handover"
    new.finish()
    assert before.samples + after.samples == plain[1].samples
    assert counted(new, "recomputed_tokens", cause="handover") == (computed - 144 if computed >= 160 else 0)


def test_six_thousand_tokens_hold_under_an_eighth_of_the_full_caches_blocks(endless, tmp_path):
    rig = Rig(endless, k=0, blocks=400, budget=calibrated_budget(endless, tmp_path / "statistics", 512))
    peak, result, held = peak_blocks(rig), rig.submit(SHARED[:20], 6000), set()
    rig.runner.recorded_forward = lambda segments, _: rig.runner.forward(segments)
    while rig.verifier.step():
        if result.request.evicted and rig.scheduler.running:
            held.add(rig.scheduler.pool.used)
    assert len(result.tokens) == 6000
    assert peak == [40] and 8 * 40 < 6000 / 16
    assert held == set(range(33, 41))


def test_a_batch_that_is_preempted_without_a_budget_is_not_with_one(target, budget):
    preemptions = []
    for one in (None, budget):
        rig = Rig(target, k=0, blocks=30, budget=one)
        for seed in range(3):
            rig.submit(random_tokens(20, seed), 400)
        rig.finish()
        preemptions.append(rig.scheduler.preemptions)
    assert preemptions[0] > 0 and preemptions[1] == 0


def test_blocks_that_a_compaction_frees_for_a_while_admit_nobody(target, budget):
    rig = Rig(target, k=0, blocks=16, budget=budget)
    rig.submit(SHARED[:170], 200)
    rig.submit(random_tokens(140, seed=1), 100)
    rig.finish()
    assert rig.scheduler.preemptions == 0


def test_the_benchmark_scores_a_text_as_a_verifier_would(target, budget, plain):
    losses, tokens = runpy.run_path(BENCHMARK)["losses"], texts(plain)[1]
    measured = losses(Rig(target, budget=budget).runner, tokens, 99)
    assert measured == pytest.approx([-choice.logprob for choice in plain[1].samples], abs=1e-4)


@pytest.mark.full
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("perplexity --tokens 300 --passages 2 --budgets 32", r"278 tokens.*TriAttention: \d.*window: \d"),
        ("blocks --tokens 448 --budget 32", "at most 10 of 30 blocks.*at most 30 of 30 blocks.*1/3.0"),
        ("throughput --batch 3 --budget 32", r"; 0 preemptions.*; [1-9]\d* preemptions.*x the throughput"),
    ],
)
def test_the_benchmark_runs(target, tmp_path, capsys, arguments, expected):
    (text := tmp_path / "text").write_text(" ".join(str(number**3) for number in range(300)))
    command, *flags = arguments.split()
    main = runpy.run_path(BENCHMARK)["main"]
    main([command, str(target), str(text), "--threads=1", "--calibration-tokens=300", *flags])
    assert re.search(expected, capsys.readouterr().out, re.DOTALL)
