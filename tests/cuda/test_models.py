"""Whole models on the `cuda` back end, against transformers."""

import pytest
import torch

from foredraft_engine.backends.cuda.backend import CudaBackend
from foredraft_engine.backends.reference.backend import ReferenceBackend
from foredraft_engine.config import ModelConfig
from foredraft_engine.runner import Runner
from foredraft_engine.step import Segment
from support.interpreter import TakingTurns
from support.logits import BLOCKS, error, rounding_error, segment, their_logits
from support.quantised_models import save_quantised
from support.rig import random_tokens
from support.shards import join_ranks, on_each
from support.tiny_models import FAMILY_SETTINGS, save_model

# Between them: biases, norms of heads, windows, scaled RoPE, sinks and experts.
QUICK = ("gpt-oss", "qwen3, yarn")
COMPARED = 16
FAMILIES = [name if name in QUICK else pytest.param(name, marks=pytest.mark.full) for name in FAMILY_SETTINGS]


def load(folder, device, ranks=None):
    blocks = 8 * ModelConfig.read(folder).cache.parts
    return Runner(folder, CudaBackend(device), blocks, ranks=ranks and TakingTurns(ranks))


def forward(runner, *segments):
    return runner.forward(segments).to("cpu", copy=True)


def last_logits(runner, tokens):
    """A prefill in two chunks over scattered blocks, then one decoding step."""
    last = len(tokens) - 1
    forward(runner, segment(runner, tokens[:8], 0, 0))
    chunk = forward(runner, segment(runner, tokens[8:-1], 8, COMPARED - 1))
    return torch.cat([chunk, forward(runner, segment(runner, tokens[last:], last, 1))])


def assert_as_close_as_bfloat16(logits, folder, tokens):
    exact, rounded = (
        their_logits(folder, tokens, one)[-COMPARED:] for one in (torch.float32, torch.bfloat16)
    )
    assert rounding_error(folder, logits, exact) < 1.2 * rounding_error(folder, rounded, exact) < 0.1


def logits_alone_and_in_a_tree(runner, tokens):
    """The last two tokens again: as a tree's second branch beside another sequence, and then one alone."""
    logits, start = last_logits(runner, tokens), len(tokens) - 2
    tree = segment(runner, [9, tokens[-2], 8, tokens[-1]], start, 4, [-1, -1, 0, 1])
    assert torch.equal(forward(runner, segment(runner, [5], 0, 0, blocks=[1]), tree)[1::2], logits[-2:])
    assert torch.equal(forward(runner, segment(runner, tokens[-2:-1], start, 1))[0], logits[-2])
    return logits


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers_and_keep_their_bits_in_any_step(device, tmp_path, family):
    folder, tokens = save_model(tmp_path, **FAMILY_SETTINGS[family]), random_tokens(40)
    assert_as_close_as_bfloat16(logits_alone_and_in_a_tree(load(folder, device), tokens), folder, tokens)


@pytest.mark.full
@pytest.mark.parametrize("device", ["interpreter"], indirect=True)
@pytest.mark.parametrize("family", FAMILY_SETTINGS)
def test_they_do_on_two_ranks(device, tmp_path, family):
    folder, tokens = save_model(tmp_path, **FAMILY_SETTINGS[family]), random_tokens(40)
    first, second = on_each(
        lambda ranks: logits_alone_and_in_a_tree(load(folder, device, ranks), tokens), join_ranks(2)
    )
    assert torch.equal(first, second)
    assert_as_close_as_bfloat16(first, folder, tokens)


def test_cublas_gives_close_logits_under_another_fingerprint(device, tmp_path):
    folder, tokens = save_model(tmp_path, num_hidden_layers=1, attention_bias=True), random_tokens(24)
    exact, inexact = (Runner(folder, CudaBackend(device, exact=exact), 8) for exact in (True, False))
    assert exact.fingerprint != inexact.fingerprint
    assert_as_close_as_bfloat16(last_logits(inexact, tokens), folder, tokens)


@pytest.mark.parametrize("device", ["interpreter"], indirect=True)
def test_two_ranks_match_transformers_and_stay_row_invariant(device, tmp_path):
    folder = save_model(tmp_path, num_hidden_layers=1, attention_bias=True, intermediate_size=2100)
    tokens = random_tokens(24)

    def run(ranks):
        runner = Runner(folder, CudaBackend(device), 8, ranks=TakingTurns(ranks))
        logits = last_logits(runner, tokens)
        return logits, runner.forward([Segment(tokens[20:21], BLOCKS, 20, 20, 1)])[0]

    (first, alone), (second, _) = on_each(run, join_ranks(2))
    assert torch.equal(first, second)
    assert torch.equal(first[-4], alone)
    assert_as_close_as_bfloat16(first, folder, tokens)


@pytest.mark.full
@pytest.mark.parametrize("device", ["interpreter"], indirect=True)
@pytest.mark.parametrize(("name", "int8"), [("fp8 block", False), ("awq", True), ("w4a16 asymmetric", False)])
def test_a_published_format_on_two_ranks_matches_its_dequantised_twin(device, tmp_path, name, int8):
    folder, twin = save_quantised(tmp_path, name, num_hidden_layers=1)
    step = [Segment([3, 129, 130, 258], BLOCKS, 0, 0, 4)]

    def run(ranks):
        return Runner(folder, CudaBackend(device, int8=int8), 8, ranks=TakingTurns(ranks)).forward(step)

    first, second = on_each(run, join_ranks(2))
    assert torch.equal(first, second)
    assert error(first, Runner(twin, ReferenceBackend(), 8).forward(step)) < (0.03 if int8 else 0.01)
