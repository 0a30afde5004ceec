"""The controller's account of a drafter whose time is the same at any depth."""

import pytest

from foredraft_verifier.spec_decode.controller import AdaptiveController, StepReport
from support.rig import MEMORY_BOUND, SteadyCosts


@pytest.mark.parametrize(("gains", "pays"), [((0, 0, 0, 4), True), ((0, 0, 0, 0, 0, 0, 0, 3), False)])
def test_a_block_is_asked_for_while_its_mean_gain_beats_its_wait(gains, pays):
    """Most blocks bring nothing, and each takes 0.6 of a step. The first wait holds a long catch-up."""
    controller, asked = AdaptiveController(SteadyCosts(MEMORY_BOUND)), 0
    for _ in range(2000):
        if controller.wants_model(controller.draft_budget(1, 1, 15)):
            gain, wait = gains[asked % len(gains)], 0.06 if asked else 30.0
            controller.observe_step(StepReport(1, 8, 0.1, 1, 1 + gain, wait, gain, False))
            asked += 1
        else:
            controller.observe_step(StepReport(1, 1, 0.1, 1, 1, None, 0, False))
    assert asked == 2000 if pays else 20 < asked < 200
