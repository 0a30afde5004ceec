"""The Redis that `serve` starts for itself. Run as a program, it ties a command's life to its parent's."""

import ctypes
import os
import signal
import sys
from pathlib import Path

from foredraft_engine.machine import memory_bytes

_PR_SET_PDEATHSIG = 1
_MAX_BYTES = 8 << 30


def socket_in(folder: Path) -> Path:
    return folder / "redis.sock"


def command(program: str, folder: Path) -> list[str]:
    """No TCP port and no snapshots. `folder` must be for its owner only."""
    options = {
        "port": 0,
        "unixsocket": socket_in(folder),
        "unixsocketperm": 700,
        "dir": folder,
        "save": "",
        "maxmemory": min(_MAX_BYTES, memory_bytes() // 8),
        "maxmemory-policy": "allkeys-lru",
        "logfile": os.devnull,
    }
    words = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    return [sys.executable, "-P", "-m", __name__, str(os.getpid()), program, *words]


def _exec_as_child(parent: int, arguments: list[str]) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    if os.getppid() == parent:
        os.execv(arguments[0], arguments)


if __name__ == "__main__":
    _exec_as_child(int(sys.argv[1]), sys.argv[2:])
