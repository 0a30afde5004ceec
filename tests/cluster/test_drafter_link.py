"""A verifier and a drafter over a real stream, with the drafter slow, frozen or wrong."""

import time
from contextlib import closing
from types import SimpleNamespace
from unittest import mock

import grpc
import pytest

from foredraft_common.model_files import tokenizer_hash
from foredraft_common.rpc import VERSIONS
from foredraft_drafter.serving.server import can_draft_ahead
from foredraft_engine.proposer import DraftRequest
from foredraft_engine.step_costs import StepCosts
from foredraft_proto.internal import drafter_pb2, drafter_pb2_grpc
from foredraft_verifier.spec_decode.controller import AdaptiveController, FixedController
from foredraft_verifier.spec_decode.remote_proposer import RemoteProposer
from support.draft_messages import draft_request
from support.processes import wait_until
from support.rig import PatientController, Rig, draft_model, random_tokens
from support.tiny_models import save_model


class Impatient(FixedController):
    _WAIT_SECONDS = 0.02


@pytest.fixture
def remote(target):
    with closing(RemoteProposer(tokenizer_hash(target))) as proposer:
        yield proposer


def test_late_replies_are_dropped_across_preemptions_and_drafting_goes_on(servers, target, remote):
    drafter, calls = draft_model(target), []
    propose = drafter.propose_batches

    def often_late(batches):
        calls.append(batches)
        time.sleep(0.09 if len(calls) % 3 == 0 else 0)
        return propose(batches)

    drafter.propose_batches = often_late
    address, prompts = servers.drafter(drafter), [random_tokens(10, seed) for seed in range(3)]
    rig = Rig(target, blocks=8, model=remote, controller=Impatient(2))
    results = [rig.submit(prompt, 70, drafter=address) for prompt in prompts]
    while rig.verifier.step():
        time.sleep(0.02)

    assert [one.tokens for one in results] == [Rig(target, k=0).generate(one, 70).tokens for one in prompts]
    assert rig.scheduler.preemptions > 0
    assert any(not step.drafted for step in results[0].steps[1:-1])
    # A stale draft would be rejected.
    assert sum(one.accepted for one in results) > 0.8 * sum(one.drafted for one in results) > 20
    wait_until(lambda: drafter.pool.used == 0, 10)


def test_one_drafter_serves_several_verifiers(servers, target):
    address = servers.drafter(draft_model(target))
    rigs = [
        Rig(target, model=RemoteProposer(tokenizer_hash(target)), controller=PatientController(4))
        for _ in range(2)
    ]
    client = servers.router(target, [servers.verifier(rig) for rig in rigs], [address])
    streams = [client.stream([9, seed], seed=seed, max_tokens=400, ignore_eos=True) for seed in range(4)]
    for stream in streams:
        next(stream)
    assert all(stream.result().speculation.accepted > 250 for stream in streams)
    assert all(rig.runner.logits for rig in rigs)


def test_a_drafter_with_another_tokenizer_is_reported_and_never_used(servers, target, remote, tmp_path):
    address = servers.drafter(draft_model(save_model(tmp_path, swap=(10, 11))))
    client = servers.router(target, [servers.verifier(Rig(target, model=remote))], [address])
    assert "tokenizer differs" in client.status().members[2].problem
    answer = client.generate("abc", max_tokens=200, ignore_eos=True)
    assert (answer.usage.completion_tokens, answer.speculation.drafted) == (200, 0)


@pytest.mark.parametrize(
    "update",
    [
        {"session_id": 1, "new_token_ids": [5]},
        {"session_id": 1, "new_token_ids": [5], "start": {"prompt_length": 1}},
        {"session_id": 1, "new_token_ids": [], "start": {"prompt_length": 0}},
    ],
)
def test_a_malformed_session_ends_its_own_stream_only(cluster, client, endless, update):
    handshake = drafter_pb2.Handshake(versions=VERSIONS, tokenizer_hash=tokenizer_hash(endless))

    def messages():
        yield drafter_pb2.DraftRequest(handshake=handshake)
        yield draft_request(batch_id=1, sessions=[update])
        time.sleep(5)

    with (
        grpc.insecure_channel(cluster.member("drafter").address) as channel,
        pytest.raises(grpc.RpcError) as end,
    ):
        list(drafter_pb2_grpc.DrafterServiceStub(channel).Draft(messages(), timeout=30))
    assert end.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert client.generate("abc", max_tokens=50, ignore_eos=True).speculation.accepted > 25


def test_a_question_interrupts_the_step_that_works_ahead(servers, target, remote, monkeypatch):
    monkeypatch.setattr("foredraft_drafter.serving.server.usable_cores", lambda: frozenset(["elsewhere/0"]))
    drafter, interrupted = draft_model(target), []
    execute, draft_ahead = drafter.runner.execute, drafter.draft_ahead

    def execute_until_interrupted(*step):
        deadline = time.monotonic() + 30
        with pytest.raises(InterruptedError) as interruption:
            while time.monotonic() < deadline:
                execute(*step)
        interrupted.append(step)
        raise interruption.value

    def work_ahead_endlessly_once(batches, seconds):
        if not interrupted:
            drafter.runner.execute = execute_until_interrupted
        worked = draft_ahead(batches, seconds)
        drafter.runner.execute = execute
        return worked

    drafter.draft_ahead = work_ahead_endlessly_once
    rig, prompt = Rig(target, model=remote, controller=PatientController(4)), random_tokens(10)
    result = rig.submit(prompt, 60, drafter=servers.drafter(drafter))
    while rig.verifier.step():
        time.sleep(0.02)
    assert interrupted
    assert result.tokens == Rig(target, k=0).generate(prompt, 60).tokens
    assert result.accepted > 35


@pytest.mark.parametrize("own_cores", [True, False])
def test_a_drafter_works_ahead_only_on_cores_of_its_own(servers, target, remote, monkeypatch, own_cores):
    if own_cores:
        monkeypatch.setattr(
            "foredraft_drafter.serving.server.usable_cores", lambda: frozenset(["elsewhere/0"])
        )
    drafter, worked = draft_model(target), []
    draft_ahead = drafter.draft_ahead
    drafter.draft_ahead = lambda batches, seconds: (
        draft_ahead(batches, seconds) and not worked.append(batches)
    )
    address, prompts = servers.drafter(drafter), [random_tokens(10, seed) for seed in range(3)]
    rig = Rig(target, model=remote, controller=PatientController(4))
    rig.slowed(0.01)
    results = [rig.submit(prompt, 60, drafter=address) for prompt in prompts]
    rig.finish()
    assert (remote.drafts_ahead, bool(worked)) == (own_cores, own_cores)
    assert [one.tokens for one in results] == [Rig(target, k=0).generate(one, 60).tokens for one in prompts]
    assert all(one.accepted > 35 for one in results)


def test_drafts_made_during_a_step_are_accepted_in_the_next_with_no_wait(
    servers, target, remote, monkeypatch
):
    monkeypatch.setattr("foredraft_drafter.serving.server.usable_cores", lambda: frozenset(["elsewhere/0"]))
    drafter, controller = draft_model(target), PatientController(4)
    controller.wants_model = lambda draft_budget, missing: False
    address, prompts = servers.drafter(drafter), [random_tokens(10, seed) for seed in range(3)]
    rig = Rig(target, model=remote, controller=controller)
    results = [rig.submit(prompt, 60, drafter=address, temperature=1, seed=7) for prompt in prompts]
    remote.prefetch([DraftRequest(0, results[0].request.seq_data, 0, address)])
    wait_until(lambda: remote.drafts_ahead)
    (link,) = remote._links.values()
    while rig.verifier.step():
        wait_until(lambda: not link._asked_ahead or link._answer_ahead is not None)
    plain = [Rig(target, k=0).generate(one, 60, temperature=1, seed=7).tokens for one in prompts]
    assert [one.tokens for one in results] == plain
    assert all(one.accepted > 35 for one in results)


@pytest.mark.parametrize(
    ("gpu", "their_gpus", "their_cores", "drafts_ahead"),
    [
        ("a", ["b"], "0123", True),
        ("a", ["b", "a"], "4567", False),
        ("a", ["b", "c", "d"], "0123", False),
        ("a", [], "0123", False),
        ("", ["b"], "0123", False),
        ("", ["b"], "4567", True),
    ],
)
def test_a_drafter_works_ahead_on_a_gpu_of_its_own(monkeypatch, gpu, their_gpus, their_cores, drafts_ahead):
    monkeypatch.setattr("foredraft_drafter.serving.server.usable_cores", lambda: frozenset("0123"))
    assert (
        can_draft_ahead(gpu, drafter_pb2.Handshake(gpus=their_gpus, cores=list(their_cores))) == drafts_ahead
    )


def test_the_wait_for_a_draft_is_two_plain_steps_however_short_they_are(remote, monkeypatch):
    link, waits = mock.Mock(), []
    link.collect = lambda seconds: waits.append(seconds)
    monkeypatch.setattr(remote, "_by_free_stream", lambda requests: {link: requests})
    monkeypatch.setattr(
        "foredraft_verifier.spec_decode.remote_proposer.time",
        SimpleNamespace(monotonic=lambda: 0, sleep=lambda _: None),
    )
    for step in (0.003, 0.2):
        remote.propose([], AdaptiveController(StepCosts({1: step})).draft_budget(1, 1, 8))
    assert waits == [0.006, 0.4]
