"""Runs `foredraft serve` for the benchmarks that need a cluster of their own."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def serving(model: str, *flags: str, seconds: float) -> Iterator[str]:
    """Yields the gRPC address. The cluster gets `seconds` to start, and as many to end."""
    command = [sys.executable, "-m", "foredraft_cli", "serve", model, "--port=0", "--http-port=0", *flags]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            deadline = time.monotonic() + seconds
            while not (found := re.search(r"on (\S+) \(gRPC\)", output := Path(log.name).read_text())):
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"the cluster did not start:\n{output}")
                time.sleep(0.1)
            yield found[1]
        finally:
            server.terminate()
            server.wait(seconds)
