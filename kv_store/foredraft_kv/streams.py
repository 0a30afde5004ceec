"""Keeps the copying of KV blocks off the CUDA stream that runs the steps. On a CPU there is nothing to do."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from foredraft.errors import ForedraftError

_DEADLINE_SECONDS = 120
POLL_SECONDS = 1e-5


def fence(stream: torch.cuda.Stream) -> Callable[[], None]:
    """Returns a call that waits for the work queued on the stream so far."""
    event = stream.record_event()

    def wait() -> None:
        # Polled, because CUDA's own wait has no deadline, and a lost rank leaves a collective hanging.
        deadline = time.monotonic() + _DEADLINE_SECONDS
        while not event.query():
            if time.monotonic() > deadline:
                raise ForedraftError(f"{stream.device} has not finished its work in {_DEADLINE_SECONDS} s")
            time.sleep(POLL_SECONDS)

    return wait


def wait_for_steps(device: torch.device) -> None:
    """For a tensor that was made on the steps' stream, and is about to be read on another."""
    if device.type == "cuda":
        fence(torch.cuda.default_stream(device))()


def record_on_step_stream(data: torch.Tensor) -> None:
    """For a tensor of the copy stream, whose memory must not be reused while queued steps may read it."""
    if data.is_cuda:
        data.record_stream(torch.cuda.default_stream(data.device))


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    # Just one, because torch hands out 32 streams in turn, and a later one could be that of the collectives.
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def on_copy_stream(device: torch.device) -> AbstractContextManager[object]:
    return torch.cuda.stream(_copy_stream(device)) if device.type == "cuda" else nullcontext()


def to_host(data: torch.Tensor) -> torch.Tensor:
    """Takes finished data, such as `read_blocks` gives, and waits for no step."""
    with on_copy_stream(data.device):
        return data.cpu()


class WriteEvents:
    """Remembers the work that last wrote each block, so that a read waits for that and for no later step."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._on_gpu = device.type == "cuda"
        self._events: dict[int, torch.cuda.Event] = {}

    def record(self, blocks: Iterable[int]) -> None:
        """Call it after queueing writes to these blocks on the current stream."""
        if self._on_gpu:
            self._events |= dict.fromkeys(blocks, torch.cuda.current_stream(self._device).record_event())

    def record_copy(self, blocks: Iterable[int], source: torch.Tensor) -> None:
        """Like `record`, for a write that reads `source` after this call has returned."""
        if self._on_gpu:
            record_on_step_stream(source)
        self.record(blocks)

    @contextmanager
    def reading(self, blocks: Iterable[int]) -> Iterator[None]:
        """Work inside goes to the copy stream, and has ended when the context has."""
        if not self._on_gpu:
            yield
            return
        stream = _copy_stream(self._device)
        for event in set(filter(None, map(self._events.get, blocks))):
            stream.wait_event(event)
        with torch.cuda.device(self._device), torch.cuda.stream(stream):
            yield
        fence(stream)()
