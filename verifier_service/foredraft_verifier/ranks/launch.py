"""Starts Ray's driver, and listens to what it says about the ranks."""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from typing import Any

from foredraft.errors import SetupError
from foredraft_common.hosts import is_loopback
from foredraft_engine.checkpoint import Progress
from foredraft_verifier.ranks import private_ray
from foredraft_verifier.ranks.plan import HEARTBEAT_SECONDS, Plan, RankInfo, Ready

# How long the driver may stay silent. It says nothing while Ray starts.
_STARTING_SILENCE_SECONDS = 180
_SERVING_SILENCE_SECONDS = 15
_END_SECONDS = 8
_DRIVER = ("-m", f"{__package__}.driver")


def _joining_environment(address: str) -> dict[str, str]:
    local = is_loopback(address.rpartition(":")[0])
    return private_ray.NO_REPORTS | (private_ray.KEEP_LOOPBACK if local else {}) | os.environ


class Launch:
    """The ranks live until `close`, or until this process ends in any way."""

    def __init__(self, plan: Plan, progress: Progress | None = None) -> None:
        self._progress = progress
        self._ready: Ready | None = None
        self._problem = ""
        self._changed = threading.Condition()
        self._home = private_ray.make_home()
        # Ray's output stays out of the verifier's log, unless it is asked for or explains a crash.
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        address = plan.ray_address
        self._driver = subprocess.Popen(
            [sys.executable, "-P", *_DRIVER, plan.to_json(), self._home],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if os.environ.get("FOREDRAFT_DEBUG") else self._log,
            env=_joining_environment(address)
            if address
            else private_ray.environment(self._home, plan.link_host),
            start_new_session=True,
        )
        self._listener = threading.Thread(target=self._listen, name="ranks-watch", daemon=True)
        self._listener.start()

    def wait_until_ready(self) -> Ready:
        with self._changed:
            # The driver has deadlines for every stage, and the listener has one for the driver.
            self._changed.wait_for(lambda: self._ready or self._problem)
        if self._problem or not self._ready:
            raise SetupError(f"the ranks did not start: {self._problem}")
        return self._ready

    def problem(self, wait_seconds: float = 0) -> str:
        if wait_seconds:
            with self._changed:
                self._changed.wait_for(lambda: self._problem, wait_seconds)
        return self._problem

    def fail(self, problem: str) -> None:
        """Ends the ranks, without waiting for that. The first problem given is the one that is kept."""
        with self._changed:
            self._problem = self._problem or problem
            self._changed.notify_all()
            assert self._driver.stdin
            self._driver.stdin.close()

    def close(self) -> None:
        self.fail("the ranks were shut down")
        self._listener.join(_END_SECONDS)
        self._kill_group()
        self._driver.wait(_END_SECONDS)
        shutil.rmtree(self._home, ignore_errors=True)

    def _kill_group(self) -> None:
        """For a driver that was killed or is stuck, and so left a private Ray behind."""
        # Until it is waited for, the driver's id can name no other group.
        if self._driver.returncode is None:
            with suppress(OSError):
                os.killpg(self._driver.pid, signal.SIGKILL)

    def _listen(self) -> None:
        assert self._driver.stdout
        with self._driver.stdout as events, self._log:
            poll = select.poll()
            poll.register(events, select.POLLIN)
            unread, silence = b"", 0.0
            while True:
                # Counting waits, not reading a clock, so that a pause of this process is no silence.
                if not poll.poll(HEARTBEAT_SECONDS * 1000):
                    silence += HEARTBEAT_SECONDS
                    if silence >= (_SERVING_SILENCE_SECONDS if self._ready else _STARTING_SILENCE_SECONDS):
                        self.fail(f"Ray's driver was silent for {silence:g} s")
                    continue
                if not (data := os.read(events.fileno(), 1 << 16)):
                    break
                *lines, unread = (unread + data).split(b"\n")
                silence = 0
                for line in lines:
                    self._handle(json.loads(line))
            self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 500))
            log_tail = " ".join(self._log.read().decode(errors="replace").split())
            self.fail(f"Ray's driver died{': ' if log_tail else ''}{log_tail}")
        self._kill_group()

    def _handle(self, event: dict[str, Any]) -> None:
        if "problem" in event:
            self.fail(event["problem"])
        elif ready := event.get("ready"):
            with self._changed:
                self._ready = Ready(**ready | {"ranks": [RankInfo(**rank) for rank in ready["ranks"]]})
                self._changed.notify_all()
        elif self._progress and not self._ready:
            self._progress(*event["progress"])
