"""Runs `foredraft serve`, or single roles, for the benchmarks that need a cluster of their own."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path


@contextmanager
def running(
    *arguments: str, ready: str, seconds: float, core: int | None = None, script: str | None = None
) -> Iterator[str]:
    """Yields the address that the pattern `ready` finds. It gets `seconds` to start, and as many to end.

    A `script` stands in for the `foredraft` command.
    """
    pin = [] if core is None else ["taskset", "--cpu-list", str(core)]
    command = [*pin, sys.executable, *([script] if script else ["-m", "foredraft_cli"]), *arguments]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            deadline = time.monotonic() + seconds
            while not (found := re.search(ready, output := Path(log.name).read_text())):
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"foredraft {arguments[0]} did not start:\n{output}")
                time.sleep(0.1)
            yield found[1]
        finally:
            server.terminate()
            server.wait(seconds)


def serving(model: str, *flags: str, seconds: float) -> AbstractContextManager[str]:
    """Yields the gRPC address."""
    arguments = ("serve", model, "--port=0", "--http-port=0", *flags)
    return running(*arguments, ready=r"on (\S+) \(gRPC\)", seconds=seconds)
