"""Feature drafters inside a verifier."""

import pytest

from foredraft_drafter.hidden_states.loading import load_hidden_state_proposer
from foredraft_drafter.lookup import LookupProposer
from foredraft_engine.backends.cpu.backend import CpuBackend
from foredraft_engine.runner import Runner
from foredraft_verifier.spec_decode.controller import AdaptiveController
from support import rig as rigs
from support.hidden_state_drafters import (
    KINDS,
    add_record,
    save_drafter,
    save_wheel_drafter,
    save_wheel_target,
    wheel,
)
from support.rig import MEMORY_BOUND, Rig, SteadyCosts, random_tokens
from support.tiny_models import EOS

PROMPTS = [wheel(3, 17), wheel(40, 33), wheel(250, 70)]


@pytest.fixture(scope="module")
def wheel_target(tmp_path_factory):
    return save_wheel_target(tmp_path_factory.mktemp("wheel"))


@pytest.fixture
def serve(monkeypatch):
    def make(target, drafter, cache_tokens=2048, **settings):
        proposer = load_hidden_state_proposer(drafter, target, CpuBackend(int8=True), cache_tokens)
        with monkeypatch.context() as patch:
            patch.setattr(
                rigs, "RecordingRunner", lambda *given, **_: Runner(*given, hidden_states=proposer.spec)
            )
            rig = Rig(target, model=proposer, **settings)
        rig.runner.stored = lambda blocks, count: None
        return rig, proposer

    return make


def run(rig, prompts, max_tokens, **params):
    results = [rig.submit(prompt, max_tokens, **params) for prompt in prompts]
    rig.finish()
    return results


def is_always_right(result):
    """The last step may have no room for a whole chain, and then verifies second guesses too."""
    return all(step.accepted == step.drafted for step in result.steps[:-1])


@pytest.mark.parametrize("kind", KINDS)
def test_a_drafter_that_reads_the_hidden_states_is_never_wrong_cold_or_warm(
    wheel_target, tmp_path, serve, kind
):
    rig, proposer = serve(wheel_target, save_wheel_drafter(tmp_path, wheel_target, kind), step_tokens=48)
    for cached in (False, True):
        results = run(rig, PROMPTS, 41)
        assert [one.tokens for one in results] == [wheel(prompt[-1], 42)[1:] for prompt in PROMPTS]
        assert all(map(is_always_right, results))
        assert min(one.accepted for one in results) >= 31
        assert all(one.request.cached_tokens for one in results) == cached
    assert proposer.pool.used == 0


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "params", [{}, {"temperature": 1, "seed": 5, "top_p": 0.9, "repetition_penalty": 1.2}]
)
def test_wide_trees_and_lookup_leave_the_text_alone(target, tmp_path, serve, kind, params):
    controller = AdaptiveController(SteadyCosts(MEMORY_BOUND))
    drafter = add_record(save_drafter(tmp_path, target, kind), target, shortlist=list(range(0, 259, 2)))
    rig, _ = serve(target, drafter, controller=controller, lookup=LookupProposer())
    prompts = [random_tokens(9, 1) * 3, random_tokens(40)]
    results = run(rig, prompts, 24, **params)
    assert [one.tokens for one in results] == [
        one.tokens for one in run(Rig(target, k=0), prompts, 24, **params)
    ]
    assert sum(one.drafted for one in results) > 24


@pytest.mark.parametrize(("kind", "cache_tokens"), [("dflash", 128), ("eagle3", 256)])
def test_a_full_cache_costs_drafts_until_there_is_room(wheel_target, tmp_path, serve, kind, cache_tokens):
    rig, proposer = serve(wheel_target, save_wheel_drafter(tmp_path, wheel_target, kind), cache_tokens)
    prompts = [wheel(token, 20) for token in (3, 30, 60)]
    results = run(rig, prompts, 61)
    assert [one.tokens for one in results] == [wheel(prompt[-1], 62)[1:] for prompt in prompts]
    assert all(map(is_always_right, results))
    assert 16 <= min(one.accepted for one in results) < 48
    assert proposer.pool.used == 0


@pytest.mark.parametrize("kind", ["dflash", "eagle3"])
def test_shared_noise_foresees_where_sampling_leaves_the_wheel(tmp_path, serve, kind):
    target = save_wheel_target(tmp_path / "target", sharpness=0.1)
    rig, _ = serve(target, save_wheel_drafter(tmp_path / "drafter", target, kind, mimic=True), k=1)
    results = [rig.submit(wheel(3, 20), 3, temperature=1, seed=seed) for seed in range(48)]
    rig.finish()
    first, second = wheel(3, 22)[20:]
    leaving = [one for one in results if one.tokens[0] == first and one.tokens[1] != second]
    assert len(leaving) >= 5
    assert sum(one.accepted for one in leaving) >= 0.6 * len(leaving)


def test_a_grammar_prunes_the_drafts_and_keeps_the_rest(wheel_target, tmp_path, serve):
    rig, _ = serve(wheel_target, save_wheel_drafter(tmp_path, wheel_target))
    settings = {"grammar": "start: /[a-z]{60}/", "end_token_ids": frozenset({EOS})}
    # The letters from a to p, and so one wheel, which the grammar ends.
    (result,) = run(rig, [wheel(67, 20)], 99, **settings)
    assert result.tokens == [*wheel(67, 80)[20:], EOS]
    assert result.accepted >= 44
