"""All that differs between a GPU and the CPU under Triton's interpreter, apart from the kernels."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from foredraft.errors import ForedraftError, SetupError
from foredraft_engine.backends.cuda.kernels.arithmetic import INTERPRETED

# The first with bfloat16 tensor cores.
_MIN_CAPABILITY = (8, 0)
_DEADLINE_SECONDS = 120
_POLL_SECONDS = 1e-5

Action = Callable[[], None]


class Device:
    """A queue of work. This one is the interpreter's, which does the work at once."""

    architecture = "interpreter"
    multiprocessors = 1
    # Whether a kernel's first launch compiles it.
    compiles = False
    # The interpreter keeps its state in globals.
    lock = threading.RLock()

    def __init__(self, where: torch.device) -> None:
        self.where = where

    @contextmanager
    def queue(self) -> Iterator[None]:
        """Work that any thread queues inside runs after all that was queued before, with none between."""
        with self.lock:
            yield

    def stage(self, host: torch.Tensor) -> torch.Tensor:
        """Returns a source that a copy to the device need not wait for."""
        return host

    def upload(self, host: torch.Tensor) -> torch.Tensor:
        return self.stage(host).to(self.where, non_blocking=True)

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        """The result may be read once a later fence has passed."""
        return tensor

    def fence(self) -> Action:
        """Returns a call that waits for the work queued so far."""
        return lambda: None

    def capture(self, work: Action) -> Action:
        """Returns a call that repeats the work on the same buffers. The work may be run meanwhile."""
        return work


class Gpu(Device):
    """Every thread uses the default stream, so reads of the KV cache are ordered with the steps."""

    compiles = True

    def __init__(self, where: torch.device) -> None:
        super().__init__(where)
        properties = torch.cuda.get_device_properties(where)
        if (properties.major, properties.minor) < _MIN_CAPABILITY:
            raise SetupError(
                f"{properties.name} has compute capability {properties.major}.{properties.minor}, and the "
                f"cuda back end needs {_MIN_CAPABILITY[0]}.{_MIN_CAPABILITY[1]} (Ampere) or later"
            )
        self.architecture = f"sm_{properties.major}{properties.minor}"
        self.multiprocessors = properties.multi_processor_count
        self.lock = threading.RLock()
        self._stream = torch.cuda.default_stream(where)
        self._capture_stream = torch.cuda.Stream(where)  # type: ignore[no-untyped-call]
        # Graphs run one at a time and keep nothing, so they can share their working memory.
        self._graph_pool = torch.cuda.graph_pool_handle()

    @contextmanager
    def queue(self) -> Iterator[None]:
        # Triton launches on the calling thread's current device, wherever the tensors are.
        with self.lock, torch.cuda.device(self.where), torch.cuda.stream(self._stream):
            yield

    def stage(self, host: torch.Tensor) -> torch.Tensor:
        # torch does not reuse pinned memory until the copies from it are done.
        return host.pin_memory()

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        return host.copy_(tensor, non_blocking=True)

    def fence(self) -> Action:
        event = self._stream.record_event()

        def wait() -> None:
            # Polled, because CUDA's own wait has no deadline, and a lost rank leaves a collective hanging.
            deadline = time.monotonic() + _DEADLINE_SECONDS
            while not event.query():
                if time.monotonic() > deadline:
                    raise ForedraftError(f"{self.where} has not finished its work in {_DEADLINE_SECONDS} s")
                time.sleep(_POLL_SECONDS)

        return wait

    def capture(self, work: Action) -> Action:
        # Compiling kernels and connecting ranks cannot be captured, so a plain run goes first.
        self._capture_stream.wait_stream(self._stream)
        with torch.cuda.stream(self._capture_stream):
            work()
        self._stream.wait_stream(self._capture_stream)
        self.fence()()
        graph = torch.cuda.CUDAGraph()
        # In the default mode, a CUDA call on any other thread, such as NCCL's watchdog, spoils the capture.
        with torch.cuda.graph(graph, self._graph_pool, self._capture_stream, "thread_local"):
            work()
        return graph.replay


def open_device(where: torch.device) -> Device:
    if where.type == "cpu" and INTERPRETED:
        return Device(where)
    if where.type != "cuda":
        raise SetupError(
            f"the cuda back end cannot run on {where}, unless TRITON_INTERPRET=1 simulates a GPU"
        )
    if INTERPRETED:
        raise SetupError(f"TRITON_INTERPRET is set, so no kernel would run on {where}: unset it")
    count = torch.cuda.device_count()
    if (where.index or 0) >= count:
        raise SetupError(f"there is no {where}: torch {torch.__version__} sees {count} CUDA devices")
    return Gpu(torch.device("cuda", torch.cuda.current_device() if where.index is None else where.index))
