import os

import pytest

from foredraft_engine.backends.cuda.checks.catalogue import KERNEL_CHECKS
from foredraft_engine.backends.cuda.checks.compare import Inputs
from foredraft_engine.backends.cuda.kernels.arithmetic import INTERPRETED

SLOW = ("quantised-invariance", "kv-int8-invariance")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.full) if name in SLOW else name for name in KERNEL_CHECKS]
)
def test_kernel(device, name):
    assert KERNEL_CHECKS[name](Inputs(device))


def test_the_interpreter_stays_in_its_own_process():
    assert "TRITON_INTERPRET" not in os.environ
    assert not INTERPRETED
