"""Resuming, refusing, and captured layers that are not stored."""

import json
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from foredraft.errors import SetupError
from foredraft_drafter.training import collecting, run
from foredraft_drafter.training.corpus import Corpus
from foredraft_drafter.training.trainer import Trainer
from support.tiny_models import save_model, save_reciter
from support.trained_drafter import make_prompts, train_toy

PROMPTS = make_prompts(16)


def short_run(target, out, prompts=PROMPTS, **settings):
    history = train_toy(target, out, prompts, **{"max_tokens": 12, "steps": 12} | settings)
    return [(step, rate) for step, _, rate in history.curve], (out / "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def finished(learnable, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    return out, short_run(learnable, out)


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "copy")


def watch(monkeypatch, owner, name, interrupt_at=None):
    calls, real = [], getattr(owner, name)

    def watched(*arguments, **options):
        calls.append(arguments)
        if len(calls) == interrupt_at:
            raise KeyboardInterrupt
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, watched)
    return calls


def test_a_run_interrupted_in_both_phases_ends_with_the_same_bits(learnable, finished, tmp_path, monkeypatch):
    monkeypatch.setattr(collecting, "_FILE_ANSWERS", 5)
    watch(monkeypatch, Corpus, "add", interrupt_at=3)
    asked = watch(monkeypatch, collecting, "generate_completions")
    steps = watch(monkeypatch, Trainer, "step", interrupt_at=8)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            short_run(learnable, tmp_path)
        assert not (tmp_path / "config.json").exists()
    assert short_run(learnable, tmp_path) == finished[1]
    assert [len(prompts) for _, prompts, _ in asked] == [16, 6]
    # The state was stored at half time.
    assert len(steps) == 8 + 6


def test_captured_layers_too_large_to_store_are_recomputed(learnable, finished, tmp_path, monkeypatch):
    monkeypatch.setattr(collecting, "_STORED_CAPTURE_BYTES", 1000)
    recomputed = watch(monkeypatch, run, "recompute_captured_layers")
    assert short_run(learnable, tmp_path) == finished[1]
    assert len(recomputed) > 48
    assert not any("taps" in name for path in tmp_path.glob("training/answers*") for name in load_file(path))


def test_a_finished_run_does_nothing_until_it_is_given_more_steps(learnable, finished, copy, monkeypatch):
    steps = watch(monkeypatch, Trainer, "step")
    assert short_run(learnable, copy) == finished[1]
    assert not steps
    curve, weights = short_run(learnable, copy, steps=14)
    assert (len(steps), curve[-1][0]) == (2, 14)
    assert weights != finished[1][1]


def test_a_time_limit_ends_a_run(learnable, copy):
    (copy / "training/state.safetensors").unlink()
    history = train_toy(learnable, copy, PROMPTS, max_tokens=12, steps=None, minutes=0.005)
    assert history.curve[-2][1] < 0.3 <= history.seconds


def test_held_out_answers_are_never_trained_on_whatever_the_limit(learnable, tmp_path, monkeypatch):
    made = watch(monkeypatch, Trainer, "__init__")
    for limit in (3, None):
        short_run(learnable, tmp_path, PROMPTS * 2, limit=limit, steps=1)
    (few, held_out), (taught, held_out_later) = (
        [{tuple(entry.tokens.tolist()) for entry in entries} for entries in call[4:6]] for call in made
    )
    assert (len(few), len(taught), len(held_out)) == (3, 14, 2)
    assert held_out == held_out_later
    assert not held_out & taught


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"prompts": PROMPTS[1:]}, "made for the prompts"),
        ({"max_tokens": 13}, "made for --max-tokens 12, not 13"),
        ({"layers": 3}, "made for a drafter with layers 2, not 3"),
        ({"block_size": 5}, "made for a drafter with block_size 4, not 5"),
    ],
)
def test_state_for_other_settings_is_refused(learnable, copy, change, cause):
    with pytest.raises(SetupError, match=cause):
        short_run(learnable, copy, **change)


def test_state_for_another_target_is_refused(copy, tmp_path):
    other = save_model(tmp_path / "other", num_hidden_layers=3, attention_bias=True)
    with pytest.raises(SetupError, match="made for the target"):
        short_run(other, copy)


@pytest.mark.parametrize("pattern", ["state.*", "answers-*"])
def test_a_damaged_file_or_a_later_version_is_refused(learnable, copy, pattern):
    path = next((copy / "training").glob(pattern))
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["foredraft"])
    save_file({"new": torch.zeros(9)}, path, {"foredraft": json.dumps(header | {"version": 2})})
    with pytest.raises(SetupError, match="has version 2"):
        short_run(learnable, copy)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(SetupError, match=f"cannot read {path}"):
        short_run(learnable, copy)


def test_a_folder_that_another_run_is_using_is_refused(learnable, copy, monkeypatch):
    monkeypatch.setattr(Trainer, "step", lambda *_: short_run(learnable, copy))
    with pytest.raises(SetupError, match="another run is using"):
        short_run(learnable, copy, steps=13)


def test_a_model_in_the_output_folder_is_left_alone(learnable):
    with pytest.raises(SetupError, match="holds a model"):
        short_run(learnable, learnable)
    assert not (learnable / "training").exists()


def test_runs_with_nothing_to_learn_are_refused(learnable, tmp_path):
    with pytest.raises(SetupError, match="two different prompts"):
        short_run(learnable, tmp_path / "out", ["same", "same"])
    with pytest.raises(SetupError, match="nothing to draft"):
        short_run(save_reciter(tmp_path / "curt", "a<|end|>"), tmp_path / "out", ["ba", "ca"])
