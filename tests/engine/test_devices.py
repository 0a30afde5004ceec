import json
import shutil

import pytest
import torch

from foredraft.errors import SetupError
from foredraft_cli.flags import BackendName, Weights
from foredraft_cli.loading import (
    Compute,
    choose_backend,
    choose_batch,
    for_drafter,
    load_runner,
    load_target,
    plan_ranks,
)
from foredraft_engine.backends import factory
from foredraft_engine.backends.choice import BackendChoice
from foredraft_engine.config import ModelConfig


def compute(backend=None, tokens=None, **options):
    return Compute(backend and BackendName(backend), None, 1, tokens, **options)


@pytest.fixture
def pretend_gpus(monkeypatch):
    def pretend(count):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)

    return pretend


@pytest.mark.parametrize(
    ("gpus", "backend", "device", "chosen"),
    [
        (0, None, "auto", ("cpu", "cpu", True)),
        (1, None, "auto", ("cuda", "cuda", True)),
        (1, None, "cpu", ("cpu", "cpu", True)),
        (1, "cpu", "auto", ("cpu", "cpu", True)),
        (1, "reference", "auto", ("reference", "cpu", False)),
        (2, None, "cuda:1", ("cuda", "cuda:1", True)),
        (0, "cuda", "auto", ("cuda", "cuda", True)),
    ],
)
def test_back_end_and_device_follow_each_other(pretend_gpus, gpus, backend, device, chosen):
    pretend_gpus(gpus)
    choice = choose_backend(for_drafter(compute(backend, device=device, weights=Weights.int8)))
    assert (choice.name, choice.device, choice.int8) == chosen


@pytest.mark.parametrize(
    ("gpus", "options", "cause"),
    [
        (0, {"device": "cuda"}, "cannot run on cuda: torch .* sees no CUDA device"),
        (1, {"backend": "cpu", "device": "cuda"}, "--backend cpu runs on the CPU"),
        (1, {"tp": 2}, "--tp 2 needs a GPU for each rank, and torch .* sees 1"),
        (4, {"tp": 2, "device": "cuda:1"}, "names one GPU.*CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_device_that_cannot_be_used_is_refused(pretend_gpus, target, gpus, options, cause):
    pretend_gpus(gpus)
    with pytest.raises(SetupError, match=cause), load_target(target, compute(**options)):
        pass


@pytest.mark.parametrize("options", [{}, {"device": "cuda"}])
def test_a_gpu_whose_driver_is_too_old_is_named_and_not_passed_over(
    pretend_gpus, monkeypatch, target, options
):
    pretend_gpus(1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(SetupError, match="driver 580 or later"), load_target(target, compute(**options)):
        pass
    assert choose_backend(compute(device="cpu")).name == "cpu"
    assert plan_ranks(target, compute(tp=2, ray="127.0.0.1:1")).backend.device == "auto"


def test_an_existing_cluster_is_not_judged_by_this_machines_gpus(pretend_gpus, target):
    pretend_gpus(0)
    for device in ("auto", "cuda", "cpu"):
        assert plan_ranks(target, compute(tp=2, ray="127.0.0.1:1", device=device)).backend.device == device


def test_ranks_beyond_loopback_need_insecure(target):
    # Planning contacts nobody.
    with pytest.raises(SetupError, match=r"Ray cluster at 192\.0\.2\.1: .* Pass --insecure"):
        plan_ranks(target, compute(tp=2, ray="192.0.2.1:6379"))
    plan_ranks(target, compute(tp=2, ray="192.0.2.1:6379", insecure=True)).check_nodes(["192.0.2.2"])
    local = plan_ranks(target, compute(tp=2, ray="localhost:1"))
    local.check_nodes(["127.0.0.2", "::1"])
    with pytest.raises(SetupError, match=r"at 192\.0\.2\.2:"):
        local.check_nodes(["127.0.0.1", "192.0.2.2"])


def test_a_gpu_runs_256_choices_unless_a_small_step_caps_them_aloud(caplog):
    assert [choose_batch(on_gpu, None) for on_gpu in (False, True)] == [(256, 64), (2048, 256)]
    assert not caplog.text
    assert choose_batch(True, 100) == (100, 100)
    assert "--step-tokens 100 lets 100 sequences run at once" in caplog.text


def test_a_draft_model_keeps_to_its_own_device_and_one_process(target):
    runner = load_runner(target, compute("cuda", 64, device="cuda", draft_device="cpu", tp=2))
    assert runner.storage.device.type == "cpu"


def test_a_model_too_large_for_memory_is_refused_with_the_numbers(target, tmp_path):
    path = shutil.copytree(target, tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"vocab_size": 10**11}))
    cause = r"does not fit: its weights need 25600.0 GB .* there are [\d.]+ GB of memory: .*--tp"
    with pytest.raises(SetupError, match=cause), load_target(path.parent, compute("cpu")):
        pass


def test_the_kv_cache_gets_only_what_the_weights_of_this_machines_ranks_leave(target, monkeypatch):
    config, choice = ModelConfig.read(target), BackendChoice("cpu")
    block_bytes = 16 * config.kv_bytes_per_token // 2
    monkeypatch.setattr(factory, "memory_bytes", lambda: config.weight_bytes(2) + 3 * block_bytes + 999)
    assert factory.count_blocks(config, choice, None, ranks=2) == 3
    with pytest.raises(SetupError, match="lower --kv-cache-tokens"):
        factory.count_blocks(config, choice, 100, ranks=2)
    with pytest.raises(SetupError, match="does not fit"):
        factory.count_blocks(config, choice, None, ranks=2, ranks_here=2)
