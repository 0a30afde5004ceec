import ipaddress
import sys
import threading
import time

import grpc
import psutil
import pytest
import torch

from foredraft.errors import SetupError
from foredraft_cli.flags import BackendName
from foredraft_common.sampling_params import SamplingParams
from foredraft_engine.backends.cpu.backend import CpuBackend
from foredraft_engine.hidden_state_spec import HiddenStateSpec
from foredraft_engine.sampling import SamplingMetadata, SequenceData
from foredraft_engine.step import Commit, Segment, slots_of
from foredraft_kv.transfer.link import RECEIVER, SENDER
from foredraft_verifier.metrics import VerifierMetrics
from foredraft_verifier.scheduling.request import Request
from foredraft_verifier.spec_decode.controller import FixedController
from foredraft_verifier.spec_decode.speculator import Speculator
from foredraft_verifier.verifier import Verifier
from support.logits import BLOCKS, error, load, logits_in_chunks, our_logits
from support.processes import run
from support.ranks import on_ranks, ray_processes
from support.rig import Result, hostile_drafter, random_tokens

TOKENS = random_tokens(70)


@pytest.fixture(scope="module")
def model(target):
    with pytest.MonkeyPatch.context() as patch:
        # Somebody else's cluster, which must be left alone.
        patch.setenv("RAY_ADDRESS", "127.0.0.1:1")
        with on_ranks(target) as running:
            yield running


def test_two_ranks_match_one_within_rounding_under_another_fingerprint(model, target):
    whole = load(target, None)
    assert error(our_logits(model, TOKENS), our_logits(whole, TOKENS)) < 0.01
    assert model.fingerprint != whole.fingerprint
    assert (model.eos_token_ids, model.tokenizer_hash) == (whole.eos_token_ids, whole.tokenizer_hash)


@pytest.mark.full
def test_four_ranks_give_the_same_bits_whatever_the_rows_in_the_step(model, target):
    with on_ranks(target, 4, kv_cache_tokens=20_000) as four:
        alone = logits_in_chunks(four, TOKENS, 1)
        for chunk in (70, 13):
            assert torch.equal(logits_in_chunks(four, TOKENS, chunk), alone)
        # So many rows that the ranks add a slice each, and that the command outgrows its first frame.
        crowd = [Segment(TOKENS, range(5 * at, 5 * at + 5), 0, 0, 70) for at in range(40)]
        assert torch.equal(four.forward(crowd), alone.repeat(40, 1))
        assert error(alone, our_logits(model, TOKENS)) < 0.01
        assert four.fingerprint != model.fingerprint


def test_every_sampling_option_reaches_the_rank_that_samples(model):
    settings = [
        {"temperature": 0, "min_tokens": 9, "end_token_ids": frozenset(range(200))},
        {"seed": 2**64 - 1, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "logit_bias": {7: 3.5}},
        {"seed": 5, "repetition_penalty": 1.7, "presence_penalty": 2, "frequency_penalty": 2},
    ]
    sequences = [SequenceData(TOKENS, 62, SamplingParams(**one), b"") for one in settings]
    sampler_inputs = [
        SamplingMetadata(row, seq_data, TOKENS[: row % 3], [None, 0, 20][row % 3], guesses=row % 4)
        for seq_data in sequences
        for row in range(30)
    ]
    step = [Segment(TOKENS, BLOCKS, 0, 0, 30)]
    assert model.execute(step, sampler_inputs) == CpuBackend().sample(model.forward(step), sampler_inputs)


def test_steps_that_are_started_together_answer_in_their_order(model):
    steps = [[Segment(TOKENS[:9], BLOCKS, 0, 0, 1)], [Segment(TOKENS[9:20], BLOCKS, 9, 9, 1)]]
    sampler_inputs = [SamplingMetadata(0, SequenceData(TOKENS, 62, SamplingParams(seed=1), b""), logprobs=3)]
    first, second = [model.start(step, sampler_inputs) for step in steps]
    assert [second(), first()][::-1] == [model.execute(step, sampler_inputs) for step in steps]


def generate(model, prompts, drafter=None):
    metrics = VerifierMetrics()
    verifier = Verifier(model, Speculator(FixedController(8), 259, None, drafter, metrics), 256, 64, metrics)
    results = [Result() for _ in prompts]
    for seed, (prompt, result) in enumerate(zip(prompts, results, strict=True)):
        seq_data = SequenceData(list(prompt), len(prompt), SamplingParams(seed=seed), b"")
        verifier.add(Request(seq_data, 20, result.steps.append, logprobs=1))
    while verifier.step():
        pass
    return results


def test_fifty_sampled_requests_are_the_same_with_and_without_draft_trees(model):
    prompts = [random_tokens(10, seed) for seed in range(50)]
    plain = generate(model, prompts)
    texts = [prompt + result.tokens for prompt, result in zip(prompts, plain, strict=True)]
    drafted = generate(model, prompts, hostile_drafter(*texts))
    assert [one.samples for one in drafted] == [one.samples for one in plain]
    assert all(len(one.tokens) == 20 for one in plain)
    assert sum(one.accepted for one in drafted) > 50


def test_a_block_holds_every_ranks_shard(model):
    def continuation(blocks):
        return model.forward([Segment([9], [*blocks, 30], 32, 32, 1)])

    model.forward([Segment(TOKENS[:32], [3, 1], 0, 0, 0)])
    data = model.storage.read_blocks([3, 1])
    assert data.shape == (2, model.storage.block_bytes)
    model.storage.write_blocks([20, 21], data)
    assert torch.equal(continuation([20, 21]), continuation([3, 1]))
    data[:, model.ranks[0].block_bytes :] = 0
    model.storage.write_blocks([20, 21], data)
    assert not torch.equal(continuation([20, 21]), continuation([3, 1]))


def test_a_read_sees_the_tree_nodes_that_were_just_kept(model):
    model.forward([Segment(TOKENS[:32], [0, 1], 0, 0, 0), Segment(TOKENS[:30], [2, 3], 0, 0, 0)])
    model.forward([Segment([TOKENS[30], 5, 6, TOKENS[31]], [2, 3, 4], 30, 30, 0, [-1, 0, 0, 0])])
    model.commit(Commit([4 * 16 + 1], [3 * 16 + 15]))
    assert torch.equal(*model.storage.read_blocks([1, 3]))


def test_other_threads_read_blocks_while_steps_run(model):
    model.forward([Segment(TOKENS[:16], [40], 0, 0, 0)])
    block, logits, intact = model.storage.read_blocks([40]), our_logits(model, TOKENS), []

    def read():
        # More than is moved in one piece.
        intact.extend(bool((model.storage.read_blocks([40] * 1500) == block).all()) for _ in range(3))

    readers = [threading.Thread(target=read) for _ in range(2)]
    for reader in readers:
        reader.start()
    while any(reader.is_alive() for reader in readers):
        assert torch.equal(our_logits(model, TOKENS), logits)
    assert intact == [True] * 6


def test_a_transfer_that_fails_on_the_ranks_harms_no_step_and_the_next_one_works(model):
    before = our_logits(model, TOKENS)

    def connect():
        ends, entries, up = [model.open_link("gloo", role) for role in (SENDER, RECEIVER)], {}, []
        while up[-2:] != [True, True]:
            entries, is_up = ends[len(up) % 2].meet(entries)
            up.append(is_up)
        return ends

    sender, receiver = connect()
    arrival = receiver.receive(2, model.block_bytes, 1)
    # Steps go on while the ranks wait for a piece.
    assert torch.equal(our_logits(model, TOKENS), before)
    sender.close()
    with pytest.raises(RuntimeError, match=r"rank \d: "):
        arrival()
    receiver.close()

    sender, receiver = connect()
    arrival = receiver.receive(3, model.block_bytes, 1)
    sender.send(model.stage_blocks(BLOCKS[:4])[:3], 1)
    arrival()[[0, 2]].write_to([20, 21])
    assert torch.equal(model.read_blocks([20, 21]), model.read_blocks([BLOCKS[0], BLOCKS[2]]))
    assert not model.problem()
    for end in (sender, receiver):
        end.close()


def test_bad_blocks_are_refused_without_harm_to_the_ranks(model):
    with pytest.raises(IndexError, match="no such KV block"):
        model.storage.read_blocks([model.blocks])
    with pytest.raises(ValueError, match="one row of block_bytes"):
        model.storage.write_blocks([0], torch.zeros(1, 8, dtype=torch.uint8))
    assert model.storage.read_blocks([]).shape == (0, model.storage.block_bytes)
    assert model.forward([Segment([9], [0], 0, 0, 1)]).isfinite().all()


def test_everything_listens_on_loopback_only(model):
    processes = [psutil.Process(), *ray_processes(model.ranks[0].pid)]
    sockets = [one for process in processes for one in process.net_connections() if one.status == "LISTEN"]
    assert len(sockets) > 6
    for one in sockets:
        assert ipaddress.ip_address(one.laddr.ip.removeprefix("::ffff:")).is_loopback


def test_the_private_ray_answers_only_with_its_token(model):
    (head,) = (one for one in ray_processes(model.ranks[0].pid) if one.name() == "gcs_server")
    (port,) = {one.laddr.port for one in head.net_connections() if one.status == "LISTEN"}
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        list_nodes = channel.unary_unary("/ray.rpc.NodeInfoGcsService/GetAllNodeInfo")
        for metadata in ([], [("authorization", "Bearer wrong")]):
            with pytest.raises(grpc.RpcError) as refusal:
                list_nodes(b"", metadata=metadata, timeout=30)
            assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
        token = head.environ()["RAY_AUTH_TOKEN"]
        assert list_nodes(b"", metadata=[("authorization", f"Bearer {token}")], timeout=30)


@pytest.mark.full
def test_idle_ranks_sleep(model):
    def seconds_used():
        return sum(sum(psutil.Process(rank.pid).cpu_times()[:2]) for rank in model.ranks)

    before = seconds_used()
    time.sleep(2)
    assert seconds_used() - before < 0.5
    assert model.problem() == ""


def test_nothing_starts_for_a_size_that_cannot_work(target, monkeypatch):
    monkeypatch.setattr("subprocess.Popen", lambda *_, **__: pytest.fail("a process was started"))
    with pytest.raises(SetupError, match="the sizes that can are 1, 2, 4"), on_ranks(target, 3):
        pass
    with pytest.raises(SetupError, match="--ray needs --tp above 1"), on_ranks(target, 1, ray="127.0.0.1:1"):
        pass


@pytest.mark.full
def test_one_rank_needs_no_ray(target):
    script = f"""
import os, pathlib, sys, psutil
from foredraft_cli.loading import Compute, load_target
with load_target(pathlib.Path({str(target)!r}), Compute(None, None, 1, 64, device="cpu")):
    print("ray" in sys.modules, psutil.Process().children())
"""
    assert run("-c", script, command=[sys.executable]).stdout == "False []\n"


@pytest.mark.full
def test_ranks_run_the_cuda_back_end_under_tritons_interpreter(target, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    tokens = TOKENS[:21]
    with on_ranks(target, backend=BackendName.cuda, kv_cache_tokens=128) as model:
        assert model.ranks[1].backend.startswith("cuda interpreter")
        logits = our_logits(model, tokens)
        assert error(logits, our_logits(load(target, None), tokens)) < 0.03
        model.storage.write_blocks([1, 4], model.storage.read_blocks(BLOCKS[:2]))
        seq_data = SequenceData(tokens, 21, SamplingParams(temperature=0), b"")
        (choice,) = model.execute([Segment(tokens[-1:], [1, 4], 20, 20, 1)], [SamplingMetadata(0, seq_data)])
        assert choice.token == logits[-1].argmax()


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two CUDA devices")
def test_two_gpus_match_the_cpu_and_keep_their_bits(target):
    with on_ranks(target, device="cuda") as model:
        alone = logits_in_chunks(model, TOKENS, 1)
        assert torch.equal(logits_in_chunks(model, TOKENS, 70), alone)
        assert error(alone, our_logits(load(target, None), TOKENS)) < 0.03


@pytest.mark.full
def test_real_ranks_start_when_the_last_layer_is_captured(target):
    with on_ranks(target, hidden_states=HiddenStateSpec((0, 2), 128)) as model:
        model.forward([Segment(TOKENS, BLOCKS, 0, 0, 1)])
        assert model.read_hidden_states(slots_of(BLOCKS, 0, 70)).float().norm(dim=1).min() > 0
