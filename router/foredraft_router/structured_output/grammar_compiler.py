"""Has each new grammar checked in a worker process, with turns for tenants and cheap grammars first."""

import asyncio
import hashlib
import json
import os
import socket
import subprocess
import sys
import weakref
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from foredraft.errors import OverloadedError, UnavailableError, grammar_error
from foredraft_common.bounded_cache import BoundedCache
from foredraft_common.grammars import SLOW_MARK
from foredraft_router.structured_output import grammar_worker
from foredraft_router.structured_output.grammar_task import TOO_COSTLY, GrammarTask, Verdict

MAX_CPU_SECONDS = 4.0
# For the turns and the attempts together.
_DEADLINE_SECONDS = 60.0
_KEPT_CHARACTERS = 8 << 20
_ENTRY_CHARACTERS = 4096
# No library may start a thread before the fork. With one heap, the address space measures the memory in use.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "MALLOC_ARENA_MAX": "1"}


class _Level:
    """One level of a multilevel feedback queue. A grammar that uses up its time starts again at the next."""

    def __init__(self, cpu_seconds: float, niceness: int, per_tenant: int, mark: str = SLOW_MARK) -> None:
        self.cpu_seconds, self.niceness, self.mark = cpu_seconds, niceness, mark
        # Only a tenant's first tasks queue for the workers, so tenants alternate, and none takes them all.
        self.turns = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(per_tenant))
        self.workers = asyncio.Semaphore(2 * per_tenant)


def _end(process: subprocess.Popen[bytes], control: socket.socket) -> None:
    control.close()
    process.kill()
    process.wait()


class _ForkServer:
    def __init__(self, arguments: str) -> None:
        self._control, theirs = socket.socketpair()
        self._control.setblocking(False)
        with theirs:
            # In a group of its own, it outlasts a Ctrl-C for as long as the router drains.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", grammar_worker.__name__, arguments],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | _ENVIRONMENT,
                process_group=0,
            )
        weakref.finalize(self, _end, self.process, self._control)

    async def attempt(self, task: bytes, level: _Level) -> Verdict | None:
        """None if the worker reached a limit. Cancelling closes its socket, which ends it."""
        loop, reply = asyncio.get_running_loop(), bytearray()
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
            ours.setblocking(False)
            header = json.dumps([len(task), level.cpu_seconds, level.niceness])
            await loop.sock_sendall(ours, b"%b\n%b" % (header.encode(), task))
            while piece := await loop.sock_recv(ours, 1 << 18):
                reply += piece
        if not reply.startswith(grammar_worker.STARTED):
            raise ConnectionError("no worker started")
        if not reply.endswith(b"\n"):
            return None
        verdict = Verdict(*json.loads(reply[1:]))
        return verdict if verdict.reason else Verdict(level.mark + verdict.text)


class GrammarCompiler:
    """It starts no process until the first grammar."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._servers: dict[str, _ForkServer] = {}
        self._levels = [_Level(0.05, 1, 2, mark=""), _Level(0.4, 5, 1), _Level(MAX_CPU_SECONDS, 10, 1)]
        self._verdicts = defaultdict[str, BoundedCache[Verdict]](lambda: BoundedCache(_KEPT_CHARACTERS))

    async def compile(
        self, task: GrammarTask, vocab_size: int, end_token_ids: Collection[int], tenant: str
    ) -> str:
        """Returns the task's grammar, which a verifier can then compile without limits of its own."""
        model = json.dumps([str(self._folder), vocab_size, sorted(end_token_ids)])
        encoded, verdicts = task.encode(), self._verdicts[tenant]
        key = model, hashlib.sha256(encoded).digest()
        try:
            async with asyncio.timeout(_DEADLINE_SECONDS):
                for level in self._levels:
                    if verdict := verdicts.get(key):
                        break
                    async with level.turns[tenant], level.workers:
                        # An equal task may have had its turn meanwhile.
                        if verdict := verdicts.get(key) or await self._server(model).attempt(encoded, level):
                            break
        except TimeoutError:
            raise OverloadedError(
                f"the router is too busy to compile {task.field} now", field=task.field
            ) from None
        except OSError as error:
            raise UnavailableError(f"the router cannot compile {task.field} now: {error}") from error
        verdict = verdict or _too_costly(task.field)
        verdicts.put(key, verdict, len(verdict.text) + _ENTRY_CHARACTERS)
        return verdict.grammar()

    def _server(self, model: str) -> _ForkServer:
        if model not in self._servers or self._servers[model].process.poll() is not None:
            self._servers[model] = _ForkServer(model)
        return self._servers[model]


def _too_costly(field: str) -> Verdict:
    limits = f"{MAX_CPU_SECONDS:g} s of CPU time or {grammar_worker.MEMORY_BYTES >> 20} MiB"
    return Verdict.refusal(grammar_error(f"{TOO_COSTLY}, since it needs more than {limits}", field))
