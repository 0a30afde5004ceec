"""`foredraft train-drafter`, alone and as `torchrun` starts it."""

import json
import os
import re
from contextlib import ExitStack

import pytest
from safetensors.torch import load_file
from transformers import AutoTokenizer

from foredraft.errors import SetupError
from foredraft_cli import flags, train_drafter
from foredraft_drafter.training.corpus import Corpus
from foredraft_verifier.ranks.groups import open_store
from support.logits import error
from support.processes import Process, run, wait_until
from support.trained_drafter import ANSWER_TOKENS, make_prompts, train_toy, write_prompts


def test_prompts_are_those_that_a_server_would_see(learnable, tmp_path, caplog):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    lines = [{"messages": chat}, {"prompt": "x" * 512}, {"prompt": "raw"}, {"prompt": ""}, {"messages": []}]
    (path := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, lines)))
    tokenizer = AutoTokenizer.from_pretrained(learnable)
    rendered = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert train_drafter._encode(path, learnable) == [tokenizer.encode(rendered), tokenizer.encode("raw")]
    assert "3 prompts" in caplog.text
    with pytest.raises(SetupError, match=r"no prompt .* it has 512 tokens"):
        train_drafter._encode(write_prompts(path, ["x" * 512]), learnable)


def test_each_process_takes_its_own_gpu(monkeypatch):
    def choose(device):
        return train_drafter._choose_backend(device, None, flags.Weights.bfloat16).device

    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    assert choose("cuda:1") == "cuda:1"
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert choose("cuda") == "cuda:1"
    with pytest.raises(SetupError, match="names one GPU"):
        choose("cuda:0")
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(SetupError, match="sees 2 GPUs"):
        choose("cuda")


@pytest.fixture
def command(learnable, tmp_path):
    """The same run as the `toy` fixture's."""
    prompts = write_prompts(tmp_path / "prompts.jsonl", make_prompts(160))
    settings = f"--max-tokens {ANSWER_TOKENS} --block-size 4 --steps 45 --threads 1 --device cpu"
    return ["train-drafter", learnable, "--prompts", prompts, "--out", tmp_path / "out", *settings.split()]


def rates(output):
    return [float(rate) for rate in re.findall(r"held out ([0-9.]+) tokens a step", output)]


@pytest.mark.full
def test_a_killed_command_resumes_and_shows_its_progress(command, toy, tmp_path):
    with Process(*command) as first:
        wait_until(lambda: len(rates(first.output)) >= 3, 200)
        first.popen.kill()
        assert "answered 160 of 160 prompts" in first.output
    second = run(*command)
    assert second.returncode == 0, second.stderr
    assert "160 of 160 answers are stored" in second.stderr
    assert re.search("from step [1-9]", second.stderr)
    assert rates(second.stderr)[-1] == pytest.approx(toy[1].curve[-1][2], abs=0.001)
    assert (tmp_path / "out/model.safetensors").read_bytes() == (toy[0] / "model.safetensors").read_bytes()


def run_on_two(command):
    """Starts them as torchrun does, except that its own store would listen on every interface."""
    _store, address = open_store("127.0.0.1")
    common = os.environ | {
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": address.rpartition(":")[2],
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    with ExitStack() as stack:
        group = [
            stack.enter_context(Process(*command, env=common | {"RANK": rank, "LOCAL_RANK": rank}))
            for rank in "01"
        ]
        assert [one.popen.wait(240) for one in group] == [0, 0], [one.output for one in group]
        return [one.output for one in group]


@pytest.mark.full
def test_two_processes_share_the_work_of_one_and_resume(command, learnable, toy, tmp_path):
    assert all("answered 80 of 80 prompts" in output for output in run_on_two([*command, "--steps", 1]))
    assert len(Corpus(tmp_path / "out/training", {}).entries) == 160
    # Rounding soon parts the weights, so the first gradients are compared, whichever process kept them.
    train_toy(learnable, tmp_path / "alone", steps=1)
    ours, alone = (load_file(tmp_path / name / "training/state.safetensors") for name in ("out", "alone"))
    errors = [error(ours[name], alone[name]) for name in alone if name.endswith(".covariance")]
    assert len(errors) == 16
    assert max(errors) < 1e-4
    leader, _ = run_on_two(command)
    assert "from step 1;" in leader
    assert rates(leader)[-1] == pytest.approx(toy[1].curve[-1][2], rel=0.1)
