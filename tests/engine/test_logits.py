import pytest
import torch
from transformers import AutoTokenizer

from foredraft_common.model_files import locate
from foredraft_engine.backends.cpu.backend import CpuBackend, kernel_paths
from foredraft_engine.runner import Runner
from foredraft_engine.step import Segment
from support.logits import BACKENDS, BLOCKS, error, load, our_logits, their_logits
from support.processes import SMALL
from support.rig import random_tokens
from support.tiny_models import save_model

SHAPES = {
    "grouped": {},
    "tied, one kv head": {"tie_word_embeddings": True, "num_key_value_heads": 1},
    "odd sizes": {
        "hidden_size": 54,
        "intermediate_size": 75,
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
    },
    "wide heads": {"head_dim": 128, "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0}},
    "several blocks": {"hidden_size": 352, "intermediate_size": 1000, "initializer_range": 0.05},
}


@pytest.fixture(scope="module", params=[*SHAPES, pytest.param(SMALL, marks=pytest.mark.full)])
def case(request, tmp_path_factory):
    if request.param == SMALL:
        folder = locate(SMALL, weights=True)
        text = "The tide rose at 4:15, so the 23 pilgrims had to wait.\n\ndef wait(hours):\n    return "
        tokens = AutoTokenizer.from_pretrained(folder).encode(text)
    else:
        folder, tokens = (
            save_model(tmp_path_factory.mktemp("model"), **SHAPES[request.param]),
            random_tokens(70),
        )
    exact = their_logits(folder, tokens, torch.float32)
    return folder, tokens, exact, error(their_logits(folder, tokens, torch.bfloat16), exact)


@pytest.mark.parametrize("path", BACKENDS)
def test_logits_are_as_close_to_float32_as_transformers_in_bfloat16(case, path):
    folder, tokens, exact, rounding = case
    assert error(our_logits(load(folder, path), tokens), exact) < rounding < 0.1


@pytest.mark.parametrize("path", kernel_paths())
def test_int8_weights_stay_close(case, path):
    folder, tokens, exact, _ = case
    ours = our_logits(load(folder, path, int8=True), tokens)
    assert error(ours, exact) < 0.15
    assert (ours.argmax(1) == exact.argmax(1)).float().mean() > 0.75


@pytest.mark.parametrize("path", BACKENDS)
def test_tree_rows_see_their_own_ancestors_only(target, path):
    runner, prefix = load(target, path), random_tokens(30)
    runner.forward([Segment(prefix, BLOCKS, 0, 0, 0)])
    tree = runner.forward([Segment([10, 11, 12, 13, 14], BLOCKS, 30, 30, 5, [-1, 0, 0, 1, 2])]).clone()
    chain = runner.forward([Segment([10, 12, 14], BLOCKS, 30, 30, 3)])
    torch.testing.assert_close(tree[[0, 2, 4]], chain, rtol=0, atol=0.02 if path == "reference" else 0)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("path", kernel_paths())
def test_a_row_is_the_same_in_any_tile_on_any_thread_in_either_reading_order(tmp_path, path, int8):
    folder, tokens = save_model(tmp_path, **SHAPES["several blocks"]), random_tokens(300)
    blocks = list(range(19))

    def logits(chunk, threads, many_streams):
        runner = Runner(
            folder, CpuBackend(path, threads, int8=int8, kv_int8=int8, many_streams=many_streams), 19
        )
        pieces = [(at, tokens[at : at + chunk]) for at in range(0, len(tokens), chunk)]
        return torch.cat(
            [runner.forward([Segment(one, blocks, at, at, len(one))]).clone() for at, one in pieces]
        )

    alone = logits(1, 1, False)
    for settings in ((300, 2, False), (300, 3, True), (13, 2, True), (15, 5, False), (29, 1, False)):
        assert torch.equal(logits(*settings), alone), settings


@pytest.mark.parametrize(
    ("segment", "problem"),
    [
        (Segment([259], [0], 0, 0, 1), "outside the vocabulary"),
        (Segment([3], [8], 0, 0, 1), "outside the KV cache"),
        (Segment([3], [0], 16, 16, 1), "no block"),
        (Segment([3, 4], [0], 0, 0, 2, [1, 0]), "before its children"),
    ],
)
def test_the_kernels_refuse_a_step_that_would_leave_their_memory(target, segment, problem):
    with pytest.raises(ValueError, match=problem):
        load(target, "portable").forward([segment])
