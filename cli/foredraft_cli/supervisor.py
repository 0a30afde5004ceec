"""Child processes that are started again when they die."""

import asyncio
import os
import signal
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from foredraft.errors import SetupError
from foredraft_cli import private_redis

_START_SECONDS = 3600
_STOP_SECONDS = 5
_FIRST_PAUSE_SECONDS = 1
_LONGEST_PAUSE_SECONDS = 30
_READY = b"listening on "
_POLL_SECONDS = 0.02


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class Child(ABC):
    def __init__(self, role: str) -> None:
        self.role = role
        self.addresses: list[str] = []
        self.environment: dict[str, str] = {}
        self._process: asyncio.subprocess.Process | None = None

    @abstractmethod
    def _arguments(self) -> list[str]: ...

    @abstractmethod
    async def _listens(self, process: asyncio.subprocess.Process) -> bool:
        """Returns True once it does, and False if it ends first."""

    async def start(self) -> None:
        """Returns once the child listens. A later start takes the same addresses."""
        pipe = asyncio.subprocess.PIPE
        # In a session of its own, so that Ctrl-C reaches the supervisor alone.
        self._process = await asyncio.create_subprocess_exec(
            *self._arguments(),
            stdin=pipe,
            stdout=pipe,
            env=os.environ | self.environment,
            start_new_session=True,
        )
        with suppress(TimeoutError):
            async with asyncio.timeout(_START_SECONDS):
                if await self._listens(self._process):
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

    async def drain(self) -> None:
        """The child's own drain timeout bounds the wait."""
        if self._process:
            self._signal(signal.SIGTERM)
            await self._process.wait()

    async def stop(self) -> None:
        # SIGTERM ends a child that is starting, and SIGINT keeps one that serves from draining.
        for numbers in ((signal.SIGTERM, signal.SIGINT), (signal.SIGKILL,)):
            if self._process:
                for number in numbers:
                    self._signal(number)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._process.wait(), _STOP_SECONDS)

    def _signal(self, number: int) -> None:
        if self._process and self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, number)


class RoleChild(Child):
    def __init__(
        self, role: str, model: str, flags: Mapping[str, object], environment: Mapping[str, str] | None = None
    ) -> None:
        """A flag's value may be True, None or False (left out), or a list (repeated)."""
        super().__init__(role)
        self.flags = {**flags, "supervised": True}
        self.environment.update(environment or {})
        self._model = model

    def _arguments(self) -> list[str]:
        # -P keeps the working folder off the import path.
        arguments = [sys.executable, "-P", "-m", "foredraft_cli", self.role]
        for name, given in self.flags.items():
            for value in given if isinstance(given, list) else [given]:
                if value is not None and value is not False:
                    arguments.append(f"--{name}" if value is True else f"--{name}={value}")
        return [*arguments, "--", self._model]

    async def _listens(self, process: asyncio.subprocess.Process) -> bool:
        assert process.stdout
        async for line in process.stdout:
            if line.startswith(_READY):
                self.addresses = line.removeprefix(_READY).decode().split()
                ports = (address.rpartition(":")[2] for address in self.addresses)
                self.flags |= zip(("port", "http-port"), ports, strict=True)
                return True
        return False


class RedisChild(Child):
    def __init__(self, program: str, folder: Path) -> None:
        super().__init__("redis-server")
        self._socket = private_redis.socket_in(folder)
        self.addresses = [self._socket.as_uri().replace("file:", "unix:", 1)]
        self._command = private_redis.command(program, folder)

    def _arguments(self) -> list[str]:
        return self._command

    async def _listens(self, process: asyncio.subprocess.Process) -> bool:
        while process.returncode is None:
            with suppress(OSError):
                _, writer = await asyncio.open_unix_connection(self._socket)
                writer.close()
                return True
            await asyncio.sleep(_POLL_SECONDS)
        return False
