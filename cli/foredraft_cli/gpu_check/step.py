"""Runs `benchmarks/gpu_step.py`. A missed target is reported and is no failure: they are set for an H100."""

import runpy
from pathlib import Path

import torch

from foredraft_cli.gpu_check.models import shape_for
from foredraft_cli.gpu_check.part import Checks, Finding

_BENCHMARK = Path(__file__).parents[3] / "benchmarks" / "gpu_step.py"


def _measure(device: torch.device) -> Finding:
    context, repeats = (1024, 50) if device.type == "cuda" else (4, 1)
    report = runpy.run_path(str(_BENCHMARK))["measure"](shape_for(device), device, context, repeats)
    times = (f"{name} {seconds * 1e3:.2f} ms" for name, seconds in report["seconds"].items())
    targets = (
        f"{one['name']} {one['value']:.2f} ({one['target']}, {'met' if one['met'] else 'missed'})"
        for one in report["targets"]
    )
    return Finding(f"{', '.join(times)}; {', '.join(targets)}", report)


def checks(device: torch.device) -> Checks:
    return {"gpu_step": lambda: _measure(device)}
