import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from foredraft_engine.backends.cuda.backend import CudaBackend
from foredraft_engine.cache_layout import CacheGroup, CacheLayout
from foredraft_engine.hidden_state_spec import HiddenStateSpec
from foredraft_engine.runner import Runner
from foredraft_engine.step import Segment, Step
from foredraft_kv import streams
from support.logits import segment
from support.rig import random_tokens
from support.tiny_models import FAMILY_SETTINGS, save_model


def test_batched_copies_equal_copies_made_one_by_one(device, target):
    cache, generator = Runner(target, CudaBackend(device), 2).executable, random.Random(0)
    expected = cache.pool.random_().to("cpu", copy=True)
    for _ in range(25):
        source, destination = generator.randrange(10, 20), generator.randrange(10, 20)
        cache.copy_slot(source, destination)
        expected[destination] = expected[source]
    assert torch.equal(cache.read_blocks([0, 1]).cpu().view_as(expected), expected)


def test_reads_and_writes_of_blocks_come_after_the_copies_asked_for(device, target):
    cache = Runner(target, CudaBackend(device), 3).executable
    before = cache.pool.random_().to("cpu", copy=True)
    cache.copy_slot(40, 1)
    data = cache.read_blocks([0])
    cache.copy_slot(16, 33)
    cache.write_blocks([1], data)
    assert torch.equal(cache.pool[[17, 33]].cpu(), before[[40, 16]])


@pytest.mark.parametrize("kv_int8", [False, pytest.param(True, marks=pytest.mark.full)])
def test_what_a_block_held_before_reaches_no_logit_and_leaves_with_no_block(device, tmp_path, kv_int8):
    # Three window layers take two blocks, and fill neither as the wider full layer does.
    settings = {"num_hidden_layers": 4, "global_head_dim": 72, "sliding_window": 5}
    folder, results = (
        save_model(tmp_path, **FAMILY_SETTINGS["gemma 4 moe"] | settings | {"enable_moe_block": False}),
        [],
    )
    for stale in (0, 255):
        runner = Runner(folder, CudaBackend(device, kv_int8=kv_int8), 24)
        assert runner.config.cache.parts == 3
        runner.executable.pool.fill_(stale)
        runner.forward([segment(runner, random_tokens(22), 0, 0)])
        written = runner.storage.read_blocks([7, 15, 23]).cpu()
        # The window has left these behind.
        runner.storage.write_blocks([15, 23], torch.full_like(written[1:], stale))
        results.append((written, runner.forward([segment(runner, [5], 22, 1)]).cpu()))
    assert all(map(torch.equal, *results))


def test_blocks_read_beside_running_steps_continue_exactly_elsewhere(device, target):
    sender, receiver = (Runner(target, CudaBackend(device), 6) for _ in range(2))
    sender.forward([Segment(random_tokens(16), [4], 0, 0, 0)])
    with ThreadPoolExecutor(1) as threads:
        reads = [threads.submit(sender.storage.read_blocks, [4]) for _ in range(20)]
        expected = sender.forward([Segment([7], [4, 1], 16, 16, 1)])
        data, *others = (read.result(60) for read in reads)
    assert data.shape == (1, sender.storage.block_bytes)
    assert data.device == sender.storage.device
    assert all(torch.equal(data, other) for other in others)
    receiver.storage.write_blocks([2], data.cpu())
    assert torch.equal(receiver.forward([Segment([7], [2, 5], 16, 16, 1)]), expected)


def test_blocks_and_slots_outside_the_cache_are_refused(device, target):
    cache = Runner(target, CudaBackend(device), 2).executable
    assert cache.read_blocks([]).shape == (0, cache.block_bytes)
    with pytest.raises(ValueError, match="block 2 is outside"):
        cache.read_blocks([0, 2])
    with pytest.raises(ValueError, match="slot -1 is outside"):
        cache.copy_slot(0, -1)
    with pytest.raises(ValueError, match="2 blocks are uint8 of shape"):
        cache.write_blocks([0, 1], cache.read_blocks([0]))


def test_a_read_waits_for_the_work_that_last_wrote_its_blocks_and_for_no_other():
    steps, copies, layout = mock.Mock(), mock.Mock(), CacheLayout(CacheGroup((0,), 1, 1, 16), None)
    steps.record_event.side_effect = ["first step", "second step", "third step"]
    with (
        mock.patch.multiple(
            torch.cuda, current_stream=lambda device: steps, device=nullcontext, stream=nullcontext
        ),
        mock.patch.object(streams, "_copy_stream", lambda device: copies),
    ):
        writes = streams.WriteEvents(torch.device("cuda", 0))
        for start in (0, 32, 48):
            writes.record(
                Step.of([Segment([1] * 17, [9, 8, 7, 6, 5], start, start, 1)]).written_blocks(layout)
            )
        with writes.reading([9, 7]):
            assert not copies.record_event.called
    assert {call.args[0] for call in copies.wait_event.call_args_list} == {"first step", "second step"}
    assert copies.record_event().query.called


@pytest.mark.gpu
@pytest.mark.parametrize("hidden_states", [None, HiddenStateSpec((0, 1), 128)])
def test_blocks_reach_the_host_while_a_later_step_still_runs(target, hidden_states):
    runner = Runner(target, CudaBackend(torch.device("cuda", 0)), 4, hidden_states=hidden_states)
    tokens = list(range(3, 19))
    for block in (0, 1):
        runner.forward([Segment(tokens, [block], 0, 0, 1)])
    expected = streams.to_host(runner.storage.read_blocks([0]))
    torch.cuda._sleep(4 * 10**9)
    runner.forward([Segment(tokens, [2], 0, 0, 1)])
    assert torch.equal(streams.to_host(runner.storage.read_blocks([1])), expected)
    assert not torch.cuda.default_stream().query()
    assert torch.equal(streams.to_host(runner.storage.read_blocks([2])), expected)
