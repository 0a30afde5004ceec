"""Buckets, padding and static buffers. On the CPU a graph is a list of launches with frozen arguments."""

from unittest import mock

import pytest
import torch

from foredraft_common.sampling_params import SamplingParams
from foredraft_engine.backends.choice import GPU_MAX_OUTPUTS
from foredraft_engine.backends.cuda import executable as executables
from foredraft_engine.backends.cuda.backend import CudaBackend
from foredraft_engine.backends.cuda.device import Device
from foredraft_engine.backends.cuda.executable import ROW_BUCKETS, bucket
from foredraft_engine.runner import Runner
from foredraft_engine.sampling import SamplingMetadata, SequenceData
from foredraft_engine.step import Segment
from support.interpreter import freeze
from support.rig import random_tokens
from support.tiny_models import save_model

STEPS = [
    [Segment(random_tokens(15), [5, 2], 0, 0, 1), Segment([9, 8], [3], 0, 0, 2)],
    [Segment([4, 5, 6, 7, 8], [5, 2], 15, 15, 5, [-1, 0, 0, 2, 1])],
    # The same bucket as before, with another plan, and then with fewer rows.
    [Segment([7] * 6, [3], 2, 2, 0), Segment([6, 6], [0], 0, 0, 1)],
    [Segment([3, 4, 5, 6, 7], [3], 8, 8, 2)],
]
SLOTS = {*range(80, 96), *range(32, 36), *range(48, 61), 0, 1}


def run_steps(runner):
    """Returns every step's logits and the whole cache, which starts as NaN."""
    cache = runner.executable.pool.view(torch.bfloat16).fill_(torch.nan)
    logits = torch.cat([runner.forward(segments).to("cpu", copy=True) for segments in STEPS])
    return logits, cache.cpu()


def test_a_replay_with_padding_equals_plain_launches_and_touches_no_other_slot(device, tmp_path):
    folder = save_model(tmp_path, num_hidden_layers=1)
    with mock.patch.object(Device, "capture", freeze):
        replaying = Runner(folder, CudaBackend(device), 6)
    with mock.patch.object(executables, "Launcher", side_effect=AssertionError("a step was not replayed")):
        logits, cache = run_steps(replaying)
    launching = Runner(folder, CudaBackend(device), 6)
    with mock.patch.object(executables, "bucket", lambda rows, outputs: None):
        plain_logits, plain_cache = run_steps(launching)

    assert logits.shape == (11, 259)
    assert torch.equal(logits, plain_logits)
    assert torch.equal(cache.view(torch.int16), plain_cache.view(torch.int16))
    assert {slot for slot in range(96) if not cache[slot].isnan().all()} == SLOTS


@pytest.mark.parametrize("buffer", ["_plan", "_parts"])
def test_a_step_that_outgrows_a_static_buffer_gets_its_own(device, tmp_path, buffer):
    runner = Runner(save_model(tmp_path, num_hidden_layers=1), CudaBackend(device), 6)
    step = [Segment([3, 4, 5], [1], 0, 0, 3)]
    expected = runner.forward(step).clone()
    static = getattr(runner.executable, buffer).zero_()
    setattr(runner.executable, buffer, static[:2])
    assert torch.equal(runner.forward(step), expected)
    assert not static[:100].any()


def test_a_second_step_may_be_queued_before_the_first_is_collected(device, tmp_path):
    backend = CudaBackend(device)
    runner = Runner(save_model(tmp_path, num_hidden_layers=1), backend, 6)
    sampler_inputs = [SamplingMetadata(0, SequenceData([3], 1, SamplingParams(seed=1), b""), logprobs=2)]
    halves = [[Segment([3, 4], [0], 0, 0, 1)], [Segment([5, 6], [1], 0, 0, 1)]]
    pending = [backend.start_sampling(runner.forward(half), sampler_inputs) for half in halves]
    first, second = (collect() for collect in pending)
    assert [first, second] == [runner.execute(half, sampler_inputs) for half in halves]
    assert first != second


def test_every_step_up_to_the_largest_bucket_has_the_smallest_graph_that_holds_it():
    for rows in range(1, ROW_BUCKETS[-1] + 1):
        for outputs in {0, 1, min(rows, 16), min(rows, 17), rows}:
            padded_rows, padded_outputs = bucket(rows, outputs)
            assert padded_rows == min(size for size in ROW_BUCKETS if size >= rows)
            assert max(outputs, 1) <= padded_outputs <= (padded_rows if outputs > 16 else 16)
            assert (padded_rows, padded_outputs) in (bucket(padded_rows, 1), bucket(padded_rows, padded_rows))
    assert bucket(ROW_BUCKETS[-1] + 1, 1) is None


def test_graphs_reach_as_far_as_drafts_do():
    assert bucket(GPU_MAX_OUTPUTS, GPU_MAX_OUTPUTS)
