"""A KV budget on tensor-parallel ranks."""

import pytest

from foredraft.errors import SetupError
from foredraft_engine.backends.cpu.backend import CpuBackend
from foredraft_engine.runner import Runner
from foredraft_engine.step import Segment
from support.budgets import calibrated_budget
from support.logits import error
from support.ranks import generate, on_ranks
from support.rig import hostile_drafter, random_tokens

pytestmark = pytest.mark.full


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
