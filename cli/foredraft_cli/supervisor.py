"""Child processes that run one role each, and are started again when they die."""

import asyncio
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NoReturn

from foredraft.errors import SetupError

_START_SECONDS = 3600
_STOP_SECONDS = 5
_FIRST_PAUSE_SECONDS = 1
_LONGEST_PAUSE_SECONDS = 30
_READY = b"listening on "


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class Child:
    def __init__(self, role: str, model: str, flags: Mapping[str, object]) -> None:
        """A flag's value may be True, None or False (left out), or a list (repeated)."""
        self.role = role
        self.addresses: list[str] = []
        self._model = model
        self._flags = {**flags, "supervised": True}
        self._process: asyncio.subprocess.Process | None = None

    def _arguments(self) -> list[str]:
        # -P keeps the working folder off the import path.
        arguments = [sys.executable, "-P", "-m", "foredraft_cli", self.role]
        for name, given in self._flags.items():
            for value in given if isinstance(given, list) else [given]:
                if value is not None and value is not False:
                    arguments.append(f"--{name}" if value is True else f"--{name}={value}")
        return [*arguments, "--", self._model]

    async def start(self) -> None:
        """Returns once the child listens. A later start takes the same ports."""
        pipe = asyncio.subprocess.PIPE
        # In a session of its own, so that Ctrl-C reaches the supervisor alone.
        self._process = await asyncio.create_subprocess_exec(
            *self._arguments(), stdin=pipe, stdout=pipe, start_new_session=True
        )
        assert self._process.stdout
        with suppress(TimeoutError):
            async with asyncio.timeout(_START_SECONDS):
                async for line in self._process.stdout:
                    if line.startswith(_READY):
                        self.addresses = line.removeprefix(_READY).decode().split()
                        ports = (address.rpartition(":")[2] for address in self.addresses)
                        self._flags |= zip(("port", "http-port"), ports, strict=False)
                        return
                await self._process.wait()
        await self.stop()
        raise SetupError(f"the {self.role} did not start (exit status {self._process.returncode})")

    async def keep_running(self) -> NoReturn:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            assert self._process
            started = time.monotonic()
            status = await self._process.wait()
            if time.monotonic() - started > _LONGEST_PAUSE_SECONDS:
                pause = _FIRST_PAUSE_SECONDS
            say(f"the {self.role} at {self.addresses[0]} ended with status {status}; restarting in {pause} s")
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            with suppress(SetupError):
                await self.start()
                say(f"the {self.role} at {self.addresses[0]} is back")

    async def stop(self) -> None:
        if not self._process:
            return
        for end in (self._process.terminate, self._process.kill):
            with suppress(ProcessLookupError, TimeoutError):
                end()
                await asyncio.wait_for(self._process.wait(), _STOP_SECONDS)
                return
