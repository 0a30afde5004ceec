"""Runs one check, whatever it does, and says what came of it."""

import enum
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass


class Status(enum.StrEnum):
    ok = "ok"
    warning = "warning"
    skipped = "skipped"
    failed = "failed"


CheckResult = tuple[Status, str]
# An exception counts as a failure.
Check = Callable[[], CheckResult]


@dataclass(frozen=True)
class Finding:
    name: str
    status: Status
    detail: str
    seconds: float


class CheckRunner:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        # The check that never came back, if there is one. It may still hold the device.
        self.stuck = ""

    def run_check(self, name: str, check: Check) -> Finding:
        if self.stuck:
            return Finding(name, Status.skipped, f"{self.stuck} is still running", 0)
        results: list[CheckResult] = []

        def run() -> None:
            try:
                results.append(check())
            except Exception as error:
                results.append((Status.failed, f"{type(error).__name__}: {error}"))

        # On a thread, because nothing can interrupt a wait for a kernel that hangs.
        started, thread = time.monotonic(), threading.Thread(target=run, name=name, daemon=True)
        thread.start()
        thread.join(self._timeout)
        if thread.is_alive():
            self.stuck = name
            results.insert(0, (Status.failed, f"it did not finish in {self._timeout:g} s (--timeout)"))
        return Finding(name, *results[0], round(time.monotonic() - started, 3))
