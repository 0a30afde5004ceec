from dataclasses import replace
from unittest import mock

import pytest

from foredraft_common.sampling_params import SamplingParams
from foredraft_drafter.draft_model.proposer import Batch, DraftModelProposer
from foredraft_engine.backends.cpu.backend import CpuBackend
from foredraft_engine.proposer import DraftBudget, DraftRequest
from foredraft_engine.runner import Runner
from foredraft_engine.sampling import SequenceData
from foredraft_verifier.spec_decode.controller import FixedController
from support.rig import Rig, SteadyCosts, draft_model, random_tokens
from support.tiny_models import save_model

COSTS = {1: 0.004, 16: 0.006}
DRAFT_BUDGET = DraftBudget(seconds=60, tokens_per_second=20, min_accept_probs=[0.05] * 24)


def request(number=0, length=20):
    return DraftRequest(
        number, SequenceData(random_tokens(length, number), length, SamplingParams(temperature=0), b""), 12
    )


def count_steps(proposer):
    steps, execute = [], proposer.runner.execute
    proposer.runner.execute = lambda segments, sampler_inputs: (
        steps.append(len(segments)) or execute(segments, sampler_inputs)
    )
    return steps


def sharpened(folder, factor):
    return save_model(folder, edit=lambda model: model.lm_head.weight.mul_(factor))


@pytest.mark.parametrize(
    "params", [{}, {"temperature": 1, "seed": 3, "top_p": 0.9, "frequency_penalty": 1, "logit_bias": {7: 3}}]
)
def test_a_model_drafting_for_itself_is_never_wrong_since_it_shares_rules_and_noise(target, params):
    rig = Rig(target, k=6, model=DraftModelProposer(Runner(target, CpuBackend(), 64)))
    results = [rig.submit(random_tokens(length), 120, **params) for length in (3, 16, 41)]
    rig.finish()
    assert [(one.drafted, one.accepted) for one in results] == [(102, 102)] * 3


class Impatient(FixedController):
    """Leaves time for one of the drafter's steps."""

    _WAIT_SECONDS = 0


@pytest.mark.parametrize(("cached", "steps_without_a_draft"), [(False, 0), (True, 3)])
def test_a_colocated_model_reads_a_long_prompt_at_its_verifiers_pace(endless, cached, steps_without_a_draft):
    proposer, prompt = DraftModelProposer(Runner(endless, CpuBackend(), 128)), random_tokens(1000)
    proposer.set_prefill_budget(256)
    rig = Rig(endless, controller=Impatient(1), model=proposer)
    if cached:
        rig.verifier.speculator.is_on = lambda: False
        rig.generate(prompt, 1)
        rig.verifier.speculator.is_on = lambda: True
    accepted = [step.accepted for step in rig.generate(prompt, 30).steps[1:9]]
    assert accepted == [0] * steps_without_a_draft + [1] * (8 - steps_without_a_draft)


def test_it_stops_when_unsure(tmp_path):
    def steps_taken(factor):
        proposer = draft_model(sharpened(tmp_path / str(factor), factor), costs=SteadyCosts(COSTS))
        steps = count_steps(proposer)
        proposer.propose([request()], DRAFT_BUDGET)
        return len(steps)

    assert (steps_taken(0.1), steps_taken(50)) == (1, 12)


def test_requests_of_several_verifiers_share_steps(tmp_path):
    folder = sharpened(tmp_path, 50)
    proposer = draft_model(folder, costs=SteadyCosts(COSTS))
    steps = count_steps(proposer)
    first, second = proposer.propose_batches(
        [Batch([request(0), request(1)], DRAFT_BUDGET), Batch([request(2)], DRAFT_BUDGET)]
    )
    assert steps[:3] == [3, 3, 3]
    for number, draft in enumerate([*first, *second]):
        alone = draft_model(folder, costs=SteadyCosts(COSTS)).propose([request(number)], DRAFT_BUDGET)[0]
        assert draft.tokens[:3] == alone.tokens[:3]


def test_working_ahead_leaves_nothing_to_compute_when_the_guess_comes_true(tmp_path):
    folder, asked = sharpened(tmp_path, 50), request()
    truth = Rig(folder, k=0, int8=True).generate(asked.seq_data.tokens, 25).tokens
    proposer = draft_model(folder, costs=SteadyCosts(COSTS))
    proposer.propose([asked], DRAFT_BUDGET)
    proposer.begin_ahead(Batch([asked], DRAFT_BUDGET))
    while proposer.draft_ahead([Batch([asked], DRAFT_BUDGET)], 60):
        pass
    steps = count_steps(proposer)
    asked.seq_data.tokens += truth[:5]
    (draft,) = proposer.propose([asked], DRAFT_BUDGET)
    assert not steps
    assert set(truth[5:17]) <= set(draft.tokens)


def test_a_claim_cuts_a_step_ahead_short_and_leaves_no_trace(tmp_path):
    folder, asked = sharpened(tmp_path, 50), request()
    truth = Rig(folder, k=0, int8=True).generate(asked.seq_data.tokens, 14).tokens
    proposer, undisturbed = (draft_model(folder, costs=SteadyCosts(COSTS)) for _ in range(2))
    execute, finished = proposer.runner.execute, []

    def execute_under_claim(*step):
        proposer.interrupt_guard.request_interrupt()
        finished.append(execute(*step))
        return finished[-1]

    proposer.runner.execute = execute_under_claim
    for tokens in ([], truth[:5], truth[5:]):
        asked.seq_data.tokens += tokens
        draft = list(proposer.propose([asked], DRAFT_BUDGET))
        assert draft == list(undisturbed.propose([asked], DRAFT_BUDGET))
        assert len(draft[0]) >= 12
        finished.clear()
        proposer.begin_ahead(Batch([asked], DRAFT_BUDGET))
        assert proposer.draft_ahead([Batch([asked], DRAFT_BUDGET)], 60)
        assert not finished


def test_a_claim_from_just_before_the_step_counts_and_the_prompt_is_read_again(tmp_path):
    folder, asked = sharpened(tmp_path, 50), request(length=100)
    proposer, undisturbed = (draft_model(folder, costs=SteadyCosts(COSTS)) for _ in range(2))
    proposer.prefetch([asked])
    proposer.begin_ahead(Batch([asked], DRAFT_BUDGET))
    proposer.interrupt_guard.request_interrupt()
    assert proposer.draft_ahead([Batch([asked], DRAFT_BUDGET)], 60)
    assert proposer.prefill_chunk()
    assert proposer.propose([asked], DRAFT_BUDGET)[0] == undisturbed.propose([asked], DRAFT_BUDGET)[0]


def test_work_ahead_is_bounded_and_gives_up_its_blocks_before_a_prompt_does(tmp_path):
    proposer = draft_model(sharpened(tmp_path, 50), blocks=40, costs=SteadyCosts(COSTS))
    idle, eager = request(1, length=200), replace(request(2), max_depth=256)
    for asked in (idle, eager):
        proposer.propose([asked], DRAFT_BUDGET)
    proposer.begin_ahead(Batch([eager], DRAFT_BUDGET))
    while proposer.draft_ahead([Batch([eager], DRAFT_BUDGET)], 60):
        pass
    assert 30 < proposer.pool.used < 40
    assert proposer.propose([request(3, length=200)], DRAFT_BUDGET)[0]
    steps = count_steps(proposer)
    assert proposer.propose([replace(idle, max_depth=1)], DRAFT_BUDGET)[0]
    assert len(steps) == 1


def test_no_work_is_done_ahead_on_guesses_that_seldom_come_true(tmp_path):
    asked, doubtful = (
        request(),
        replace(DRAFT_BUDGET, top1_accept_probs=[0.002] * 2, runner_up_accept_probs=[0.002] * 2),
    )
    proposer = draft_model(sharpened(tmp_path, 0.1), costs=SteadyCosts(COSTS))
    proposer.propose([asked], doubtful)
    proposer.begin_ahead(Batch([asked], doubtful))
    assert not proposer.draft_ahead([Batch([asked], doubtful)], 60)
    assert proposer.draft_ahead([Batch([asked], replace(doubtful, top1_accept_probs=[0.5] * 2))], 60)


def test_a_full_pool_costs_drafts_and_nothing_else(target):
    drafter = draft_model(target, blocks=5)
    rig, prompts = Rig(target, model=drafter), [random_tokens(20, seed) for seed in range(4)]
    results = [rig.submit(prompt, 50) for prompt in prompts]
    rig.finish()
    assert [one.tokens for one in results] == [Rig(target, k=0).generate(one, 50).tokens for one in prompts]
    assert sum(one.accepted for one in results) > 20
    assert drafter.pool.used == 0


@pytest.mark.parametrize(("on_gpu", "rows"), [(False, 64), (True, 400)])
def test_a_gpu_reads_more_of_a_prompt_in_a_step(target, on_gpu, rows):
    runner = Runner(target, CpuBackend(), 64)
    runner.on_gpu = on_gpu
    proposer = DraftModelProposer(runner, SteadyCosts({1: 0.002}))
    with mock.patch.object(runner, "execute", wraps=runner.execute) as execute:
        proposer.prefetch([DraftRequest(1, SequenceData(random_tokens(400), 400, SamplingParams(), b""))])
    assert [call.args[0].rows for call in execute.call_args_list] == [rows]
