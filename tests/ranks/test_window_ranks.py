"""Sliding windows on tensor-parallel ranks."""

import pytest

from support.ranks import generate, on_ranks
from support.rig import hostile_drafter, random_tokens
from support.window_models import save_window_model

pytestmark = pytest.mark.full


def test_trees_change_nothing_on_two_ranks_whose_windows_give_blocks_back(tmp_path):
    prompts = [random_tokens(length) for length in (30, 140, 270)]
    with on_ranks(save_window_model(tmp_path, "gemma 3"), kv_cache_tokens=128) as model:
        assert model.context_length > 310
        plain = generate(model, prompts)
        texts = [prompt + result.tokens for prompt, result in zip(prompts, plain, strict=True)]
        drafted = generate(model, prompts, hostile_drafter(*texts))
    assert [one.samples for one in drafted] == [one.samples for one in plain]
    assert all(len(one.tokens) == 40 and one.accepted > 5 for one in drafted)
