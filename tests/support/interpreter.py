"""The process in which tests run under Triton's interpreter."""

import dataclasses
import functools
import gc
import runpy
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from unittest import mock

_load = functools.cache(runpy.run_path)


def serve():
    """Runs the tests that are named on standard input, which is a socket, and answers there."""
    # The interpreter makes millions of small objects, and each search for garbage would cover the libraries.
    gc.set_threshold(100_000)
    with Connection(0) as caller, suppress(EOFError):
        while True:
            caller.send(run_test(*caller.recv()))


@functools.cache
def speed_up():
    """Triton would patch its language anew in every call, and check sums in 64 bits."""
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
    _cache_types(tl, interpreter)


def _cache_types(tl, interpreter):
    """Triton builds the same few types for every operation, which takes longer than the arithmetic."""

    def cached(function, key):
        known = {}

        def call(*arguments):
            if (name := key(*arguments)) not in known:
                known[name] = function(*arguments)
            return known[name]

        return call

    def fields(kind):
        """Returns a call that gives the attributes of a new `kind`."""
        initialise = kind.__init__

        def call(*arguments):
            initialise(made := object.__new__(kind), *arguments)
            return vars(made)

        return call

    block_fields = cached(
        fields(tl.block_type),
        lambda element, shape: (element.name, *[getattr(size, "value", size) for size in shape]),
    )
    tensor_fields = cached(fields(tl.tensor), lambda handle, kind: kind.name)

    def make_block_type(self, element_ty, shape):
        self.__dict__.update(block_fields(element_ty, shape))

    def make_tensor(self, handle, type):
        self.__dict__.update(tensor_fields(None, type), handle=handle)

    tl.block_type.__init__, tl.tensor.__init__ = make_block_type, make_tensor
    tl.block_type.with_element_ty = cached(
        tl.block_type.with_element_ty, lambda block, element: (block.name, element.name)
    )
    for kind in (tl.dtype, tl.block_type):
        kind.to_ir = cached(kind.to_ir, lambda kind, builder: kind.name)
    interpreter._get_np_dtype = cached(interpreter._get_np_dtype, lambda kind: kind.name)


def freeze(device, work):
    """Like a graph's, the replay runs none of the back end's Python, and no allocation."""
    import torch
    from torch.overrides import TorchFunctionMode
    from triton.runtime.interpreter import InterpretedFunction

    calls, launch = [], InterpretedFunction.run

    class RecordCopies(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            if function in (torch.Tensor.copy_, torch.Tensor.fill_, torch.Tensor.zero_):
                calls.append((function, arguments, {}))
                return arguments[0]
            assert function not in (torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.__bool__)
            return function(*arguments, **keywords or {})

    def record(*arguments, **keywords):
        calls.append((launch, arguments, keywords))

    with mock.patch.object(InterpretedFunction, "run", record), RecordCopies():
        work()
    return lambda: [function(*arguments, **keywords) for function, arguments, keywords in calls]


class TakingTurns:
    """The interpreter runs one thread at a time, so a rank lets go of it while it waits for the others."""

    def __init__(self, ranks):
        self.rank, self.size = ranks.rank, ranks.size
        self.sum, self.partials, self.join = map(self._unlocked, (ranks.sum, ranks.partials, ranks.join))

    @staticmethod
    def _unlocked(exchange):
        from foredraft_engine.backends.cuda.device import Device

        def call(tensor):
            Device.lock.release()
            try:
                return exchange(tensor)
            finally:
                Device.lock.acquire()

        return call


def run_test(path, name, arguments):
    """Returns the traceback of a failure. It goes as text, because not every exception can be pickled."""
    try:
        speed_up()
        _load(path)[name](**arguments)
    except BaseException:
        return traceback.format_exc()
    return None
