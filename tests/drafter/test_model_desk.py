from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry

from foredraft.rules import SamplingRules
from foredraft.rules_wire import pack_rules
from foredraft_drafter import model_desk
from foredraft_drafter.streams import VerifierStream
from foredraft_engine.draft_wire import pack_effort
from foredraft_engine.proposer import Effort
from foredraft_proto.internal import drafter_pb2
from support.rig import Rig, SteadyCosts, draft_model, random_tokens

EFFORT = pack_effort(Effort(10, 20, [0.6], first_guess_chances=[0.5] * 2, later_guess_chances=[0.1] * 2))


def open_desk(folder):
    proposer = draft_model(folder, costs=SteadyCosts({1: 0.004, 16: 0.006}))
    desk = model_desk.ModelDesk(proposer, lambda keys, source: None, lambda work: work(), CollectorRegistry())
    return proposer, desk


def started(session_id, max_depth):
    start = {"prompt_length": 9, "rules": pack_rules(SamplingRules(temperature=0))}
    tokens = random_tokens(9, session_id)
    return {"session_id": session_id, "start": start, "new_token_ids": tokens, "max_depth": max_depth}


def question(update):
    return drafter_pb2.DraftRequest(batch_id=update["session_id"], updates=[update], effort=EFFORT)


@pytest.mark.parametrize("interruptible", [False, True])
def test_steps_ahead_end_when_the_verifiers_should_unless_they_can_be_cut_short(
    target, monkeypatch, interruptible
):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(model_desk, "time", clock)
    (proposer, desk), replies = open_desk(target), []
    proposer.right_of_way.possible &= interruptible
    desk.receive(VerifierStream(True, replies.append), question(started(1, 8)))

    now = 100
    assert desk.step()
    assert replies[0].batch_id == 1
    now = 110
    assert desk.step() == interruptible
    now = 105
    assert desk.step()


@pytest.mark.parametrize("overlap", [False, True])
def test_the_first_draft_is_made_while_the_verifier_reads_the_prompt(target, overlap):
    (proposer, desk), replies = open_desk(target), []
    stream = VerifierStream(overlap, replies.append)
    desk.receive(stream, question(started(1, 8)))
    desk.step()
    desk.receive(stream, drafter_pb2.DraftRequest(released=[1], updates=[started(2, 0)]))
    while desk.step():
        pass

    steps, execute = [], proposer.runner.execute
    proposer.runner.execute = lambda *step: steps.append(step) or execute(*step)
    (first_token,) = Rig(target, k=0, int8=True).generate(random_tokens(9, 2), 1).tokens
    desk.receive(stream, question({"session_id": 2, "new_token_ids": [first_token], "max_depth": 1}))
    desk.step()
    assert replies[1].trees[0].token_ids
    assert bool(steps) != overlap


@pytest.mark.parametrize("worth_reading", [False, True])
def test_a_request_taken_over_is_read_between_questions_if_that_is_worth_it(target, worth_reading):
    (_, desk), replies = open_desk(target), []
    stream, effort = (
        VerifierStream(False, replies.append),
        Effort(1e-6, 0, [0.0], worth_reading=worth_reading),
    )
    for number, update in enumerate(({**started(1, 1), "new_token_ids": random_tokens(300)}, {}), start=1):
        updates = [{"session_id": 1, "max_depth": 1} | update]
        desk.receive(
            stream, drafter_pb2.DraftRequest(batch_id=number, updates=updates, effort=pack_effort(effort))
        )
        while desk.step():
            pass
    assert [bool(reply.trees[0].token_ids) for reply in replies] == [False, worth_reading]


def test_only_live_prompts_are_worked_ahead_on_and_each_once(target):
    (_, desk), stream = open_desk(target), VerifierStream(True, lambda response: None)
    desk.receive(stream, question(started(1, 8)))
    desk.step()
    for number in range(2, 10):
        desk.receive(stream, drafter_pb2.DraftRequest(released=[number - 1], updates=[started(number, 0)]))
    desk.receive(stream, drafter_pb2.DraftRequest(updates=[{"session_id": 9}]))
    assert [one.id for one in stream.ahead.requests] == [stream.request_id(9)]
