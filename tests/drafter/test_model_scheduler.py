from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry

from foredraft_common.sampling_params import SamplingParams
from foredraft_common.sampling_params_wire import pack_params
from foredraft_drafter.serving import model_scheduler
from foredraft_drafter.serving.streams import VerifierStream
from foredraft_engine.draft_wire import pack_draft_budget
from foredraft_engine.proposer import DraftBudget
from foredraft_proto.internal import drafter_pb2
from support.rig import Rig, SteadyCosts, draft_model, random_tokens

DRAFT_BUDGET = pack_draft_budget(
    DraftBudget(10, 20, [0.6], top1_accept_probs=[0.5] * 2, runner_up_accept_probs=[0.1] * 2)
)


def open_scheduler(folder):
    proposer = draft_model(folder, costs=SteadyCosts({1: 0.004, 16: 0.006}))
    scheduler = model_scheduler.ModelDraftScheduler(
        proposer, lambda keys, source: None, lambda work: work(), CollectorRegistry()
    )
    return proposer, scheduler


def started(session_id, max_depth):
    start = {"prompt_length": 9, "params": pack_params(SamplingParams(temperature=0))}
    tokens = random_tokens(9, session_id)
    return {"session_id": session_id, "start": start, "new_token_ids": tokens, "max_depth": max_depth}


def question(update):
    return drafter_pb2.DraftRequest(
        batch_id=update["session_id"], updates=[update], draft_budget=DRAFT_BUDGET
    )


@pytest.mark.parametrize("interruptible", [False, True])
def test_steps_ahead_end_when_the_verifiers_should_unless_they_can_be_cut_short(
    target, monkeypatch, interruptible
):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(model_scheduler, "time", clock)
    (proposer, scheduler), replies = open_scheduler(target), []
    proposer.interrupt_guard.possible &= interruptible
    scheduler.receive(VerifierStream(True, replies.append), question(started(1, 8)))

    now = 100
    assert scheduler.step()
    assert replies[0].batch_id == 1
    now = 110
    assert scheduler.step() == interruptible
    now = 105
    assert scheduler.step()


@pytest.mark.parametrize("overlap", [False, True])
def test_the_first_draft_is_made_while_the_verifier_reads_the_prompt(target, overlap):
    (proposer, scheduler), replies = open_scheduler(target), []
    stream = VerifierStream(overlap, replies.append)
    scheduler.receive(stream, question(started(1, 8)))
    scheduler.step()
    scheduler.receive(stream, drafter_pb2.DraftRequest(released=[1], updates=[started(2, 0)]))
    while scheduler.step():
        pass

    steps, execute = [], proposer.runner.execute
    proposer.runner.execute = lambda *step: steps.append(step) or execute(*step)
    (first_token,) = Rig(target, k=0, int8=True).generate(random_tokens(9, 2), 1).tokens
    scheduler.receive(stream, question({"session_id": 2, "new_token_ids": [first_token], "max_depth": 1}))
    scheduler.step()
    assert replies[1].trees[0].token_ids
    assert bool(steps) != overlap


@pytest.mark.parametrize("background_prefill", [False, True])
def test_a_request_taken_over_is_read_between_questions_if_that_is_worth_it(target, background_prefill):
    (_, scheduler), replies = open_scheduler(target), []
    stream, draft_budget = (
        VerifierStream(False, replies.append),
        DraftBudget(1e-6, 0, [0.0], background_prefill=background_prefill),
    )
    for number, update in enumerate(({**started(1, 1), "new_token_ids": random_tokens(300)}, {}), start=1):
        updates = [{"session_id": 1, "max_depth": 1} | update]
        scheduler.receive(
            stream,
            drafter_pb2.DraftRequest(
                batch_id=number, updates=updates, draft_budget=pack_draft_budget(draft_budget)
            ),
        )
        while scheduler.step():
            pass
    assert [bool(reply.trees[0].token_ids) for reply in replies] == [False, background_prefill]


def test_only_live_prompts_are_worked_ahead_on_and_each_once(target):
    (_, scheduler), stream = open_scheduler(target), VerifierStream(True, lambda response: None)
    scheduler.receive(stream, question(started(1, 8)))
    scheduler.step()
    for number in range(2, 10):
        scheduler.receive(
            stream, drafter_pb2.DraftRequest(released=[number - 1], updates=[started(number, 0)])
        )
    scheduler.receive(stream, drafter_pb2.DraftRequest(updates=[{"session_id": 9}]))
    assert [one.id for one in stream.ahead.requests] == [stream.request_id(9)]
