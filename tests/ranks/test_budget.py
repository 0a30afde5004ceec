"""A KV budget on tensor-parallel ranks."""

import pytest

from foredraft.errors import SetupError
from foredraft_common.sampling_params import SamplingParams
from foredraft_engine.backends.cpu.backend import CpuBackend
from foredraft_engine.runner import Runner
from foredraft_engine.sampling import SequenceData
from foredraft_engine.step import Segment
from foredraft_verifier.metrics import VerifierMetrics
from foredraft_verifier.scheduling.request import Request
from foredraft_verifier.spec_decode.controller import FixedController
from foredraft_verifier.spec_decode.speculator import Speculator
from foredraft_verifier.verifier import Verifier
from support.budgets import calibrated_budget
from support.logits import error
from support.ranks import on_ranks
from support.rig import Result, hostile_drafter, random_tokens

pytestmark = pytest.mark.full


def generate(model, prompts, drafter=None):
    metrics, results = VerifierMetrics(), [Result() for _ in prompts]
    verifier = Verifier(model, Speculator(FixedController(8), 259, None, drafter, metrics), 256, 64, metrics)
    for prompt, result in zip(prompts, results, strict=True):
        seq_data = SequenceData(list(prompt), len(prompt), SamplingParams(seed=1), b"")
        verifier.add(Request(seq_data, 40, result.steps.append, logprobs=1))
    while verifier.step():
        pass
    return results


def logits_after_a_compaction(model):
    model.forward([Segment(random_tokens(160), range(10), 0, 0, 0)])
    model.compact(range(10), 160)
    return model.forward([Segment(random_tokens(9), range(3), 32, 160, 9)])


def test_two_ranks_keep_what_one_does_and_drafts_change_nothing(target, tmp_path):
    budget = calibrated_budget(target, tmp_path / "statistics")
    prompts = [random_tokens(length) for length in (140, 270)]
    with on_ranks(target, kv_cache_tokens=22 * 16, budget=budget) as model:
        assert model.context_length == 512
        whole = Runner(target, CpuBackend(), 10, budget=budget)
        assert error(logits_after_a_compaction(model), logits_after_a_compaction(whole)) < 0.01
        plain = generate(model, prompts)
        texts = [prompt + result.tokens for prompt, result in zip(prompts, plain, strict=True)]
        drafted = generate(model, prompts, hostile_drafter(*texts))
    assert [one.samples for one in drafted] == [one.samples for one in plain]
    assert all(len(one.tokens) == 40 and one.accepted > 5 for one in drafted)


def test_ranks_refuse_statistics_for_another_model(target, draft, tmp_path):
    budget = calibrated_budget(draft, tmp_path / "statistics")
    with pytest.raises(SetupError, match="made for another model"), on_ranks(target, budget=budget):
        pass
