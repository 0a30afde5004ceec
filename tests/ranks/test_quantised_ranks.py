"""A quantised checkpoint, int8 weights and an 8-bit KV cache, all at once on real ranks."""

import pytest

from foredraft_cli.flags import Weights
from support.logits import error, load, our_logits
from support.quantised_models import save_quantised
from support.ranks import on_ranks
from support.rig import random_tokens


@pytest.mark.full
def test_the_settings_reach_every_rank(tmp_path):
    folder, twin = save_quantised(tmp_path, "awq")
    exact, tokens = load(twin, "reference"), random_tokens(40)
    with on_ranks(folder, weights=Weights.int8, kv_dtype=Weights.int8) as model:
        assert all(rank.backend.count("int8") == 2 for rank in model.ranks)
        assert model.storage.block_bytes == 16 * exact.config.cache.token_bytes(int8=True)
        assert error(our_logits(model, tokens), our_logits(exact, tokens)) < 0.05
