from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from foredraft_engine.backends.cpu.backend import CpuBackend, kernel_paths
from support.hybrid import ODD_HEADS, PATH, SCENARIOS, Hybrid, random_tree
from support.logits import (
    BACKENDS,
    error,
    load,
    our_logits,
    rounding_error,
    segment,
    their_logits,
    unrounded_keys,
)
from support.rig import random_tokens
from support.shards import Shards
from support.tiny_models import HYBRID_SETTINGS, save_model

TOKENS = random_tokens(70)
SETTINGS = {**HYBRID_SETTINGS, "odd heads": HYBRID_SETTINGS["qwen3.5"] | ODD_HEADS}


@pytest.fixture(scope="module", params=SETTINGS)
def case(request, tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("model"), **SETTINGS[request.param])
    exact = their_logits(folder, TOKENS, torch.float32)
    return folder, exact, rounding_error(folder, their_logits(folder, TOKENS, torch.bfloat16), exact)


@pytest.mark.parametrize("ranks", [1, 2])
def test_without_rounded_keys_the_mathematics_is_transformers(case, ranks):
    with unrounded_keys():
        model = load(case[0], "reference") if ranks == 1 else Shards(case[0], "reference", ranks)
        assert error(our_logits(model, TOKENS), case[1]) < 2e-5


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("path", BACKENDS)
def test_logits_are_as_close_to_float32_as_transformers_in_bfloat16(case, path, ranks):
    folder, exact, rounding = case
    model = load(folder, path) if ranks == 1 else Shards(folder, path, ranks)
    assert rounding_error(folder, our_logits(model, TOKENS), exact) < min(rounding, 0.05)


@pytest.mark.parametrize("kv_int8", [False, True])
@pytest.mark.parametrize("path", kernel_paths())
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_state(case, scenario, path, kv_int8):
    SCENARIOS[scenario](Hybrid(case[0], CpuBackend(path, 2, kv_int8=kv_int8)).reset())


def test_ranks_commit_their_own_heads(case):
    model = Shards(case[0], kernel_paths()[0], 2)
    expected = model.forward([segment(model, TOKENS[:7], 0, 1)]).clone()
    model.forward([segment(model, TOKENS[:4], 0, 0)])
    model.forward([segment(model, [*TOKENS[4:6], 9], 4, 3, [-1, 0, 0])])
    for runner in model.runners:
        runner.executable.commit_states([2, 0, 1])
    assert torch.equal(model.forward([segment(model, TOKENS[6:7], 6, 1)]), expected)


def test_an_interrupted_tree_leaves_its_source_and_cannot_be_committed(case):
    model = Hybrid(case[0], CpuBackend()).reset()
    request = model.request(4)

    def run_until_interrupted():
        while True:
            model.run(request.tree())

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(run_until_interrupted)
        model.executable.set_interrupted(True)
        assert isinstance(running.exception(), InterruptedError)
    with pytest.raises(InterruptedError):
        model.run(request.tree())
    model.executable.set_interrupted(False)
    with pytest.raises(ValueError, match="did not finish"):
        model.executable.commit_states([1, PATH[0]])
    model.assert_continues(request)


@pytest.mark.parametrize("seed", range(5))
def test_every_node_of_any_tree_has_the_logits_of_its_path(case, seed):
    runner, parents = load(case[0], kernel_paths()[0]), random_tree(seed)
    nodes, paths = TOKENS[: len(parents)], {-1: []}
    tree = runner.forward([segment(runner, nodes, 0, len(nodes), parents)]).clone()
    for node, parent in enumerate(parents):
        paths[node] = [*paths[parent], nodes[node]]
        assert torch.equal(runner.forward([segment(runner, paths[node], 0, 1)])[0], tree[node])
