"""Recurrent state on tensor-parallel ranks."""

import pytest
import torch

from foredraft_engine.step import Commit, LinearBlocks
from support.hybrid_models import save_hybrid_model
from support.ranks import generate, on_ranks
from support.rig import hostile_drafter, random_tokens

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with on_ranks(save_hybrid_model(tmp_path_factory.mktemp("hybrid")), kv_cache_tokens=512) as model:
        yield model


def test_trees_and_hits_change_nothing(model):
    prompts = [random_tokens(length) for length in (30, 140, 270)]
    plain = [generate(model, [prompt])[0] for prompt in prompts]
    texts = [prompt + result.tokens for prompt, result in zip(prompts, plain, strict=True)]
    drafted = generate(model, prompts, hostile_drafter(*texts))
    assert [one.samples for one in drafted] == [one.samples for one in plain]
    assert all(len(one.tokens) == 40 and one.accepted > 5 for one in drafted)
    assert drafted[-1].steps[0].cached_tokens == 128


def test_a_read_of_a_state_waits_for_its_commit(model):
    blocks, tokens = LinearBlocks(model.config.cache, 16), random_tokens(3)
    state = blocks.segment(tokens, 0, 0).states[: model.config.cache.state_parts]
    model.execute([blocks.segment(tokens, 0, 0)], [])
    expected = model.read_blocks(state)
    model.execute([blocks.segment(tokens[:1], 0, 0)], [])
    model.execute([blocks.segment([tokens[1], 9, tokens[2]], 1, 0, [-1, 0, 0])], [])
    model.commit(Commit(state_paths=[2, 0, 2]))
    assert torch.equal(model.read_blocks(state), expected)
