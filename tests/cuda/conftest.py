"""A test that takes `device` runs twice: under Triton's interpreter, and on a GPU if there is one.

Triton decides at import whether to interpret, so interpreted tests run in a process of their own.
"""

import importlib.util
import inspect
import os
from multiprocessing import Pipe
from pathlib import Path

import pytest
import torch

from support.fork_server import Fork

_DEADLINE_SECONDS = 580
_PROGRAM = "import sys; sys.path.append('.'); from support import interpreter; interpreter.serve()"

if not importlib.util.find_spec("triton"):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def interpreter_process():
    ours, theirs = Pipe()
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    with theirs:
        process = Fork(["-c", _PROGRAM], theirs.fileno(), 2, 2, environment, Path(__file__).parents[1])
    with ours:
        yield ours
    process.kill()


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        return torch.device("cuda", 0)
    request.node.process = request.getfixturevalue("interpreter_process")
    return torch.device("cpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not hasattr(pyfuncitem, "process"):
        return None
    arguments = {
        name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.function).parameters
    }
    pyfuncitem.process.send((str(pyfuncitem.path), pyfuncitem.originalname, arguments))
    if not pyfuncitem.process.poll(_DEADLINE_SECONDS):
        # Its late answer must not count for the next test.
        pyfuncitem.process.close()
        pytest.fail(f"the interpreter did not answer in {_DEADLINE_SECONDS} s")
    if failure := pyfuncitem.process.recv():
        pytest.fail(failure, pytrace=False)
    return True
