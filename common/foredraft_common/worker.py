"""A thread that owns a model, so that the event loop never waits behind one."""

import asyncio
import queue
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

_Item = TypeVar("_Item")


def sender(to: asyncio.Queue[_Item]) -> Callable[[_Item], object]:
    """Returns a function with which any thread can add to a queue of the running loop."""
    loop = asyncio.get_running_loop()
    return lambda item: loop.call_soon_threadsafe(to.put_nowait, item)


class Worker:
    """Alternates between the calls posted to it and `step`, which returns False when it has no work."""

    def __init__(self, step: Callable[[], bool]) -> None:
        self._step = step
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._busy_since: float | None = None

    @property
    def busy_seconds(self) -> float:
        """How long the step or call under way has taken so far."""
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def post(self, call: Callable[[], None]) -> None:
        self._calls.put(call)

    def _run(self) -> None:
        while True:
            self._busy_since = time.monotonic()
            idle = not self._step()
            while idle or not self._calls.empty():
                self._busy_since = None
                call = self._calls.get()
                if call is None:
                    return
                self._busy_since = time.monotonic()
                call()
                idle = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """If the thread fails, so does the body: the process must not look alive."""
        async with asyncio.TaskGroup() as group:
            thread = group.create_task(asyncio.to_thread(self._run))
            try:
                yield
            finally:
                self._calls.put(None)
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([thread])
