"""The controller, under given step costs instead of measured ones."""

import random
import statistics
import time

import pytest

from foredraft_drafter.lookup import LookupProposer
from foredraft_engine.layer_specs import ExpertsSpec
from foredraft_engine.proposer import Draft
from foredraft_verifier.spec_decode.controller import AdaptiveController, StepReport
from support.rig import MEMORY_BOUND, Double, Rig, SteadyCosts, draft_model, perfect_drafter, random_tokens

PROMPT = random_tokens(12)


def adaptive(costs=MEMORY_BOUND):
    return AdaptiveController(SteadyCosts(costs))


@pytest.fixture(scope="module")
def sequence(target):
    return PROMPT + Rig(target, k=0).generate(PROMPT, 480).tokens


def test_a_sure_drafter_gets_long_drafts(target, sequence):
    result = Rig(target, controller=adaptive(), model=perfect_drafter(sequence)).generate(PROMPT, 480)
    assert max(step.accepted for step in result.steps) >= 20
    assert len(result.steps) < 30


def test_nothing_is_drafted_where_a_row_costs_as_much_as_a_step(target, sequence):
    rig = Rig(target, controller=adaptive({1: 0.1, 64: 6.4}), model=perfect_drafter(sequence))
    assert rig.generate(PROMPT, 100).drafted == 0


@pytest.mark.parametrize(("miss_cost", "length", "pays"), [(0, 2, True), (5, 2, False), (5, 40, True)])
def test_with_experts_only_a_long_draft_pays_for_its_first_rows(target, sequence, miss_cost, length, pays):
    """Every other draft is right. Loading the missed experts makes the first rows dear."""
    experts = ExpertsSpec(count=32, top_k=4, hidden=1, inner=1)
    times = {rows: 0.1 + (0.002 + miss_cost) * experts.touched(rows) + rows / 1e4 for rows in (1, 4, 16, 64)}
    coin = random.Random(0)

    def draft(request):
        future = sequence[len(request.seq_data.tokens) :][: min(length, request.max_depth)]
        return Draft.chain(
            future if coin.random() < 0.5 else [0] * len(future), [0.5] + [0.99] * (len(future) - 1)
        )

    rig = Rig(target, controller=AdaptiveController(SteadyCosts(times, experts)), model=Double(draft))
    result = rig.generate(PROMPT, 400)
    assert result.accepted > 150 if pays else result.drafted < 40


def test_drafts_shrink_as_the_batch_grows(target, draft):
    def drafted_a_step(requests):
        rig = Rig(
            target, controller=adaptive(), model=draft_model(draft, costs=SteadyCosts({1: 0.002, 64: 0.01}))
        )
        results = [rig.submit(random_tokens(4, seed), 60) for seed in range(requests)]
        rig.finish()
        return sum(one.drafted for one in results) / sum(len(one.steps) for one in results)

    assert drafted_a_step(1) > 2 * drafted_a_step(8) > 2 > 8 * drafted_a_step(50)


def test_a_probe_of_a_poor_drafter_does_not_have_it_read_whole_prompts():
    controller = adaptive({1: 0.1, 64: 0.73})
    assert controller.draft_budget(1, 1, 63).background_prefill
    controller.calibration.hit_rate = 0.04
    for _ in range(30):
        controller.observe_step(StepReport(1, 1, 0.1, 1, 1, None, 0))
    probe = controller.draft_budget(1, 1, 63)
    assert (probe.hit_rate, controller.wants_model(probe), probe.background_prefill) == (1, True, False)


def test_a_confident_useless_drafter_is_written_off_and_can_recover(target, sequence):
    asked = []

    def wrong(request):
        asked.append(request.seq_data.output_length)
        time.sleep(0.01)
        return Draft.chain([0] * 10, [0.99] * 10)

    drafter = Double(wrong)
    rig = Rig(target, controller=adaptive(), model=drafter)
    assert rig.generate(PROMPT, 480).accepted < 5
    assert asked[:20] == list(range(1, 21))
    assert sum(place >= 240 for place in asked) < 240 / 10

    drafter.draft = perfect_drafter(sequence).draft
    assert rig.generate(PROMPT, 480).accepted > 300


def test_a_poor_drafter_that_declines_to_guess_is_asked_only_to_probe_and_can_recover(target, sequence):
    drafter, asked = Double(lambda request: Draft.chain([0], [0.5])), []
    propose = drafter.propose

    def unless_seldom_right(requests, draft_budget):
        asked.append(draft_budget.hit_rate)
        return propose(requests, draft_budget) if draft_budget.hit_rate > 0.2 else [Draft() for _ in requests]

    drafter.propose = unless_seldom_right
    rig = Rig(target, controller=adaptive(), model=drafter)
    rig.generate(PROMPT, 480)
    assert 480 / 30 < len(asked) < 480 / 8

    drafter.draft = perfect_drafter(sequence).draft
    assert rig.generate(PROMPT, 480).accepted > 200


def test_second_guesses_fill_the_free_rows(target, sequence):
    def second_guess_is_right(request):
        return Draft([0, sequence[len(request.seq_data.tokens)]], [-1, -1], [0.6, 0.3])

    result = Rig(target, controller=adaptive(), model=Double(second_guess_is_right)).generate(PROMPT, 101)
    assert (result.tokens, result.accepted) == (sequence[12:113], 50)


def test_lookup_in_an_earlier_answer_extends_the_model_to_long_drafts(target, draft):
    model = draft_model(draft, costs=SteadyCosts({1: 0.002, 8: 0.003}))
    rig = Rig(target, controller=adaptive(), model=model, lookup=LookupProposer())
    first, again = rig.generate(PROMPT, 400), rig.generate(PROMPT, 400)
    assert max(step.accepted for step in again.steps) >= 32
    assert len(again.steps) < len(first.steps) / 2


def test_calibration_learns_what_a_confidence_is_worth(target, sequence):
    generator, controller = random.Random(0), adaptive()

    def overconfident(request):
        confidence, right = generator.random(), sequence[len(request.seq_data.tokens)]
        return Draft.chain([right ^ (generator.random() > confidence**3)], [confidence])

    controller.wants_model = lambda draft_budget, missing: True
    rig = Rig(target, controller=controller, model=Double(overconfident))
    for _ in range(12):
        rig.submit(PROMPT, 400)
    rig.finish()
    curve = controller.calibration.model_curve(True)
    assert [curve[knot] for knot in (3, 10, 14)] == pytest.approx([0.01, 0.24, 0.67], abs=0.09)


def test_a_large_batch_and_one_hiccup_do_not_write_a_good_drafter_off(target, sequence):
    drafter = perfect_drafter(sequence)
    pauses, draft = [0.5], drafter.draft
    drafter.draft = lambda request: time.sleep(pauses.pop() if pauses else 0) or draft(request)
    rig = Rig(target, controller=adaptive(), model=drafter)
    for seed in range(60):
        rig.submit(random_tokens(4, seed + 1), 40)
    rig.finish()
    assert not pauses
    assert len(rig.generate(PROMPT, 100).steps) < 10


@pytest.mark.parametrize("hard", [0, 4])
def test_easy_requests_get_long_drafts_only_if_that_slows_no_other_request(target, sequence, hard):
    costs = SteadyCosts({1: 0.1, 8: 0.1, 256: 1.34})
    rig = Rig(target, controller=AdaptiveController(costs), model=perfect_drafter(sequence))
    easy = [rig.submit(PROMPT, 400) for _ in range(8 - hard)]
    for seed in range(hard):
        rig.submit(random_tokens(12, seed + 1), 100)
    for _ in range(60):
        rig.verifier.step()
    steps = list(zip(*(one.steps for one in easy), strict=False))[1:]
    seconds = statistics.mean(costs.seconds(8 + sum(one.drafted for one in step)) for step in steps)
    assert sum(one.accepted for one in easy) > 30
    assert seconds < 0.1 / 0.93 if hard else seconds > 0.2


def test_a_request_without_speculation_is_seldom_made_to_wait_for_anothers_drafts(target, sequence):
    drafter = perfect_drafter(sequence)
    draft, asked = drafter.draft, []
    drafter.draft = lambda request: asked.append(time.sleep(0.01)) or draft(request)
    controller = adaptive({1: 0.01, 3: 0.01, 4: 0.03})
    controller.wants_model = lambda *_: True
    rig = Rig(target, controller=controller, model=drafter)
    rig.submit(PROMPT, 200)
    rig.submit(PROMPT, 200).request.speculation = "off"
    rig.finish()
    assert 0 < len(asked) < 15
