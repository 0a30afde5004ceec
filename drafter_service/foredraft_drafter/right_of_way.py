"""Lets a verifier's question cut short a step that only works ahead."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from foredraft_engine.backends.interface import Executable, Interruptible


class RightOfWay:
    def __init__(self, executable: Executable) -> None:
        self._executable = executable if isinstance(executable, Interruptible) else None
        self.possible = self._executable is not None
        self._lock = threading.Lock()
        self._giving_way = False

    def claim(self) -> None:
        """Any thread may call it. Outside `given` it does nothing."""
        with self._lock:
            if self._executable and self._giving_way:
                self._executable.set_interrupted(True)

    @contextmanager
    def given(self) -> Iterator[None]:
        """Steps in the body raise `InterruptedError` once there has been a claim."""
        self._giving_way = True
        try:
            yield
        finally:
            with self._lock:
                self._giving_way = False
                if self._executable:
                    self._executable.set_interrupted(False)
