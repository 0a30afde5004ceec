"""Hidden states on their way to a drafter that is frozen, short of room, out of reach or the wrong one."""

import threading
import time

import grpc
import pytest
import torch

from foredraft.status import from_rpc_error
from foredraft_common.model_files import tokenizer_hash
from foredraft_common.rpc import VERSIONS
from foredraft_common.sampling_params_wire import pack_params
from foredraft_drafter.hidden_states.loading import load_hidden_state_proposer
from foredraft_engine.backends.cpu.backend import CpuBackend
from foredraft_engine.hidden_state_wire import HIDDEN_STATE_MISMATCH, to_bytes
from foredraft_engine.proposer import DraftRequest, StoredHiddenStates
from foredraft_kv.transfer.buffers import TransferBuffers
from foredraft_proto.internal import drafter_pb2, drafter_pb2_grpc
from foredraft_verifier.spec_decode import hidden_state_feed
from support.draft_messages import draft_request
from support.hidden_state_drafters import save_drafter
from support.hidden_state_pods import Pair
from support.processes import wait_until
from support.rig import PatientController, Rig, draft_model, random_tokens
from support.tiny_models import save_model

SETTINGS = {"max_tokens": 20, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def pair(target, tmp_path_factory):
    return Pair(target, save_drafter(tmp_path_factory.mktemp("dflash"), target))


def times_taken_in(drafter):
    return {len(bits) for bits in drafter.seen.values()}


def converse(pair, address, state_format, *messages):
    """Returns the error that ends the stream."""
    handshake = drafter_pb2.Handshake(
        versions=VERSIONS, tokenizer_hash=tokenizer_hash(pair.target), hidden_states=state_format
    )
    ended = threading.Event()

    def talk():
        yield from (drafter_pb2.DraftRequest(handshake=handshake), *messages)
        ended.wait(10)

    with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError) as end:
        list(drafter_pb2_grpc.DrafterServiceStub(channel).Draft(talk(), timeout=30))
    ended.set()
    return from_rpc_error(end.value)


def test_a_verifier_with_other_hidden_states_is_refused_by_name(servers, pair, tmp_path, caplog, plain):
    drafter, tuned = pair.serve_drafter(servers), save_model(tmp_path / "tuned", noise=0.02)
    others = {
        "another drafter's fc": Pair(pair.target, save_drafter(tmp_path / "fc", pair.target, seed=1)),
        "captures layers": Pair(
            pair.target, save_drafter(tmp_path / "taps", pair.target, target_layer_ids=[1])
        ),
        "another target": Pair(tuned, pair.drafter),
    }
    for cause, state_format in {
        "keeps none": None,
        **{cause: one.state_format for cause, one in others.items()},
    }.items():
        error = converse(pair, drafter.address, state_format)
        assert error.reason == HIDDEN_STATE_MISMATCH and cause in str(error)

    caplog.clear()
    rig = others["another drafter's fc"].rig()
    result = rig.generate([5, 6], 100, drafter=drafter.address)
    assert (result.tokens, result.drafted) == (plain([5, 6], 100), 0)
    assert [one.name for one in caplog.records if "fc weights" in one.getMessage()] == [
        "foredraft_drafter.serving.server",
        "foredraft_verifier.spec_decode.remote_proposer",
    ]


def test_an_ordinary_drafter_serves_a_verifier_that_keeps_hidden_states_and_is_sent_none(servers, pair):
    rig = pair.rig()
    rig.runner.read_hidden_states = lambda *_: pytest.fail("features were read")
    assert (
        rig.generate(random_tokens(100), 40, drafter=servers.drafter(draft_model(pair.target))).accepted > 20
    )


@pytest.mark.parametrize(
    ("run", "batch_id", "cause"),
    [
        ({"count": 2, "data": bytes(255)}, 0, "255 bytes for 2 hidden states"),
        ({"count": 2}, 1, "0 bytes for 2 hidden states"),
        ({"start": 599, "count": 2, "data": bytes(256)}, 0, "from token 599 of 600"),
        ({"count": 513, "transfer_buffer": b"key"}, 0, "the limit is 512"),
        ({"count": 2**32 - 1, "transfer_buffer": b"key"}, 0, "the limit is 512"),
        ({"count": 2, "transfer_buffer": b"key"}, 1, "cannot wait for a transfer"),
    ],
)
def test_a_run_of_the_wrong_size_ends_its_own_stream_only(servers, pair, run, batch_id, cause):
    drafter, rig = pair.serve_drafter(servers), pair.rig()
    start = {
        "prompt_length": 600,
        "params": pack_params(rig.submit([5], 9, drafter=drafter.address).request.seq_data.params),
    }
    update = {"session_id": 1, "new_token_ids": [5] * 600, "start": start, "hidden_states": run}
    message = draft_request(batch_id=batch_id, sessions=[update])
    assert cause in str(converse(pair, drafter.address, pair.state_format, message))
    assert rig.generate([5, 6], 9, drafter=drafter.address).drafted > 9


def test_without_a_link_hidden_states_go_over_grpc(servers, pair, caplog):
    drafter, verifier = pair.serve_drafter(servers), pair.serve_verifier(servers)
    # It is in service, and has none of the transfer buffers.
    verifier.transfer_buffers.address = drafter.address
    client = servers.router(pair.target, [verifier.address], [drafter.address])
    for seed in range(2):
        assert client.generate(random_tokens(300, seed), **SETTINGS).speculation.drafted > 40
    assert verifier.count("kv_bytes_total", tier="features") == 0
    assert times_taken_in(drafter) == {1} and not verifier.transfer_buffers._waiting


def test_a_context_that_was_dropped_is_sent_again_from_the_blocks(servers, pair):
    drafter, verifier = pair.serve_drafter(servers), pair.serve_verifier(servers)
    propose, calls = drafter.propose_batches, []

    def forgetful(batches):
        calls.append(batches)
        if len(calls) == 5:
            drafter.release(batches[0].requests[0].id)
        return propose(batches)

    drafter.propose_batches = forgetful
    client = servers.router(pair.target, [verifier.address], [drafter.address])
    answer = client.generate(random_tokens(200), **SETTINGS)
    assert times_taken_in(drafter) == {1, 2} and verifier.count("prefill_tokens_total") == 200
    # All but the step of the loss, and the last three, which have less room.
    assert answer.speculation.drafted >= 3 * (answer.speculation.steps - 5)


def test_a_drafter_without_room_is_not_flooded(servers, pair, plain):
    drafter, rig = pair.serve_drafter(servers, cache_tokens=64), pair.rig()
    reads, read = [], rig.runner.read_hidden_states
    rig.runner.read_hidden_states = lambda *span: reads.append(span) or read(*span)
    started, prompt = time.monotonic(), random_tokens(200)
    assert rig.generate(prompt, 300, drafter=drafter.address).tokens == plain(prompt, 300)
    assert 2 <= len(reads) <= 3 + (time.monotonic() - started) / 0.1 and len(reads) < 12
    assert rig.generate([5, 6], 20, drafter=drafter.address).drafted > 40


def test_a_frozen_drafter_costs_one_wait_and_bounded_memory_and_catches_up(servers, pair, monkeypatch):
    bound = 500 * pair.spec.bytes_per_token
    monkeypatch.setattr(hidden_state_feed, "MAX_BYTES_IN_FLIGHT", bound)
    drafter, thaw = pair.serve_drafter(servers), threading.Event()
    rig = pair.rig(controller=(controller := PatientController(3)))
    assert rig.generate([5, 6], 9, drafter=drafter.address).drafted
    controller._WAIT_SECONDS, before = 1.0, rig.metrics.load.totals.draft_wait_seconds
    prefetch, sizes, read = drafter.prefetch, [], rig.runner.read_hidden_states
    drafter.prefetch = lambda requests: thaw.wait(60) and prefetch(requests)
    rig.runner.read_hidden_states = lambda slots: sizes.append(len(slots)) or read(slots)
    # Long answers, which leave the drafter time to catch up.
    results = [rig.submit(random_tokens(200, seed), 300, drafter=drafter.address) for seed in range(5)]
    for _ in range(30):
        rig.verifier.step()
    waited = rig.metrics.load.totals.draft_wait_seconds - before
    thaw.set()
    assert not any(one.drafted for one in results) and waited < 3 * controller._WAIT_SECONDS
    assert 200 <= sum(sizes) <= 500 + 65
    wait_until(lambda: rig.verifier.step() and all(one.drafted for one in results))
    for other in results[1:]:
        rig.verifier.remove(other.request)
    rig.finish()
    assert results[0].tokens == Rig(pair.target, k=0).generate(random_tokens(200, 0), 300).tokens


@pytest.mark.parametrize("placement", ["remote", "colocated"])
def test_a_step_reads_the_whole_batchs_hidden_states_at_once(servers, pair, plain, placement):
    if placement == "remote":
        rig, address = pair.rig(), pair.serve_drafter(servers).address
        # Connected first, so that short answers are enough.
        wait_until(lambda: rig.generate([5, 6], 9, drafter=address).drafted)
    else:
        rig, address = pair.rig(load_hidden_state_proposer(pair.drafter, pair.target, CpuBackend(), 4096)), ""
    reads, read = [], rig.runner.read_hidden_states
    rig.runner.read_hidden_states = lambda slots: reads.append(len(slots)) or read(slots)
    prompts = [random_tokens(9, seed) for seed in range(5)]
    results = [rig.submit(prompt, 40, drafter=address) for prompt in prompts]
    wait_until(lambda: rig.verifier.step() and all(one.drafted for one in results))
    reads.clear()
    for _ in range(4):
        rig.verifier.step()
    assert len(reads) == 4 and min(reads) >= 5
    rig.finish()
    assert [one.tokens for one in results] == [plain(prompt, 40) for prompt in prompts]


def test_the_prompts_of_a_step_are_gathered_at_once_whichever_way_they_travel(pair):
    stored, reads, buffers = torch.randn(512, 64).bfloat16(), [], TransferBuffers()
    buffers.address = "a link"
    feed = hidden_state_feed.HiddenStateFeed(
        hidden_state_feed.HiddenStateSource(pair.state_format, buffers), 512
    )

    def read(slots):
        reads.append(slots)
        return stored[slots]

    lengths = (100, 9, 0, 70, 20)
    requests = [
        DraftRequest(at, None, hidden_states=StoredHiddenStates(length, range(at, 32), read))
        for at, length in enumerate(lengths)
    ]
    chunks = feed.chunks_to_prefetch(requests)
    assert len(reads) == 1
    assert [one and bool(one.transfer_buffer) for one in chunks] == [True, False, None, True, False]
    for at in (0, 1, 3, 4):
        sent = chunks[at].data or to_bytes(buffers.take(chunks[at].transfer_buffer, 128))
        assert sent == to_bytes(stored[16 * at :][: lengths[at]])


@pytest.mark.parametrize(
    ("placement", "order"), [("remote", ["ask", "emit", "start"]), ("colocated", ["ask", "start", "emit"])]
)
def test_a_gpu_does_not_wait_for_the_last_steps_outputs_to_be_sent(servers, pair, plain, placement, order):
    if placement == "remote":
        rig, address = pair.rig(), pair.serve_drafter(servers).address
        wait_until(lambda: rig.generate([5, 6], 9, drafter=address).drafted)
    else:
        rig, address = pair.rig(pair.proposer()), ""
    events, model = [], rig.verifier.speculator._model

    def note(owner, method, event):
        original = getattr(owner, method)
        setattr(owner, method, lambda *given: events.append(event) or original(*given))

    note(model, "start_proposing" if placement == "remote" else "propose", "ask")
    note(rig.verifier, "on_emitted", "emit")
    note(rig.runner, "start", "start")
    rig.verifier._overlaps = True
    result = rig.submit([5, 6], 40, drafter=address)
    wait_until(lambda: rig.verifier.step() and result.drafted)
    events.clear()
    rig.verifier.step()
    assert events == order
    rig.finish()
    assert result.tokens == plain([5, 6], 40)
