"""The controller counts the host's time."""

import pytest

from foredraft_drafter.lookup import LookupProposer
from foredraft_verifier.spec_decode.controller import AdaptiveController, StepReport
from support.rig import Rig, SteadyCosts

STEP = 0.005


def share_of_steps_drafting(controller, draft_seconds, accepted):
    drafting = 0
    for _ in range(3000):
        if controller.wants_drafts:
            drafting += 1
            controller.observe_step(StepReport(1, 4, STEP, 1, 1 + accepted, None, 0, draft_seconds))
        else:
            controller.observe_step(StepReport(1, 1, STEP, 1, 1, None, 0))
    return drafting / 3000


def test_drafting_pauses_while_it_costs_more_than_it_saves_and_then_resumes():
    controller = AdaptiveController(SteadyCosts({1: STEP, 64: STEP}))
    assert share_of_steps_drafting(controller, 0.01 * STEP, accepted=0) == 1
    assert 0 < share_of_steps_drafting(controller, STEP, accepted=0) < 0.03
    assert share_of_steps_drafting(controller, STEP, accepted=2) > 1 - 2.1 / (3000 * STEP)


def test_retries_that_keep_failing_come_further_apart_however_cheap_they_seem():
    controller = AdaptiveController(SteadyCosts({1: STEP, 64: STEP}))
    assert share_of_steps_drafting(controller, 0.1 * STEP, accepted=0) > 0.05
    assert 0 < share_of_steps_drafting(controller, 0.1 * STEP, accepted=0) < 0.01


def test_neither_one_stall_nor_a_slow_draft_model_pauses_lookup():
    controller = AdaptiveController(SteadyCosts({1: STEP, 64: STEP}))
    controller.observe_step(StepReport(1, 8, STEP, 1, 7, None, 0, draft_seconds=60 * STEP))
    for _ in range(500):
        assert controller.wants_drafts
        wait = 4 * STEP if controller.wants_model(controller.draft_budget(1, 1, 8)) else None
        controller.observe_step(StepReport(1, 2, STEP, 1, 1, wait, 0, draft_seconds=wait or 0))


def test_the_hosts_time_between_steps_makes_rows_cheaper_beside_it():
    controller = AdaptiveController(SteadyCosts({1: STEP, 100: STEP, 300: 2 * STEP}))
    assert controller.draft_budget(100, 100, 10).min_accept_probs[0] == pytest.approx(0.5, abs=0.03)
    for _ in range(200):
        controller.observe_step(StepReport(100, 100, STEP, 100, 100, None, 0, host_seconds=STEP))
    assert controller.draft_budget(100, 100, 10).min_accept_probs[0] == pytest.approx(0.25, abs=0.02)


def test_a_paused_controller_consults_no_proposer_and_the_text_is_the_same(target):
    controller, lookup = AdaptiveController(SteadyCosts({1: STEP, 64: STEP})), LookupProposer()
    while controller.wants_drafts:
        controller.observe_step(StepReport(1, 1, STEP, 1, 1, None, 0, draft_seconds=8 * STEP))
    lookup.propose = None
    answer = Rig(target, controller=controller, lookup=lookup).generate([5, 6] * 9, 10)
    assert answer.tokens == Rig(target, k=0).generate([5, 6] * 9, 10).tokens
