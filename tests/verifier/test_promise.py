"""Speculation changes the speed, never the text: nor one bit of the logits or the stored KV."""

import random
from collections import Counter

import pytest
from scipy import stats

from foredraft_drafter.lookup import LookupProposer
from foredraft_engine.backends.cpu.backend import kernel_paths
from foredraft_engine.step import Segment
from foredraft_verifier.spec_decode.controller import AdaptiveController
from support.budgets import calibrated_budget
from support.quantised_models import FORMATS, save_quantised
from support.rig import (
    MEMORY_BOUND,
    Rig,
    SteadyCosts,
    assert_identical,
    draft_model,
    hostile_drafter,
    perfect_drafter,
    random_tokens,
)
from support.tiny_models import save_model


def random_requests(generator, longer_by=0):
    shared = random_tokens(longer_by + generator.choice([16, 21, 32]), generator.random())
    requests = []
    for number in range(4):
        # A small alphabet, so that answers repeat themselves and lookup has something to find.
        alphabet = random_tokens(3, generator.random())
        params = {"logit_bias": dict.fromkeys(alphabet, 12)} if number in (0, 1) else {}
        if number % 2:
            params |= {
                "temperature": generator.choice([0.5, 1]),
                "seed": generator.getrandbits(64),
                "top_k": generator.choice([0, 20]),
                "top_p": generator.choice([1, 0.9]),
                "min_p": generator.choice([0, 0.05]),
            }
        if number >= 2:
            params |= {"repetition_penalty": 1.2, "presence_penalty": 0.3, "frequency_penalty": 0.4}
            params |= {"end_token_ids": frozenset(random_tokens(9, number)), "min_tokens": 25}
        requests.append((shared + generator.choices(alphabet, k=5 + 7 * number), params))
    return requests


def assert_no_bit_changes(target, draft, proposer, seed, **setting):
    generator, budget = random.Random(seed), setting.get("budget")
    # Under a budget, the first compaction falls inside some prompts and inside the others' answers.
    longer_by = budget.limit - 40 if budget else 0
    path, requests = kernel_paths()[seed % len(kernel_paths())], random_requests(generator, longer_by)
    plain_rig = Rig(target, path=path, k=0, **setting)
    plain = [plain_rig.generate(p, 50, scope=bytes(at), **params) for at, (p, params) in enumerate(requests)]
    assert sum(one.drafted + one.steps[0].cached_tokens for one in plain) == 0
    assert all(bool(one.request.evicted) == bool(budget) for one in plain)

    model = None
    if "model" in proposer:
        model = draft_model(draft, costs=SteadyCosts({1: 0.002, 8: 0.003}))
    elif proposer == "hostile":
        model = hostile_drafter(*(one.request.seq_data.tokens for one in plain), seed=seed)
    pressed = seed % 4 == 0
    rig = Rig(
        target,
        path=path,
        threads=generator.choice([1, 2, 3, 5]),
        many_streams=generator.random() < 0.5,
        model=model,
        lookup=LookupProposer() if "lookup" in proposer else None,
        k=generator.choice([1, 4, 7, 20]),
        controller=AdaptiveController(SteadyCosts(MEMORY_BOUND)) if seed % 3 == 0 else None,
        step_tokens=generator.choice([7, 16, 33, 256]),
        blocks=(13 if budget else 11) if pressed else 256,
        **setting,
    )
    batched = [rig.submit(prompt, 50, **params) for prompt, params in requests]
    rig.finish()
    assert bool(rig.scheduler.preemptions) == pressed
    alone_and_warm = [rig.generate(prompt, 50, **params) for prompt, params in requests]
    # Compacted requests let go of the prefix, so a batch of them may push it out of a small pool.
    warm = alone_and_warm[1:] if budget and pressed else alone_and_warm
    assert all(one.steps[0].cached_tokens >= 16 for one in warm)

    for results in (batched, alone_and_warm):
        for result, expected in zip(results, plain, strict=True):
            assert_identical(rig, result, plain_rig, expected)
        accepted = sum(result.accepted for result in results)
        # A draft model sees the tokens that the target has evicted, so it agrees less often.
        least = 40 if "model" in proposer and not budget else 8
        assert accepted == 0 if proposer == "off" else accepted >= least


@pytest.mark.parametrize("proposer", ["off", "lookup", "model", "model and lookup", "hostile"])
@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(6, 20))]
)
def test_no_way_of_running_changes_a_bit(target, draft, proposer, seed):
    assert_no_bit_changes(target, draft, proposer, seed)


@pytest.fixture(scope="module", params=["int8", "awq", "fp8 block", "kv_int8", "budget", "all"])
def lossy(request, target, tmp_path_factory):
    """A model, and the settings of a feature that changes its text."""
    feature, scratch = request.param, tmp_path_factory.mktemp("lossy")
    published = "w4a16" if feature == "all" else feature
    folder = save_quantised(scratch, published)[0] if published in FORMATS else target
    setting = {name: True for name in ("int8", "kv_int8") if feature in (name, "all")}
    if feature in ("budget", "all"):
        setting["budget"] = calibrated_budget(folder, scratch / "statistics.safetensors")
    return folder, setting


@pytest.mark.parametrize(
    ("proposer", "seed"),
    [
        ("model and lookup", 0),
        ("hostile", 1),
        pytest.param("hostile", 4, marks=pytest.mark.full),
        pytest.param("model and lookup", 3, marks=pytest.mark.full),
    ],
)
def test_nor_with_quantised_weights_or_keys_or_under_a_budget(lossy, proposer, seed):
    folder, setting = lossy
    assert_no_bit_changes(folder, folder, proposer, seed, **setting)


@pytest.mark.parametrize("k", [1, 4, 7])
def test_exactly_tied_logits_break_the_same_way_at_any_draft_length(tmp_path, k):
    def twin_every_token(model):
        model.lm_head.weight[131:259] = model.lm_head.weight[3:131]

    folder, prompt = save_model(tmp_path, edit=twin_every_token), random_tokens(9)
    plain = Rig(folder, k=0).generate(prompt, 128, logprobs=2)
    assert sum(one.top_logprobs[0][1] == one.top_logprobs[1][1] for one in plain.samples) > 100
    assert max(plain.tokens) < 131

    rig = Rig(folder, k=k, model=perfect_drafter(prompt + plain.tokens))
    alone = rig.generate(prompt, 128)
    batch = [rig.submit(prompt, 128), rig.submit(random_tokens(30, 1), 128), rig.submit(prompt, 128)]
    rig.finish()
    assert alone.tokens == batch[0].tokens == batch[2].tokens == plain.tokens
    assert alone.accepted == alone.drafted >= 63


@pytest.mark.parametrize(("length", "count"), [(4, 3000), pytest.param(5, 10_000, marks=pytest.mark.full)])
def test_sampled_answers_follow_the_target_whatever_the_drafter_believes(tmp_path, length, count):
    shape = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    target, unlike = (save_model(tmp_path / str(seed), seed=seed, **shape) for seed in (0, 1))
    rig, prompt = Rig(target, model=draft_model(unlike), k=3), [3, 4]
    rig.runner.stored = lambda blocks, count: None

    expected = {(): float(count)}
    for _ in range(length):
        earlier, expected = expected, {}
        for tokens, share in earlier.items():
            best = rig.runner.forward([Segment([*prompt, *tokens], [0], 0, 0, 1)])[0].double().topk(3)
            for token, chance in zip(
                best.indices.tolist(), (best.values / 0.7).softmax(0).tolist(), strict=True
            ):
                expected[(*tokens, token)] = share * chance

    results = [rig.submit(prompt, length, temperature=0.7, top_k=3, seed=seed) for seed in range(count)]
    rig.finish()
    counts = Counter(tuple(result.tokens) for result in results)
    assert counts.keys() <= expected.keys()
    assert stats.chisquare([counts[tokens] for tokens in expected], list(expected.values())).pvalue > 0.001
    assert 0.05 < sum(one.accepted for one in results) / sum(one.drafted for one in results) < 0.8
