"""Measures one request at a time against a running `foredraft serve` on this machine.

Plain decoding, speculation, and speculation at temperature 0.7 take turns on every prompt, and a probe
of the memory's read speed runs in between. It fails unless every answer equals that of plain decoding
at its temperature.

Usage: one_request.py PROMPTS RESULTS [ADDRESS [MODEL]]. MODEL is for a server with a --served-name.
"""

import asyncio
import itertools
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from foredraft import Client, Options
from foredraft_cli.bench.load import Variant, drive
from foredraft_cli.bench.prompts import Prompt, read_prompts
from foredraft_cli.bench.report import show_table
from foredraft_cli.bench.runs import Run, summarize, to_json
from foredraft_cli.bench.targets import connect
from foredraft_cli.flags import ADDRESS
from foredraft_common.model_files import locate

MODES = {
    "plain": Options(speculation="off", temperature=0.0, max_tokens=256, seed=0),
    "speculation": Options(speculation="auto", temperature=0.0, max_tokens=256, seed=0),
    "speculation at 0.7": Options(speculation="auto", temperature=0.7, max_tokens=256, seed=0),
}
PROMPTS_PER_PROBE = 4
UNTIMED_AT_ONCE = 16


async def measure(prompts: Sequence[Prompt], address: str, probe: Path) -> tuple[list[Run], list[float]]:
    speeds, answers = [], itertools.count(1)

    def after_answer() -> None:
        if (done := next(answers)) % (len(MODES) * min(PROMPTS_PER_PROBE, len(prompts))) == 0:
            speeds.append(float(subprocess.check_output([probe], timeout=120)))
            print(f"{done} answers; memory reads at {speeds[-1]} GB/s", file=sys.stderr)

    async with connect(address, None) as target:
        variants = [Variant(Run(label, dict(mode)), target, mode) for label, mode in MODES.items()]
        await drive(variants, prompts, 1, None, after_answer)
    return [variant.run for variant in variants], speeds


async def sample_plainly(prompts: Sequence[Prompt], address: str) -> Run:
    """Only the texts matter, and a batch gives the same ones sooner."""
    mode = MODES["speculation at 0.7"] | {"speculation": "off"}
    run = Run("plain at 0.7", dict(mode))
    async with connect(address, None) as target:
        await drive([Variant(run, target, mode)], prompts, UNTIMED_AT_ONCE, None, lambda: None)
    return run


def check_texts(run: Run, plain: Run) -> bool:
    total = summarize([plain, run])[-1]
    print(f"{run.label}: {total.same_text} of {total.requests} answers equal those of {plain.label}")
    return total.same_text == total.requests


def main(prompts: str, results: str, address: str = ADDRESS, model: str | None = None) -> None:
    chosen = read_prompts(Path(prompts), (), None)
    with tempfile.TemporaryDirectory() as folder:
        probe, source = Path(folder, "probe"), Path(__file__).with_name("read_speed.c")
        subprocess.run(["cc", "-O2", "-march=native", "-fopenmp", source, "-o", probe], check=True)
        runs, speeds = asyncio.run(measure(chosen, address, probe))
    Path(results).write_text(to_json(runs))
    summaries = summarize(runs)
    show_table(summaries)

    with Client(address) as client:
        verifier = next(member for member in client.status().members if member.role == "verifier")
    files = locate(model or verifier.model, weights=True).glob("*.safetensors")
    weights = sum(file.stat().st_size for file in files)
    memory = statistics.mean(speeds)
    print(f"\nMemory reads at {memory:.1f} GB/s (from {min(speeds)} to {max(speeds)}). Plain decoding reads:")
    for one in summaries:
        if one.label == "plain" and one.decode_tokens_per_s:
            speed = one.decode_tokens_per_s * weights / 1e9
            print(f"  {one.suite}: {speed:.1f} GB/s of weights, {speed / memory:.0%}")
    if peak := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{verifier.pid}/status").read_text()):
        print(f"The verifier's memory peaked at {int(peak[1]) * 1024 / 1e9:.2f} GB.")

    plain, greedy, sampled = runs
    same = check_texts(greedy, plain), check_texts(sampled, asyncio.run(sample_plainly(chosen, address)))
    if not all(same):
        sys.exit("a request failed, or speculation changed its text")


if __name__ == "__main__":
    main(*sys.argv[1:])
