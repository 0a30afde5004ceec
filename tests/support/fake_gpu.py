"""Runs the `cuda` back end on fake CUDA tensors, which hold no data, and records its launches.

Fake tensors refuse to mix devices, and to be read on the host.
"""

from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from triton.backends.compiler import GPUTarget
from triton.runtime import jit

from foredraft_engine.backends.cuda import backend
from foredraft_engine.backends.cuda.device import Device

# The arguments that come with their strides.
_STRIDED = {
    "_attend": ("cache", "cache_scales"),
    "_rotate_and_store": ("cache", "cache_scales"),
    "_add_parts": ("parts",),
}


@dataclass(frozen=True)
class Pointer:
    dtype: torch.dtype
    offset: int

    def data_ptr(self):
        return self.offset


@dataclass(frozen=True)
class Launch:
    kernel: jit.JITFunction
    arguments: tuple
    options: tuple
    grid: tuple = field(compare=False)

    def compile(self, capability):
        """Specialises and compiles the kernel just as its launch would on that chip."""
        target = GPUTarget("cuda", capability, 32)
        chip = SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
        with mock.patch.object(jit, "driver", SimpleNamespace(active=chip)):
            return self.kernel.run(*self.arguments, grid=(1,), warmup=True, **dict(self.options))


class FakeGpu(Device):
    architecture = "fake"
    multiprocessors = 132
    compiles = True

    def __init__(self):
        super().__init__(torch.device("cuda", 0))
        self.launches = []
        self.downloads = 0

    def download(self, tensor):
        self.downloads += 1
        return tensor

    def capture(self, work):
        work()
        return lambda: None


class _WithoutDeviceGuards(TorchFunctionMode):
    """Two of a tensor's methods select its device first, which a build of torch for CPUs cannot."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function in (torch.Tensor.copy_, torch.Tensor.contiguous):
            function = getattr(torch.ops.aten, function.__name__)
        return function(*arguments, **keywords or {})


@contextmanager
def recording(holder):
    """Appends launches to `holder.launches` instead of making them. Tensors must be on `holder.where`."""

    def describe(kernel, name, argument):
        if not isinstance(argument, torch.Tensor):
            return argument
        assert argument.device == holder.where
        assert argument.is_contiguous() or name in _STRIDED.get(kernel.__name__, ())
        return Pointer(argument.dtype, argument.storage_offset() * argument.element_size() % 16)

    def record(kernel, *arguments, grid, warmup, **options):
        assert 0 < grid[0] < 2**31
        assert all(0 < size < 2**16 for size in grid[1:])
        described = tuple(map(partial(describe, kernel), kernel.arg_names, arguments))
        holder.launches.append(Launch(kernel, described, tuple(options.items()), grid))

    with mock.patch.object(jit.JITFunction, "run", record):
        yield


@contextmanager
def fake_gpu(capability=90):
    gpu = FakeGpu()
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        _WithoutDeviceGuards(),
        recording(gpu),
        mock.patch.object(torch.cuda, "get_device_capability", lambda where: divmod(capability, 10)),
        mock.patch.object(backend, "open_device", lambda where: gpu),
    ):
        yield gpu
