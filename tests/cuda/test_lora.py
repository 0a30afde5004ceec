"""Whole models with adapters on the `cuda` back end."""

from unittest import mock

import pytest
import torch

from foredraft_engine.backends.cuda import executable
from foredraft_engine.backends.cuda.backend import CudaBackend
from foredraft_engine.backends.cuda.device import Device
from foredraft_engine.lora_limits import LoraLimits
from foredraft_engine.runner import Runner
from support.adapters import peft_logits
from support.interpreter import TakingTurns, freeze
from support.logits import error
from support.lora_steps import TOKENS, install, last_alone, mixed_logits, save_family
from support.shards import join_ranks, on_each


def assert_like_peft(logits, base, adapters):
    for ours, adapter in zip(logits, adapters, strict=True):
        exact, rounded = (
            peft_logits(base, adapter, TOKENS, one)[-3:] for one in (torch.float32, torch.bfloat16)
        )
        assert error(ours, exact) < 1.2 * error(rounded, exact) < 0.1


@pytest.mark.full
@pytest.mark.parametrize("int8", [False, True])
def test_graphs_that_were_captured_without_adapters_serve_any_mix(device, tmp_path, int8):
    base, adapters = save_family(tmp_path, num_hidden_layers=1)
    with mock.patch.object(Device, "capture", freeze):
        runner = Runner(base, CudaBackend(device, int8=int8), 8, lora=LoraLimits(2, 19))
    for slot, adapter in enumerate(adapters, 1):
        install(runner, slot, adapter)
    with mock.patch.object(executable, "Launcher", side_effect=AssertionError("a step was not replayed")):
        first, plain, second = mixed_logits(runner, (1, 0, 2))
    if not int8:
        assert_like_peft((first, second), base, adapters)
    without = Runner(base, CudaBackend(device, int8=int8), 8)
    assert without.fingerprint == runner.fingerprint
    assert torch.equal(plain[-1], last_alone(without, 0))
    install(runner, 1, adapters[1])
    assert torch.equal(second[-1], last_alone(runner, 1))
    with pytest.raises(ValueError, match="no such adapter slot"):
        mixed_logits(runner, [3])


@pytest.mark.full
@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("device", ["interpreter"], indirect=True)
def test_two_ranks_match_peft(device, tmp_path, exact):
    base, (adapter, _) = save_family(tmp_path, num_hidden_layers=1)

    def run(ranks):
        runner = Runner(
            base, CudaBackend(device, exact=exact), 8, ranks=TakingTurns(ranks), lora=LoraLimits(1, 32)
        )
        install(runner, 1, adapter, ranks)
        return mixed_logits(runner, [1])

    first, second = on_each(run, join_ranks(2))
    assert torch.equal(first, second)
    assert_like_peft(first, base, [adapter])
