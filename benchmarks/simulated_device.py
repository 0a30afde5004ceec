"""Measures how well the host keeps a simulated GPU fed, through a real router. Its figures are simulated.

A step takes the longer of 6 ms and 0.03 ms a row. A drafter takes 1 ms a level and is right 70% of the time.
"""

import argparse
import asyncio
import itertools
import os
import re
import statistics
import tempfile
import time
import urllib.request
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import uvloop
from host_overhead import load, save_model
from local_cluster import running
from simulated_roles import ACCURACY, BUSY_FILE, LEVEL_SECONDS, STEP_SECONDS

from foredraft_cli.display import print_table

ROLES = str(Path(__file__).with_name("simulated_roles.py"))
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1, "frequency_penalty": 0.2}
_ITEM = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 20}, "size": {"enum": [1, 2]}},
}
_ITEMS = {"type": "array", "items": _ITEM | {"required": ["name", "size"], "additionalProperties": False}}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "items", "schema": _ITEMS | {"minItems": 12}}}
CASES: dict[str, tuple[int, dict[str, Any]]] = {
    "1": (1, {}),
    "1, off": (1, {"speculation": "off"}),
    "64": (64, {}),
    "64, off": (64, {"speculation": "off"}),
    "64, sampled": (64, SAMPLED),
    "64, schemas": (64, {"response_format": SCHEMA, "ignore_eos": False}),
    "256": (256, {}),
}
RAMP_SECONDS = 1.5
RUNS = 3


def ideal_speed() -> float:
    """The tokens a second of one stream with no host time, under the best policy.

    The drafter extends its chain during each step. If the step accepts its whole draft and the next guess
    too, the rest is the next draft. Otherwise there is none. Either can be extended by waiting.
    """
    left = round(STEP_SECONDS / LEVEL_SECONDS) - 1

    def speed(levels_after_miss: int, levels_after_hit: int) -> float:
        waits = np.array([levels_after_miss, levels_after_hit])
        hits = ACCURACY ** (waits + np.array([0, left]) + 1)
        shares = np.array([1 - hits[1], hits[0]])
        return float(
            shares @ ((1 - hits) / (1 - ACCURACY)) / (shares @ (STEP_SECONDS + waits * LEVEL_SECONDS))
        )

    return max(itertools.starmap(speed, itertools.product(range(8), repeat=2)))


async def measure(url: str, metrics: str, busy: Any, case: str, seconds: float) -> tuple[float, float]:
    """Returns the device's busy share and the tokens a second, while all streams are running."""

    def read() -> Any:
        with urllib.request.urlopen(f"{metrics}/metrics", timeout=30) as page:
            (tokens,) = re.findall(r"^foredraft_generated_tokens_total (\S+)", page.read().decode(), re.M)
        return np.array([time.monotonic(), busy[0], float(tokens)])

    streams, more = CASES[case]
    loading = asyncio.create_task(load(url, streams, RAMP_SECONDS + seconds, more))
    await asyncio.sleep(RAMP_SECONDS)
    before = await asyncio.to_thread(read)
    await asyncio.sleep(seconds)
    elapsed, busy_seconds, tokens = await asyncio.to_thread(read) - before
    await loading
    return busy_seconds / elapsed, tokens / elapsed


def main(cases: list[str], seconds: float) -> None:
    rows = [("STREAMS", "DEVICE BUSY", "TOKENS/s")]
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model, os.environ[BUSY_FILE] = str(save_model(scratch / "model", 0)), str(scratch / "busy")
        busy = np.memmap(scratch / "busy", np.float64, "w+", shape=1)

        def start(role: str, *flags: str) -> list[str]:
            arguments = (role, model, "--port=0", "--http-port=0", *flags)
            script = None if role == "router" else ROLES
            started = running(*arguments, ready=r"listening on (.+)\n", seconds=300, script=script)
            return stack.enter_context(started).split()

        drafter, _ = start("drafter", "--threads=1", "--kv-cache-tokens=200000")
        verifier, metrics = start("verifier", "--threads=1", "--kv-cache-tokens=200000")
        url = start("router", f"--verifier={verifier}", f"--drafter={drafter}")[1]
        for case in cases:
            runs = [uvloop.run(measure(url, metrics, busy, case, seconds)) for _ in range(RUNS)]
            share, speed = map(statistics.median, zip(*runs, strict=True))
            rows.append((case, f"{share:.1%}", f"{speed:,.0f}"))
    print_table(rows)
    print(f"Simulated. With no host time, one stream could reach {ideal_speed():.0f} tokens/s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seconds", type=float, default=4, help="for each run")
    main(**vars(parser.parse_args()))
