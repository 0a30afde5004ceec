"""A drafter that works ahead against one that takes turns, with verifier and drafter on a core each.

Each run has a verifier, a drafter and a router of its own, and the runs take turns on every prompt.
"""

import argparse
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from local_cluster import running

from foredraft_cli.bench.command import bench
from foredraft_cli.bench.runs import read_runs, summarize
from foredraft_cli.flags import Speculation

START_SECONDS = 600
RUNS = {"turns": "--no-overlap", "overlap": "--overlap"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--suite", action="append")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--json", type=Path)
    given = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        sys.exit("this needs two cores")

    with ExitStack() as stack:

        def start(*arguments: str, core: int) -> str:
            role = running(
                *arguments,
                "--port=0",
                "--http-port=0",
                ready=r"listening on (\S+) ",
                seconds=START_SECONDS,
                core=core,
            )
            return stack.enter_context(role)

        results = given.json or Path(stack.enter_context(tempfile.TemporaryDirectory()), "results.json")
        targets = []
        # One at a time, since each process times its own steps as it starts.
        for label, flag in RUNS.items():
            verifier = start("verifier", given.model, core=cores[0])
            drafter = start("drafter", given.draft, flag, core=cores[-1])
            router = start(
                "router", given.model, f"--verifier={verifier}", f"--drafter={drafter}", core=cores[-1]
            )
            targets.append(f"{label}={router}")
        bench(
            targets,
            given.prompts,
            given.suite,
            given.limit,
            speculation=[Speculation.auto],
            json_file=results,
        )
        if any(one.same_text != one.compared for one in summarize(read_runs(results))):
            sys.exit("working ahead changed the text")


if __name__ == "__main__":
    main()
