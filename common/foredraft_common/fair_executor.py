"""Threads that tenants take turns on."""

import asyncio
import os
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

_Result = TypeVar("_Result")


def _lower_priority() -> None:
    # Only Linux gives each thread a priority of its own.
    if sys.platform == "linux":
        os.nice(10)


def _run(future: Future[Any], work: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:  # A panic in a Rust library is no Exception.
            future.set_exception(error)
            # The error's traceback holds this frame, and a cycle would keep a large input alive.
            del future


class FairExecutor:
    """One owner's work takes at most `per_owner` threads, and the rest of it waits behind other owners'."""

    def __init__(self, name: str, threads: int, per_owner: int = 1, *, background: bool = False) -> None:
        """Threads in the `background` give way to the process's other threads."""
        self._threads = ThreadPoolExecutor(threads, name, _lower_priority if background else None)
        self._per_owner = per_owner
        self._lock = threading.Lock()
        self._waiting: dict[Hashable, deque[tuple[Future[Any], Callable[[], Any]]]] = {}
        self._turns: Counter[Hashable] = Counter()

    def submit(self, owner: Hashable, work: Callable[[], _Result]) -> Future[_Result]:
        """Any thread may call it. Cancelling the future drops work that has not started."""
        future: Future[_Result] = Future()
        with self._lock:
            self._waiting.setdefault(owner, deque()).append((future, work))
            if self._turns[owner] < self._per_owner:
                self._turns[owner] += 1
                self._threads.submit(self._take_turn, owner)
        return future

    async def run(self, owner: Hashable, work: Callable[[], _Result]) -> _Result:
        return await asyncio.wrap_future(self.submit(owner, work))

    def _take_turn(self, owner: Hashable) -> None:
        with self._lock:
            waiting = self._waiting[owner]
            # In a list, so that this frame can let go of it.
            task = [waiting.popleft()] if waiting else []
        if task:
            _run(*task.pop())
        with self._lock:
            if waiting:
                self._threads.submit(self._take_turn, owner)
                return
            self._turns[owner] -= 1
            if not self._turns[owner]:
                del self._turns[owner], self._waiting[owner]
