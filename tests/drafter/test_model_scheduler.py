from array import array
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry

from foredraft import InvalidRequestError
from foredraft_common.sampling_params import SamplingParams
from foredraft_common.sampling_params_wire import pack_params
from foredraft_drafter.serving import model_scheduler
from foredraft_drafter.serving.streams import VerifierStream
from foredraft_engine.draft_wire import pack_draft_budget, unpack_drafts
from foredraft_engine.proposer import DraftBudget
from foredraft_proto.internal import drafter_pb2
from support.draft_messages import draft_request
from support.rig import Rig, SteadyCosts, draft_model, random_tokens

DRAFT_BUDGET = pack_draft_budget(
    DraftBudget(10, 20, [0.6], top1_accept_probs=[0.5] * 2, runner_up_accept_probs=[0.1] * 2)
)


def open_scheduler(folder):
    proposer = draft_model(folder, costs=SteadyCosts({1: 0.004, 16: 0.006}))
    scheduler = model_scheduler.ModelDraftScheduler(
        proposer, lambda keys, source, tokens: None, lambda work: work(), CollectorRegistry()
    )
    return proposer, scheduler


def started(session_id, max_depth):
    start = {"prompt_length": 9, "params": pack_params(SamplingParams(temperature=0))}
    tokens = random_tokens(9, session_id)
    return {"session_id": session_id, "start": start, "new_token_ids": tokens, "max_depth": max_depth}


def question(update, **more):
    return draft_request(batch_id=update["session_id"], sessions=[update], draft_budget=DRAFT_BUDGET, **more)


def test_a_draft_made_ahead_is_sent_when_no_further_step_would_end_in_time(target, monkeypatch):
    monkeypatch.setattr(model_scheduler, "time", SimpleNamespace(monotonic=lambda: now))
    (_, scheduler), replies, now = open_scheduler(target), [], 100
    scheduler.receive(VerifierStream(True, replies.append), question(started(1, 8), ahead=True))
    assert scheduler.step() and not replies
    now = 111
    assert scheduler.step()
    assert (replies[0].batch_id, max(unpack_drafts(replies[0].drafts)[0].parents) >= 0) == (1, True)
    assert not scheduler.step()


def test_the_draft_that_follows_the_first_token_is_made_while_the_verifier_reads_the_prompt(target):
    (_, scheduler), replies = open_scheduler(target), []
    scheduler.receive(VerifierStream(True, replies.append), question(started(1, 8), ahead=True))
    while scheduler.step():
        pass
    first, second = Rig(target, k=0, int8=True).generate(random_tokens(9, 1), 2).tokens
    (draft,) = unpack_drafts(replies[0].drafts)
    assert (second, draft.tokens.index(first)) in zip(draft.tokens, draft.parents, strict=True)


def test_a_draft_made_ahead_is_sent_before_its_sessions_change_and_skips_those_that_ended(target):
    (_, scheduler), replies = open_scheduler(target), []
    stream = VerifierStream(True, replies.append)
    asked = draft_request([started(1, 8), started(2, 8)], batch_id=1, draft_budget=DRAFT_BUDGET, ahead=True)
    scheduler.receive(stream, asked)
    scheduler.step()
    scheduler.receive(stream, drafter_pb2.DraftRequest(released=[1]))
    assert not replies
    scheduler.receive(stream, question({"session_id": 2, "new_token_ids": [5], "max_depth": 1}))
    scheduler.step()
    assert [[bool(draft) for draft in unpack_drafts(one.drafts)] for one in replies] == [
        [False, True],
        [True],
    ]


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
            draft_request(batch_id=number, sessions=updates, draft_budget=pack_draft_budget(draft_budget)),
        )
        while scheduler.step():
            pass
    assert [bool(reply.drafts.token_ids) for reply in replies] == [False, background_prefill]


@pytest.mark.parametrize(
    "messages",
    [
        [[started(1, 4), {"session_id": 1, "max_depth": 4}]],
        [[started(1, 4) | {"hint_token_ids": [5], "hint_probs": [2]}], [{"session_id": 1, "max_depth": 4}]],
    ],
)
def test_a_session_that_is_named_twice_or_was_refused_gets_an_error(target, messages):
    (_, scheduler), replies = open_scheduler(target), []
    stream = VerifierStream(True, replies.append)
    for updates in messages:
        scheduler.receive(stream, draft_request(batch_id=1, sessions=updates, draft_budget=DRAFT_BUDGET))
    assert not scheduler.step()
    assert [type(reply) for reply in replies] == [InvalidRequestError] * len(messages)


@pytest.mark.parametrize("offsets", [[], [0], [-1, 5], [0, 99], [2, 1]])
def test_offsets_that_do_not_fit_give_no_draft(target, offsets):
    arrays = {"token_ids": [5, 6], "parents": [-1, 0], "confidences": [0, 0], "offsets": offsets}
    drafts = unpack_drafts(
        drafter_pb2.Drafts(**{name: array("i", one).tobytes() for name, one in arrays.items()})
    )
    assert len(list(drafts)) == len(offsets) // 2
    rig = Rig(target, model=SimpleNamespace(propose=lambda *_: drafts, prefetch=len, release=id))
    assert rig.generate([5], 9).drafted == 0
