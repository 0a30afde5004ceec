"""How a serving process ends."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Service:
    """A role that is serving. `drain` stops admitting, and returns once its work is done or moved."""

    address: str
    url: str
    drain: Callable[[], Awaitable[None]]


class Signals:
    """SIGTERM asks for a drain. SIGINT asks for an end at once, even during a drain."""

    def __init__(self) -> None:
        """Call it from the main thread's loop."""
        self.any = asyncio.Event()
        self._urgent = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._receive, number)

    def _receive(self, number: int) -> None:
        if number == signal.SIGINT:
            self._urgent.set()
        self.any.set()

    async def allow(self, drain: Callable[[], Awaitable[None]], seconds: float) -> None:
        """Runs `drain` for as long as the signals and `seconds` allow."""
        if self._urgent.is_set():
            return
        draining = asyncio.ensure_future(drain())
        tasks = [draining, asyncio.ensure_future(self._urgent.wait())]
        try:
            await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            if draining.done():
                draining.result()
        finally:
            for task in tasks:
                task.cancel()


async def until(condition: Callable[[], object], poll_seconds: float = 0.05) -> None:
    """The caller sets the deadline."""
    while not condition():
        await asyncio.sleep(poll_seconds)
