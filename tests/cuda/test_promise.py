"""The promise on the `cuda` back end, through the real verifier: not one bit of logits or KV changes."""

from unittest import mock

import pytest
import torch

from foredraft_drafter.draft_model.proposer import DraftModelProposer
from foredraft_engine.backends.cuda.backend import CudaBackend
from foredraft_engine.runner import Runner
from support import rig as rigs
from support.rig import SteadyCosts, draft_model, hostile_drafter, perfect_drafter, random_tokens
from support.tiny_models import save_model

SAMPLED = {"temperature": 0.8, "seed": 2**63 + 5, "top_p": 0.9, "repetition_penalty": 1.2}


class OnHost(rigs.RecordingRunner):
    def forward(self, segments):
        return super().forward(segments).cpu()

    def start(self, segments, sampler_inputs):
        # Running a step twice stores the same keys twice.
        self.recorded_forward(segments, sampler_inputs)
        with mock.patch.object(self, "execute", side_effect=AssertionError("it waited for the step")):
            return super().start(segments, sampler_inputs)


def cuda_rig(folder, device, narrow=False, **settings):
    with (
        mock.patch.object(rigs, "CpuBackend", lambda: CudaBackend(device, int8=narrow, kv_int8=narrow)),
        mock.patch.object(rigs, "RecordingRunner", OnHost),
    ):
        return rigs.Rig(folder, **settings)


def assert_identical(rig, result, plain_rig, plain):
    assert result.tokens == plain.tokens
    assert torch.equal(result.kv, plain.kv)
    sequence = result.request.seq_data
    for length in range(sequence.prompt_length, len(sequence.tokens)):
        key = tuple(sequence.tokens[:length])
        assert rig.runner.logits[key] == plain_rig.runner.logits[key]
        assert len(rig.runner.logits[key]) == 1


@pytest.mark.full
@pytest.mark.parametrize(
    ("shared", "narrow", "settings"),
    [
        (0, False, {"family": "mistral", "sliding_window": 9}),
        (0, True, {"tie_word_embeddings": True, "num_hidden_layers": 1}),
        # The second answer crosses the border of a split.
        (240, False, {"family": "qwen3", "head_dim": 16}),
    ],
)
def test_trees_batches_chunks_and_a_warm_cache_change_no_bit(device, tmp_path, shared, narrow, settings):
    folder = save_model(tmp_path, **settings)
    prefix, count = random_tokens(shared, 2), 10
    requests = [(prefix + random_tokens(17), {}), (prefix + random_tokens(13, 1), SAMPLED)]
    plain_rig = cuda_rig(folder, device, narrow, k=0)
    plain = [plain_rig.generate(prompt, count, **params) for prompt, params in requests]
    assert sum(one.drafted for one in plain) == 0

    drafter = hostile_drafter(*(one.request.seq_data.tokens for one in plain), seed=1)
    rig = cuda_rig(folder, device, narrow, model=drafter, k=7, step_tokens=16)
    executable = rig.runner.executable
    with mock.patch.object(executable, "copy_slot", wraps=executable.copy_slot) as copy_slot:
        batched = [rig.submit(prompt, count, **params) for prompt, params in requests]
        rig.finish()
    assert all(one.accepted >= 2 for one in batched)
    assert copy_slot.called, "no accepted token lay on a branch"
    warm = rig.generate(requests[0][0], count)
    assert warm.steps[0].cached_tokens >= 16
    for result, expected in zip([*batched, warm], [*plain, plain[0]], strict=True):
        assert_identical(rig, result, plain_rig, expected)


@pytest.mark.parametrize("drafts_on", ["cuda", "cpu"])
def test_a_draft_model_on_either_back_end_is_accepted_and_changes_no_bit(device, tmp_path, drafts_on):
    folder, prompt = save_model(tmp_path, num_hidden_layers=1), random_tokens(4)
    params, costs = {"temperature": 0.8, "seed": 11}, SteadyCosts({1: 0.002, 8: 0.003})
    plain_rig = cuda_rig(folder, device, k=0)
    plain = plain_rig.generate(prompt, 9, **params)

    if drafts_on == "cuda":
        drafter = DraftModelProposer(Runner(folder, CudaBackend(device), 16), costs)
    else:
        drafter = draft_model(folder, costs=costs)
    rig = cuda_rig(folder, device, model=drafter, k=4)
    result = rig.generate(prompt, 9, **params)
    assert result.accepted >= 4
    assert_identical(rig, result, plain_rig, plain)


@pytest.mark.full
def test_outputs_that_are_read_during_the_next_step_change_no_bit(device, tmp_path):
    folder = save_model(tmp_path, num_hidden_layers=1)
    requests = [(random_tokens(4), {}), (random_tokens(3, 1), SAMPLED)]
    plain_rig = cuda_rig(folder, device, k=0)
    plain = [plain_rig.generate(prompt, 5, **params) for prompt, params in requests]

    drafter = perfect_drafter(*(one.request.seq_data.tokens for one in plain))
    rig = cuda_rig(folder, device, model=drafter, k=1, overlap=True)
    with mock.patch.object(rig.runner, "start", wraps=rig.runner.start) as start:
        batched = [rig.submit(prompt, 5, **params) for prompt, params in requests]
        rig.finish()
    assert start.call_count >= 3
    for result, expected in zip(batched, plain, strict=True):
        assert result.accepted == 2
        assert_identical(rig, result, plain_rig, expected)
