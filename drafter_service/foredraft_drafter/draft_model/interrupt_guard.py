"""Lets a verifier's draft request interrupt a step that is only drafting ahead."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from foredraft_engine.backends.interface import Executable, Interruptible


class InterruptGuard:
    def __init__(self, executable: Executable) -> None:
        self._executable = executable if isinstance(executable, Interruptible) else None
        self.possible = self._executable is not None
        self._lock = threading.Lock()
        self._interruptible = self._requested = False

    def request_interrupt(self) -> None:
        """Requests an interrupt, until `clear` or the end of `interruptible`. Any thread may call it."""
        with self._lock:
            self._requested = True
            self._update_executable()

    def clear(self) -> None:
        with self._lock:
            self._interruptible = self._requested = False
            self._update_executable()

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Only steps in this context raise `InterruptedError` when an interrupt is requested."""
        with self._lock:
            self._interruptible = True
            self._update_executable()
        try:
            yield
        finally:
            self.clear()

    def _update_executable(self) -> None:
        if self._executable:
            self._executable.set_interrupted(self._interruptible and self._requested)
