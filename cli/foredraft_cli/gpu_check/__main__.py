"""Checks the cuda back end on this machine's first GPU, measures it, and writes one JSON report."""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

_REPORT_VERSION = 1
_PACKAGES = {"torch": "torch", "triton": "triton", "transformers": "transformers", "grpc": "grpcio"}
# The most valuable first. Each is a module of this package.
PARTS = (
    "kernels",
    "invariance",
    "graphs",
    "speculation",
    "experts",
    "hybrids",
    "step",
    "loop",
    "tiles",
    "links",
)
_PART_SECONDS = 480
_LOG_CHARACTERS = 2000


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("gpu-check", description=__doc__)
    parser.add_argument("--interpret", action="store_true", help="run at toy sizes on the CPU, with no GPU")
    parser.add_argument("--only", action="append", choices=PARTS, help="run only this part; repeatable")
    parser.add_argument("--report", type=Path, default=Path("gpu-check.json"), help="default: %(default)s")
    parser.add_argument(
        "--timeout", type=float, default=_PART_SECONDS, help="seconds for each part; default: %(default)s"
    )
    options = parser.parse_args(arguments)
    if not options.timeout > 0:
        parser.error("--timeout must be positive")
    return options


def run_part(name: str, environment: dict[str, str], seconds: float) -> dict[str, Any]:
    """In a process of its own, since a fault in one kernel spoils CUDA for the whole process."""
    started = time.monotonic()
    with tempfile.NamedTemporaryFile() as findings, tempfile.TemporaryFile() as log:
        command = [sys.executable, "-P", "-m", f"{__package__}.part", name, findings.name]
        child = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            problem = f"its process ended with status {code}" if (code := child.wait(seconds)) else ""
        except subprocess.TimeoutExpired:
            problem = f"it did not end within {seconds:g} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        checks = [json.loads(line) for line in findings if line.endswith(b"\n")]
        if problem:
            log.seek(0)
            output = log.read().decode(errors="replace")[-_LOG_CHARACTERS:]
            checks.append({"name": name, "ok": False, "detail": problem, "output": output})
    passed = all(check["ok"] for check in checks)
    return {"name": name, "ok": passed, "seconds": round(time.monotonic() - started, 1), "checks": checks}


def _show(part: dict[str, Any]) -> None:
    print(f"{'ok' if part['ok'] else 'FAILED':8}{part['name']} ({part['seconds']:.0f} s)")
    for check in part["checks"]:
        print(f"  {'ok' if check['ok'] else 'FAILED':8}{check['name']}: {check['detail']}", flush=True)


def main(arguments: list[str]) -> int | str:
    options = _parse(arguments)
    if missing := [package for module, package in _PACKAGES.items() if not importlib.util.find_spec(module)]:
        return f"error: {sys.executable} lacks {', '.join(missing)}. Set PYTHON to choose another Python"
    environment = os.environ | {"TRITON_INTERPRET": str(int(options.interpret)), "HF_HUB_OFFLINE": "1"}
    machine = run_part("machine", environment, options.timeout)
    if not machine["ok"]:
        failure = machine["checks"][-1]
        if "output" in failure:
            return f"{failure['output']}error: cannot look for a GPU: {failure['detail']}"
        return f"error: {failure['detail']}. --interpret runs the check without a GPU"
    print(machine["checks"][0]["detail"], flush=True)
    parts: list[dict[str, Any]] = []
    report = {
        "version": _REPORT_VERSION,
        "ok": False,
        "machine": machine["checks"][0]["figures"],
        "parts": parts,
    }
    names = [name for name in PARTS if not options.only or name in options.only]
    while True:
        # Before and after every part, so a bad path shows at once and an interrupted run leaves a report.
        try:
            options.report.write_text(json.dumps(report, indent=1) + "\n")
        except OSError as error:
            return f"error: cannot write {options.report}: {error.strerror}"
        if len(parts) == len(names):
            break
        parts.append(run_part(names[len(parts)], environment, options.timeout))
        _show(parts[-1])
        report["ok"] = len(parts) == len(names) and all(part["ok"] for part in parts)
    print(f"{'passed' if report['ok'] else 'FAILED'}; the report is in {options.report}")
    return 0 if report["ok"] else 1


if __name__ == "__main__":
    # As an exit, so that the part under way is ended too.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda caught, _: sys.exit(128 + caught))
    sys.exit(main(sys.argv[1:]))
