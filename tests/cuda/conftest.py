"""A test that takes `device` runs twice: under Triton's interpreter, and on a GPU if there is one.

Triton decides at import whether to interpret, so interpreted tests run in a process of their own.
"""

import importlib.util
import inspect
import multiprocessing

import pytest
import torch

from support import interpreter

_DEADLINE_SECONDS = 580

if not importlib.util.find_spec("triton"):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def interpreter_process():
    with multiprocessing.get_context("spawn").Pool(1, interpreter.start) as pool:
        yield pool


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
    call = (str(pyfuncitem.path), pyfuncitem.originalname, arguments)
    if failure := pyfuncitem.process.apply_async(interpreter.run_test, call).get(_DEADLINE_SECONDS):
        pytest.fail(failure, pytrace=False)
    return True
