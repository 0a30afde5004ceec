"""Files of format 1, as the released `train-drafter` wrote them: a run interrupted at step 4, and its end."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from foredraft_drafter.hidden_states.loading import load_hidden_state_proposer
from foredraft_drafter.training import collecting
from foredraft_engine.backends.cpu.backend import CpuBackend
from support.rig import Rig, random_tokens
from support.tiny_models import save_tokenizer
from support.trained_drafter import make_prompts, train_toy

STORED = Path(__file__).with_name("run_format_1")


@pytest.fixture
def stored(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "stored")
    save_tokenizer(folder / "target")
    return folder


def shapes(path):
    return {name: (tensor.shape, tensor.dtype) for name, tensor in load_file(path).items()}


def test_an_interrupted_run_resumes_and_writes_the_same_names(stored, monkeypatch):
    monkeypatch.setattr(
        collecting, "generate_completions", lambda *_: pytest.fail("stored answers were ignored")
    )
    out = stored / "interrupted"
    history = train_toy(stored / "target", out, make_prompts(8), max_tokens=6, steps=8, layers=1)
    assert [step for step, _, _ in history.curve] == [0, 2, 4, 6, 8]
    # A run that began anew would have measured a time of its own.
    assert history.curve[2][1] == 0.16560247600000366
    state = "interrupted/training/state.safetensors"
    assert shapes(stored / state) == shapes(STORED / state)
    assert shapes(out / "model.safetensors") == shapes(STORED / "finished/model.safetensors")
    ours, theirs = (json.loads((one / "config.json").read_text()) for one in (out, STORED / "finished"))
    ours["foredraft"]["target"] = "tiny-target"
    assert ours == theirs


def test_a_finished_drafter_is_served(stored):
    target, prompt = stored / "target", random_tokens(12)
    drafter = load_hidden_state_proposer(stored / "finished", target, CpuBackend(), 256)
    drafted = Rig(target, model=drafter, hidden_states=drafter.spec).generate(prompt, 12)
    assert drafted.drafted > 0
    assert drafted.tokens == Rig(target).generate(prompt, 12).tokens
