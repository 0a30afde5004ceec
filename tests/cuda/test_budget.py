"""Calibration and compaction on the `cuda` back end."""

import pytest
import torch

from foredraft_engine.backends.cpu.backend import CpuBackend
from foredraft_engine.backends.cuda.backend import CudaBackend
from foredraft_engine.eviction.calibration import calibrate
from foredraft_engine.runner import Runner
from foredraft_engine.step import Segment
from support.budgets import calibrated_budget
from support.logits import error
from support.rig import random_tokens
from support.tiny_models import FAMILY_SETTINGS, save_model

pytestmark = pytest.mark.full


def test_calibration_agrees_with_the_cpu(tmp_path, device):
    folder, tokens = save_model(tmp_path, **FAMILY_SETTINGS["qwen3"]), random_tokens(20)
    ours, theirs = (calibrate(folder, backend, tokens) for backend in (CudaBackend(device), CpuBackend()))
    for name in ("mean_real", "mean_imag", "mean_magnitude"):
        torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), atol=0.05, rtol=0)


def test_a_compaction_agrees_with_the_cpu(tmp_path, device):
    folder = save_model(tmp_path, num_hidden_layers=1)
    budget, logits = calibrated_budget(folder, tmp_path / "statistics"), []
    for backend in (CudaBackend(device), CpuBackend()):
        runner = Runner(folder, backend, 10, budget=budget)
        runner.forward([Segment(random_tokens(160), range(10), 0, 0, 0)])
        runner.compact(range(10), 160)
        logits.append(runner.forward([Segment([5, 6], range(3), 32, 160, 2)]).cpu())
    assert error(*logits) < 0.03
