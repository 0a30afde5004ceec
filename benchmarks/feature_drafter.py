"""A drafter alone against plain decoding, remote and colocated, through real clusters with lookup off.

The runs take turns on every prompt. Plain decoding has a cluster of its own, which keeps no hidden states.
Flags that it does not know go to the two clusters with the drafter, as in --draft-tokens=4.
"""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from local_cluster import serving

from foredraft_cli.bench.command import bench
from foredraft_cli.bench.runs import read_runs, summarize
from foredraft_cli.flags import Speculation

START_SECONDS = 600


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

        def start(*flags: str) -> str:
            cluster = serving(given.target, "--no-lookup", "--redis=off", *flags, seconds=START_SECONDS)
            return stack.enter_context(cluster)

        results = given.json or Path(stack.enter_context(tempfile.TemporaryDirectory()), "results.json")
        # One at a time, since each process times its own steps as it starts.
        targets = [f"plain={start()}"]
        for placement in given.placement or ("remote", "colocated"):
            flags = (f"--draft={given.drafter}", f"--placement={placement}", *drafter_flags)
            targets.append(f"{placement}={start(*flags)}")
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
