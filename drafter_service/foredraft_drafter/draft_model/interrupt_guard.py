"""Lets a verifier's question cut short a step that only works ahead."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from foredraft_engine.backends.interface import Executable, Interruptible


class InterruptGuard:
    def __init__(self, executable: Executable) -> None:
        self._executable = executable if isinstance(executable, Interruptible) else None
        self.possible = self._executable is not None
        self._lock = threading.Lock()
        self._giving_way = self._claimed = False

    def claim(self) -> None:
        """Any thread may call it. It holds until `settle`, or until a step has given way."""
        with self._lock:
            self._claimed = True
            self._pass_on()

    def settle(self) -> None:
        with self._lock:
            self._giving_way = self._claimed = False
            self._pass_on()

    @contextmanager
    def given(self) -> Iterator[None]:
        """Steps in the body, and no others, raise `InterruptedError` while there is a claim."""
        with self._lock:
            self._giving_way = True
            self._pass_on()
        try:
            yield
        finally:
            self.settle()

    def _pass_on(self) -> None:
        if self._executable:
            self._executable.set_interrupted(self._giving_way and self._claimed)
