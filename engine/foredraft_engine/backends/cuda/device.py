"""All that differs between a GPU and the CPU under Triton's interpreter, apart from the kernels."""

import itertools
import mmap
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import triton

from foredraft.errors import SetupError
from foredraft_engine.backends.cuda.kernels.arithmetic import INTERPRETED
from foredraft_kv.streams import WriteEvents, fence

# The first with bfloat16 tensor cores.
_MIN_CAPABILITY = (8, 0)
# cudaHostRegisterMapped
_MAPPED = 2

Action = Callable[[], None]


class Device:
    """A queue of work. This one is the interpreter's, which does the work at once."""

    name = architecture = "interpreter"
    multiprocessors = 1
    # Whether a kernel's first launch compiles it.
    compiles = False
    # Whether its timings say which tile is better.
    tunes = False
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

    def allocate(self, rows: int, width: int) -> torch.Tensor:
        return torch.empty(rows, width, dtype=torch.uint8, device=self.where)

    def allocate_pinned(self, rows: int, width: int) -> torch.Tensor:
        """Returns bytes in host memory that kernels can read. Views of them do not keep them pinned."""
        return self.allocate(rows, width)

    def fork(self, work: Action) -> Action:
        """Queues work beside what is queued next. Whatever follows the returned call waits for it.

        The work may use only tensors that outlive the step.
        """
        work()
        return lambda: None

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        """The result may be read once a later fence has passed."""
        return tensor

    def fence(self) -> Action:
        """Returns a call that waits for the work queued so far."""
        return lambda: None

    def write_events(self) -> WriteEvents:
        return WriteEvents(torch.device("cpu"))

    def capture(self, work: Action) -> Action:
        """Returns a call that repeats the work on the same buffers. The work may be run meanwhile."""
        return work

    def time(self, work: Action) -> float:
        """The seconds that the work takes as part of a step. Its kernels must have been compiled."""
        started = time.perf_counter()
        work()
        return time.perf_counter() - started


def avoid_compiler_faults(major: int, minor: int) -> None:
    """Keeps Triton off Blackwell's own tensor-core instructions where its code for them has a race.

    The race changes bits from run to run (triton-lang/triton#9871 and #10590). Triton 3.7 mends it for B200,
    and no release is known to for B300. Ampere's instructions take their place.
    """
    is_mended = minor == 0 and tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 7)
    if major == 10 and not is_mended:
        os.environ["DISABLE_MMA_V5"] = "1"


class Gpu(Device):
    """Every thread queues on the default stream. Only KV blocks that leave, and `fork`, use others."""

    compiles = tunes = True

    def __init__(self, where: torch.device) -> None:
        super().__init__(where)
        properties = torch.cuda.get_device_properties(where)
        if (properties.major, properties.minor) < _MIN_CAPABILITY:
            raise SetupError(
                f"{properties.name} has compute capability {properties.major}.{properties.minor}, and the "
                f"cuda back end needs {_MIN_CAPABILITY[0]}.{_MIN_CAPABILITY[1]} (Ampere) or later"
            )
        avoid_compiler_faults(properties.major, properties.minor)
        self.name = properties.name
        self.architecture = f"sm_{properties.major}{properties.minor}"
        self.multiprocessors = properties.multi_processor_count
        self.lock = threading.RLock()
        self._stream = torch.cuda.default_stream(where)
        self._capture_stream = torch.cuda.Stream(where)  # type: ignore[no-untyped-call]
        # Urgent, so that its few programs start before those of the products that it runs beside.
        self._side_stream = torch.cuda.Stream(where, priority=-1)  # type: ignore[no-untyped-call]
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

    def allocate_pinned(self, rows: int, width: int) -> torch.Tensor:
        # Not from torch's pinned memory, which rounds every size up to a power of two.
        size, runtime = rows * width, torch.cuda.cudart()  # type: ignore[no-untyped-call]
        try:
            pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            host = torch.frombuffer(pages, dtype=torch.uint8).view(rows, width)
            torch.cuda.check_error(runtime.cudaHostRegister(host.data_ptr(), size, _MAPPED))
        except (OSError, torch.cuda.CudaError) as error:
            raise SetupError(
                f"cannot pin {size / 1e9:.1f} GB more of host memory for the experts, all of which an expert "
                f"cache keeps there: {error}"
            ) from error
        # The call holds the pages, so that they are unmapped only after it.
        address = host.data_ptr()
        weakref.finalize(host, lambda _: runtime.cudaHostUnregister(address), pages).atexit = False
        return host

    def fork(self, work: Action) -> Action:
        # During a capture, these waits become the edges of a branch of the graph.
        current = torch.cuda.current_stream(self.where)
        self._side_stream.wait_stream(current)
        with torch.cuda.stream(self._side_stream):
            work()
        return lambda: current.wait_stream(self._side_stream)

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        return host.copy_(tensor, non_blocking=True)

    def fence(self) -> Action:
        return fence(self._stream)

    def write_events(self) -> WriteEvents:
        return WriteEvents(self.where)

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

    def time(self, work: Action) -> float:
        # Not by `torch.cuda.graph`, which first collects garbage, and takes longer over that than the work.
        graph, events = (
            torch.cuda.CUDAGraph(),
            [torch.Event(self.where, enable_timing=True) for _ in range(6)],
        )
        with torch.cuda.stream(self._capture_stream):
            graph.capture_begin(capture_error_mode="thread_local")
            work()
            graph.capture_end()
        for event in events:
            graph.replay()
            event.record()
        self.fence()()
        # Its memory would otherwise stay reserved, out of the next capture's reach.
        del graph
        torch.cuda.empty_cache()
        # The least, because another process on the GPU can only add time.
        return min(start.elapsed_time(end) for start, end in itertools.pairwise(events)) / 1000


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
