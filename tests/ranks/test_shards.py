import functools
from datetime import timedelta

import pytest
import torch

from foredraft.errors import SetupError
from foredraft_engine.backends.cpu.backend import CpuBackend, kernel_paths
from foredraft_engine.config import ModelConfig
from foredraft_engine.hidden_state_spec import HiddenStateSpec
from foredraft_engine.runner import Runner
from foredraft_engine.step import Segment
from foredraft_verifier.ranks import groups
from support.logits import BACKENDS, BLOCKS, error, load, logits_in_chunks, our_logits
from support.rig import random_tokens
from support.shards import Shards, join_ranks, on_each
from support.tiny_models import save_model

TOKENS = random_tokens(70)
FASTEST = kernel_paths()[0]
CASES = {
    "halves": (2, {}),
    "replicated KV heads": (4, {"tie_word_embeddings": True}),
    "uneven MLP and vocabulary": (
        3,
        {"hidden_size": 54, "intermediate_size": 77, "num_attention_heads": 3, "num_key_value_heads": 3},
    ),
}


@pytest.mark.parametrize("path", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_shards_match_the_whole_model_within_rounding(tmp_path, case, path):
    size, settings = CASES[case]
    folder, tokens = save_model(tmp_path, **settings), [0, 258, *TOKENS]
    assert (
        error(our_logits(Shards(folder, path, size), tokens), our_logits(load(folder, path), tokens)) < 0.01
    )


def test_a_step_without_outputs_keeps_the_ranks_together(target):
    shards = Shards(target, FASTEST, 2)
    assert shards.forward([Segment(TOKENS[:-1], BLOCKS, 0, 0, 0)]).shape == (0, 259)
    last = shards.forward([Segment(TOKENS[-1:], BLOCKS, 69, 69, 1)]).clone()
    assert torch.equal(last[0], logits_in_chunks(shards, TOKENS, 70)[-1])


@pytest.mark.parametrize("size", [2, 3, 4])
def test_sums_run_in_rank_order_whatever_their_size(size):
    torch.manual_seed(0)
    partials, rank_group = torch.randn(size, 301, 509), join_ranks(size)
    expected = functools.reduce(torch.add, partials)
    for rows in (0, 1, 7, 301):
        given = partials[:, :rows, :500]
        for total in on_each(lambda ranks, given=given: ranks.sum(given[ranks.rank]), rank_group):
            assert torch.equal(total, expected[:rows, :500])


@pytest.mark.parametrize("name", ["model.embed_tokens", "lm_head", "model.layers.1.mlp.down_proj"])
def test_a_rank_reads_only_its_own_part(target, tmp_path, name):
    def edit(model):
        model.get_submodule(name).weight[-1, -1] += 1

    before, after = (Shards(one, FASTEST, 2).runners for one in (target, save_model(tmp_path, edit=edit)))
    assert before[0].fingerprint == after[0].fingerprint
    assert before[1].fingerprint != after[1].fingerprint


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "possible"),
    [(4, 2, 3, "1, 2, 4"), (4, 2, 8, "1, 2, 4"), (28, 4, 7, "1, 2, 4, 28"), (9, 3, 2, "1, 3, 9")],
)
def test_a_size_that_cannot_shard_is_refused_with_those_that_can(heads, kv_heads, size, possible):
    sizes = {"hidden_size": 8 * heads, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 9}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    with pytest.raises(SetupError, match=f"--tp {size} cannot shard.* are {possible}$"):
        ModelConfig.parse({"model_type": "llama"} | sizes | attention).check_ranks(size)


def test_ranks_exchange_the_same_rows_when_the_last_layer_is_captured(target, monkeypatch):
    monkeypatch.setattr(groups, "STEP_TIMEOUT", timedelta(seconds=20))
    spec, step = HiddenStateSpec((0, 2), 128), [Segment(random_tokens(9), [0], 0, 0, 1)]
    shards = [Runner(target, CpuBackend(), 2, ranks=ranks, hidden_states=spec) for ranks in join_ranks(2)]
    whole = Runner(target, CpuBackend(), 2, hidden_states=spec)
    logits = on_each(lambda runner: runner.forward(step), shards)
    assert error(logits[1], whole.forward(step)) < 0.01
    assert (
        error(shards[0].read_hidden_states(range(9)).float(), whole.read_hidden_states(range(9)).float())
        < 0.01
    )
    assert shards[1].storage.block_bytes < shards[0].storage.block_bytes
