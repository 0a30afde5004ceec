import pytest
import torch

from foredraft_engine.proposer import Draft
from foredraft_verifier.spec_decode.controller import FixedController
from support.rig import Double, Rig, draft_model, random_tokens


@pytest.fixture(autouse=True)
def patient_controller(monkeypatch):
    """Accepted drafts are counted, so a stall must not cut one short."""
    monkeypatch.setattr(FixedController, "_WAIT_SECONDS", 600)


@pytest.mark.parametrize(("length", "cached"), [(15, 0), (16, 0), (17, 16), (32, 16)])
def test_a_cached_prompt_leaves_its_last_token_to_compute(target, draft, length, cached):
    rig, prompt = Rig(target, model=draft_model(draft)), random_tokens(length)
    cold, warm = rig.generate(prompt, 30), rig.generate(prompt, 30)
    assert (cold.steps[0].cached_tokens, warm.steps[0].cached_tokens) == (0, cached)
    assert warm.tokens == cold.tokens
    assert warm.accepted >= cold.accepted - 1 > 10


def test_another_scope_gets_no_cached_tokens(target):
    rig, prompt = Rig(target), random_tokens(40)
    hits = [rig.generate(prompt, 1, scope=scope).steps[0].cached_tokens for scope in (b"a", b"b", b"a")]
    assert hits == [0, 0, 32]


def test_drafts_never_write_to_shared_blocks_and_acceptance_survives_sharing(target, draft):
    prefix = random_tokens(32)
    prompts = [[*prefix, 10 + number] for number in range(8)]
    cold_rig = Rig(target, model=draft_model(draft))
    cold = [cold_rig.generate(prompt, 40, scope=bytes(at)) for at, prompt in enumerate(prompts)]

    drafter = draft_model(draft)
    rig = Rig(target, model=drafter)
    rig.generate([*prefix, 9], 5)
    warm = [rig.submit(prompt, 40) for prompt in prompts]
    rig.verifier.step()
    (shared,) = {tuple(result.request.table.blocks[:2]) for result in warm}
    before = rig.runner.stored(shared, 32)
    rig.finish()

    assert torch.equal(rig.runner.stored(shared, 32), before)
    assert [one.tokens for one in warm] == [one.tokens for one in cold]
    assert [one.accepted for one in warm] == pytest.approx([one.accepted for one in cold], abs=1)
    assert sum(one.accepted for one in warm) > 150
    assert drafter.pool.used == 0


def test_under_pressure_the_oldest_request_always_advances(target, draft):
    prompts = [random_tokens(10, seed) for seed in range(3)]
    rig = Rig(target, blocks=8, model=draft_model(draft))
    results = [rig.submit(prompt, 70) for prompt in prompts]
    while oldest := next((one for one in results if len(one.tokens) < 70), None):
        before = len(oldest.tokens)
        rig.verifier.step()
        assert len(oldest.tokens) > before
    assert 0 < rig.scheduler.preemptions < 8
    assert [one.tokens for one in results] == [Rig(target, k=0).generate(one, 70).tokens for one in prompts]
    assert all(one.accepted > 20 for one in results)


def test_a_long_prefill_is_chunked_under_the_budget_and_stops_nobody(target):
    rig, sizes = Rig(target, step_tokens=16, model=draft_model(target)), []
    forward = rig.runner.forward
    rig.runner.forward = lambda segments: (
        sizes.append(sum(len(one.tokens) for one in segments)) or forward(segments)
    )
    decoding = rig.submit([5, 6], 300)
    rig.verifier.step()
    long = rig.submit(random_tokens(200), 5)
    while not long.steps:
        before = len(decoding.tokens)
        rig.verifier.step()
        assert len(decoding.tokens) > before
    assert max(sizes) == 16
    assert len(sizes) > 13


@pytest.mark.parametrize("steps", [0, 1, 12], ids=["queued", "prefill", "decode"])
def test_cancelling_frees_the_blocks_of_both_models(target, steps):
    drafter = draft_model(target)
    rig = Rig(target, step_tokens=16, model=drafter)
    result = rig.submit(random_tokens(100), 300)
    for _ in range(steps):
        rig.verifier.step()
    assert (bool(rig.scheduler.pool.used), bool(drafter.pool.used)) == (steps > 0, steps > 0)
    rig.verifier.remove(result.request)
    assert not rig.verifier.step()
    assert rig.scheduler.pool.used == drafter.pool.used == 0


def test_drafts_stop_at_the_limit_on_rows_of_logits(target):
    drafter = Double(lambda request: Draft.chain([5] * request.max_depth, [0.9] * request.max_depth))
    rig = Rig(target, model=drafter, k=8, max_outputs=10)
    results = [rig.submit(random_tokens(5, seed), 20) for seed in range(3)]
    assert rig.verifier.step() and rig.verifier.step()
    assert sum(1 + result.steps[1].drafted for result in results) == 10
