"""Published quantised checkpoints on the `cuda` back end, against the floats that they stand for."""

import pytest

from foredraft_engine.backends.cuda.backend import CudaBackend
from foredraft_engine.runner import Runner
from foredraft_engine.step import Segment
from support.logits import error, load
from support.quantised_models import FORMATS, save_quantised
from support.rig import random_tokens

QUICK = ("fp8 block", "awq", "w4a16 asymmetric")
NAMES = [name if name in QUICK else pytest.param(name, marks=pytest.mark.full) for name in FORMATS]
PREFILL = [Segment(random_tokens(12), [1], 0, 0, 12)]


@pytest.mark.parametrize("name", NAMES)
def test_a_format_matches_its_dequantised_twin(device, tmp_path, name):
    folder, twin = save_quantised(tmp_path, name, num_hidden_layers=1)
    logits = Runner(folder, CudaBackend(device), 2).forward(PREFILL).cpu()
    assert error(logits, load(twin, "reference").forward(PREFILL)) < 0.015
