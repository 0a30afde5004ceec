"""The process in which tests run under Triton's interpreter."""

import dataclasses
import functools
import os
import runpy
import traceback
from unittest import mock

_load = functools.cache(runpy.run_path)


def start():
    os.environ["TRITON_INTERPRET"] = "1"


@functools.cache
def speed_up():
    """Halves the time. Triton would patch its language anew in every call, and check sums in 64 bits."""
    import torch
    import triton.language as tl
    from triton.runtime import interpreter

    from foredraft_engine.backends.cuda.kernels.arithmetic import dot

    torch.set_num_threads(1)
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    for function in (tl.sum, dot):
        interpreter._patch_lang(function.fn)
    interpreter._patch_lang = lambda function: interpreter._LangPatchScope()


def freeze(device, work):
    """Like a graph's, the replay runs none of the back end's Python, and no allocation."""
    import torch
    from torch.overrides import TorchFunctionMode
    from triton.runtime.interpreter import InterpretedFunction

    calls, launch = [], InterpretedFunction.run

    class RecordCopies(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            if function is torch.Tensor.copy_:
                return calls.append((function, arguments, {}))
            assert function not in (torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.__bool__)
            return function(*arguments, **keywords or {})

    def record(*arguments, **keywords):
        calls.append((launch, arguments, keywords))

    with mock.patch.object(InterpretedFunction, "run", record), RecordCopies():
        work()
    return lambda: [function(*arguments, **keywords) for function, arguments, keywords in calls]


def run_test(path, name, arguments):
    """Returns the traceback of a failure. It goes as text, because not every exception can be pickled."""
    try:
        speed_up()
        _load(path)[name](**arguments)
    except BaseException:
        return traceback.format_exc()
    return None
