"""A drafter alone against plain decoding, remote and colocated, through real clusters with lookup off.

The runs take turns on every prompt. Plain decoding has a cluster of its own, which keeps no features.
Flags that it does not know go to the two clusters with the drafter, as in --draft-tokens=4.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from foredraft_cli.bench.command import bench
from foredraft_cli.bench.runs import read_runs, summarize
from foredraft_cli.flags import Speculation

START_SECONDS = 600


@contextmanager
def serving(target: str, *flags: str) -> Iterator[str]:
    common = ("--no-lookup", "--redis=off", "--port=0", "--http-port=0")
    command = [sys.executable, "-m", "foredraft_cli", "serve", target, *common, *flags]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            deadline = time.monotonic() + START_SECONDS
            while not (found := re.search(r"on (\S+) \(gRPC\)", output := Path(log.name).read_text())):
                if server.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"the cluster did not start:\n{output}")
                time.sleep(0.1)
            yield found[1]
        finally:
            server.terminate()
            server.wait(START_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("target")
    parser.add_argument("drafter")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--suite", action="append")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--concurrency", type=int)
    parser.add_argument("--placement", action="append", choices=["remote", "colocated"])
    parser.add_argument("--json", type=Path)
    given, drafter_flags = parser.parse_known_args()

    with ExitStack() as stack:
        results = given.json or Path(stack.enter_context(tempfile.TemporaryDirectory()), "results.json")
        # One at a time, since each process times its own steps as it starts.
        targets = [f"plain={stack.enter_context(serving(given.target))}"]
        for placement in given.placement or ("remote", "colocated"):
            flags = (f"--draft={given.drafter}", f"--placement={placement}", *drafter_flags)
            targets.append(f"{placement}={stack.enter_context(serving(given.target, *flags))}")
        bench(
            targets,
            prompts=given.prompts,
            suite=given.suite,
            limit=given.limit,
            concurrency=given.concurrency,
            speculation=[Speculation.auto],
            max_tokens=given.max_tokens,
            temperature=given.temperature,
            json_file=results,
        )
        if any(one.same_text != one.compared for one in summarize(read_runs(results))):
            sys.exit("the drafter changed the text")


if __name__ == "__main__":
    main()
