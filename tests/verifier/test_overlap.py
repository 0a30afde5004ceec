"""What the host does while the device runs: it sends the last step's outputs, and has drafts made ahead."""

import random
from dataclasses import replace

import pytest
import torch

from foredraft_engine.proposer import Draft, Drafts
from foredraft_kv.local_blocks import LocalBlocks
from foredraft_verifier.spec_decode.controller import AdaptiveController, FixedController, Shortfall
from foredraft_verifier.spec_decode.speculator import DraftsAhead
from support.rig import Double, Rig, SteadyCosts, hostile_drafter, perfect_drafter, random_tokens
from support.tiny_models import EOS

PROMPT = random_tokens(12)


class Ahead(Double):
    """Drafts like another proposer when a step starts, and answers `delay` steps late."""

    drafts_ahead, shortest_wait = True, 0.05

    def __init__(self, other, delay=0):
        super().__init__(other.draft)
        self.waited_for, self._delay, self._answers = 0, delay, []

    def propose(self, requests, draft_budget):
        self.waited_for += 1
        return super().propose(requests, draft_budget)

    def start_ahead(self, requests, draft_budget):
        drafts = Drafts.of(self.draft(replace(one, max_depth=64)) for one in requests)
        lengths = [len(one.seq_data.tokens) for one in requests]
        self._answers.append(DraftsAhead([one.id for one in requests], lengths, drafts))

    def collect_ahead(self):
        return [self._answers.pop(0)] if len(self._answers) > self._delay else []


class NeverWaits(FixedController):
    def wants_model(self, draft_budget, shortfall):
        return False


@pytest.fixture(scope="module")
def answer(target):
    return Rig(target, k=0).generate(PROMPT, 101).tokens


def test_outputs_leave_after_the_next_step_has_started_and_at_once_if_there_is_none(target):
    rig, seen = Rig(target, k=0, overlap=True), []
    result, start = rig.submit(PROMPT, 3), rig.runner.start

    def noting_start(*step):
        at_start, collect = len(result.tokens), start(*step)
        return lambda: seen.append((at_start, len(result.tokens))) or collect()

    rig.runner.start = noting_start
    rig.finish()
    assert (seen, len(result.tokens)) == ([(0, 0), (0, 1), (1, 2)], 3)


def test_outputs_leave_before_any_wait_for_a_draft(target):
    behind = []

    def draft(request):
        behind.append(request.seq_data.output_length - len(result.tokens))
        return Draft()

    rig = Rig(target, model=Double(draft), overlap=True)
    result = rig.submit(PROMPT, 6)
    rig.finish()
    assert behind == [0] * 4


@pytest.mark.parametrize(("count", "computed"), [(9, 13), (2, None)])
def test_a_hand_over_comes_after_the_last_steps_tokens_which_may_end_the_request(target, count, computed):
    rig = Rig(target, k=0, overlap=True)
    result = rig.submit(PROMPT, count)
    assert rig.verifier.step() and rig.verifier.step()
    assert len(result.tokens) == 1
    assert (rig.verifier.hand_over(result.request), len(result.tokens)) == (computed, 2)
    rig.finish()


@pytest.mark.parametrize(("delay", "accepted"), [(0, 80), (2, 78)])
def test_a_draft_made_ahead_is_used_from_where_the_steps_since_have_left_off(target, answer, delay, accepted):
    drafter = Ahead(perfect_drafter(PROMPT + answer), delay)
    result = Rig(target, model=drafter, controller=NeverWaits(4), overlap=True).generate(PROMPT, 101)
    assert (result.tokens, result.drafted, result.accepted) == (answer, accepted, accepted)


def test_a_draft_that_missed_the_steps_token_costs_no_row(target, answer):
    def wrong_at_first(request):
        first, *rest = answer[request.seq_data.output_length :][:5]
        return Draft.chain([first ^ 1, *rest], [0.9] * (1 + len(rest)))

    result = Rig(target, model=Ahead(Double(wrong_at_first)), controller=NeverWaits(4)).generate(PROMPT, 101)
    assert (result.tokens, result.drafted) == (answer, 0)


def test_a_grammar_prunes_a_draft_made_ahead_also_when_the_one_waited_for_is_empty(target):
    settings = {"grammar": "start: /[a-z]{40}/", "end_token_ids": frozenset([EOS])}
    plain = Rig(target, k=0).generate(PROMPT, 41, **settings).tokens
    drafter = Ahead(Double(lambda one: Draft.chain([*plain[one.seq_data.output_length :][:2], 5], [0.9] * 3)))
    drafter.propose = lambda requests, draft_budget: [Draft() for _ in requests]
    result = Rig(target, model=drafter).generate(PROMPT, 41, **settings)
    assert result.tokens == plain and result.accepted == result.drafted > 10


def test_a_drafter_that_is_ready_in_time_is_not_waited_for(target, answer):
    drafter = Ahead(perfect_drafter(PROMPT + answer))
    controller = AdaptiveController(SteadyCosts({1: 0.1, 5: 0.1, 6: 0.3}))
    result = Rig(target, model=drafter, controller=controller).generate(PROMPT, 101)
    assert (result.accepted, drafter.waited_for) == (80, 0)


@pytest.mark.parametrize(("wait", "missing", "waits"), [(0.01, 8, True), (0.01, 1, False), (0.09, 16, False)])
def test_a_wait_must_be_paid_for_by_the_drafts_that_are_missing(wait, missing, waits):
    controller = AdaptiveController(SteadyCosts({1: 0.1, 64: 0.1}))
    assert controller.wants_model(controller.draft_budget(16, 16, 48), Shortfall(missing, wait)) == waits


@pytest.mark.parametrize(("seed", "blocks"), [(0, 256), (1, 14), (2, 17)])
def test_no_bit_changes_whatever_happens_between_steps(target, seed, blocks):
    generator, plain_rig = random.Random(seed), Rig(target, k=0)
    requests = [
        (random_tokens(generator.randrange(2, 40), at), 40, {"temperature": at % 2, "seed": at})
        for at in range(9)
    ]
    requests[2][2].update(grammar="start: /[a-z]{60}/", end_token_ids=frozenset([EOS]))
    plain = [plain_rig.generate(prompt, count, **params) for prompt, count, params in requests]
    drafter = Ahead(hostile_drafter(*(one.request.seq_data.tokens for one in plain), seed=seed), seed % 2)
    controller = FixedController(7)
    controller.wants_model = lambda draft_budget, missing: generator.random() < 0.5
    rig = Rig(target, model=drafter, controller=controller, blocks=blocks, step_tokens=24, overlap=True)
    local = LocalBlocks(rig.scheduler.pool, rig.runner.storage)
    junk = torch.full((3, local.storage.block_bytes), 255, dtype=torch.uint8)

    cancelled, *results = [rig.submit(prompt, count, **params) for prompt, count, params in requests]
    while rig.verifier.step():
        local.copy_in([generator.randbytes(32) for _ in junk], junk)
        if len(cancelled.tokens) > 5:
            rig.verifier.remove(cancelled.request)
    assert rig.scheduler.pool.used == 0 and len(cancelled.tokens) < 40
    assert bool(rig.scheduler.preemptions) == (blocks < 256)
    assert sum(one.accepted for one in results) > 50
    for result, expected in zip(results, plain[1:], strict=True):
        assert result.tokens == expected.tokens
        assert torch.equal(result.kv, expected.kv)
    for key, bits in rig.runner.logits.items():
        assert len(bits | plain_rig.runner.logits.get(key, set())) == 1
