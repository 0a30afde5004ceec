"""The engine's answers and captured layers, against transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from foredraft_drafter.training import answering
from foredraft_drafter.training.answering import generate_completions, load_engine, recompute_captured_layers
from foredraft_drafter.training.target import TargetTables, choose_captured_layers, engine_captured_layers
from foredraft_engine.backends.choice import BackendChoice
from foredraft_engine.config import ModelConfig
from support.hybrid_models import save_hybrid_model
from support.logits import error
from support.rig import Rig, random_tokens
from support.tiny_models import FAMILY_SETTINGS, save_model
from support.window_models import WINDOW_FAMILIES, save_window_model

SHARED = list(range(10, 45))
PROMPTS = {7: [*SHARED, 50], 3: [9], 4: [*SHARED, 60, 61], 9: SHARED[:32], 1: list(range(100, 170))}


@pytest.fixture
def engine(learnable, monkeypatch):
    # Prompts are cut into pieces, and wait for blocks.
    monkeypatch.setitem(answering._STEP_TOKENS, False, 24)
    return load_engine(
        learnable, BackendChoice("cpu"), engine_captured_layers(ModelConfig.read(learnable)), 80, 2
    )


def test_answers_and_captured_layers_are_the_targets_own(learnable, engine):
    config = ModelConfig.read(learnable)
    tables = TargetTables.read(learnable, config, torch.device("cpu"))
    oracle = AutoModelForCausalLM.from_pretrained(learnable, dtype=torch.float32)
    answers = {answer.index: answer for answer in generate_completions(engine, PROMPTS, 10)}
    assert answers.keys() == PROMPTS.keys()
    for index, answer in answers.items():
        assert answer.tokens[:-10].tolist() == PROMPTS[index]
        with torch.no_grad():
            theirs = oracle(answer.tokens[None, :-1], output_hidden_states=True)
        assert theirs.logits[0, -10:].argmax(dim=1).tolist() == answer.tokens[-10:].tolist()
        *captured_layers, last = answer.captured_layers.float().split(config.hidden_size, dim=1)
        for capture_layer, layer in zip(captured_layers, choose_captured_layers(config), strict=True):
            assert error(capture_layer, theirs.hidden_states[layer + 1][0]) < 0.01
        assert error(tables.logits(last, tables.head.float()), theirs.logits[0]) < 0.01
        assert torch.equal(
            recompute_captured_layers(engine, answer.tokens[:-1].tolist()), answer.captured_layers
        )


@pytest.mark.parametrize("family", ["gemma 3", "gemma 4, shared KV", "granite"])
def test_the_targets_logits_follow_its_own_norm_scale_and_cap(tmp_path, family):
    folder = save_model(tmp_path, **FAMILY_SETTINGS[family])
    config = ModelConfig.read(folder)
    tables = TargetTables.read(folder, config, torch.device("cpu"))
    last = recompute_captured_layers(
        load_engine(folder, BackendChoice("reference"), [config.layers], 40, 1), SHARED
    )
    with torch.no_grad():
        theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(
            torch.tensor([SHARED])
        ).logits[0]
    assert error(tables.logits(last, tables.head.float()), theirs) < 0.02


def test_a_shared_prefix_is_computed_once(engine, monkeypatch):
    rows, forward = [], engine.forward
    monkeypatch.setattr(engine, "forward", lambda step: rows.extend(step) or forward(step))
    list(generate_completions(engine, {index: [*SHARED, index] for index in range(6)}, 1))
    assert sum(len(segment.tokens) for segment in rows) <= 2 * 36 + 4 * 4


@pytest.mark.parametrize("family", WINDOW_FAMILIES)
def test_a_target_with_windows_answers_as_it_does_when_served(tmp_path, family):
    folder = save_window_model(tmp_path, family)
    runner, rig = load_engine(folder, BackendChoice("cpu"), [1], 100, 2), Rig(folder)
    runner.eos_token_ids = frozenset()
    answers = list(generate_completions(runner, PROMPTS, 30))
    assert len(answers) == len(PROMPTS)
    for answer in answers:
        tokens = answer.tokens.tolist()
        assert tokens[-30:] == rig.generate(PROMPTS[answer.index], 30).tokens
        assert torch.equal(recompute_captured_layers(runner, tokens[:-1]), answer.captured_layers)


@pytest.mark.parametrize("sequences", [1, 4])
def test_a_hybrid_target_does_too_and_shares_a_prefix(tmp_path, monkeypatch, sequences):
    monkeypatch.setitem(answering._STEP_TOKENS, False, 40)
    folder, prompts = save_hybrid_model(tmp_path), {at: [*random_tokens(70), at] for at in range(3)}
    runner, rig = load_engine(folder, BackendChoice("cpu"), [1], 91, sequences), Rig(folder)
    runner.eos_token_ids, rows, forward = frozenset(), [], runner.forward
    monkeypatch.setattr(runner, "forward", lambda step: rows.extend(step) or forward(step))
    answers = list(generate_completions(runner, prompts, 20))
    assert (sum(len(segment.tokens) for segment in rows) < 3 * 90) == (sequences > 1)
    for answer in answers:
        tokens = answer.tokens.tolist()
        assert tokens[-20:] == rig.generate(prompts[answer.index], 20).tokens
        assert torch.equal(recompute_captured_layers(runner, tokens[:-1]), answer.captured_layers)


def test_an_answer_ends_at_an_end_token_or_with_the_context(tmp_path):
    folder = save_model(tmp_path, max_position_embeddings=40)
    runner = load_engine(folder, BackendChoice("cpu"), [1], 40, 1)
    runner.eos_token_ids = frozenset()
    (whole,) = generate_completions(runner, {0: SHARED}, 100)
    assert len(whole.tokens) == 40
    runner.eos_token_ids = frozenset([int(whole.tokens[len(SHARED)])])
    (ended,) = generate_completions(runner, {0: SHARED}, 100)
    assert torch.equal(ended.tokens, whole.tokens[: len(SHARED) + 1])
