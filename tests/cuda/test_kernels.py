import os
import subprocess
import sys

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


_BARE = """
import runpy, sys
import torch, triton.language
before = set(sys.modules)
sys.argv[1:] = ["noise", "copies"]
try:
    runpy.run_module("foredraft_engine.backends.cuda.checks", run_name="__main__")
finally:
    added = set(sys.modules) - before
    print(*sorted({name.partition(".")[0] for name in added} - sys.stdlib_module_names - {"torch", "triton"}))
    assert not any("_native" in name for name in added if name.startswith("foredraft"))
"""


def test_the_checks_need_only_torch_and_triton():
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(
        [sys.executable, "-c", _BARE], env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    *results, imported = done.stdout.splitlines()
    assert [line.split()[:2] for line in results] == [["ok", "noise:"], ["ok", "copies:"]]
    assert imported.split() == ["foredraft_engine", "foredraft_kv"]


def test_the_interpreter_stays_in_its_own_process():
    assert "TRITON_INTERPRET" not in os.environ
    assert not INTERPRETED
