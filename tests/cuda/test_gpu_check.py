"""`scripts/gpu-check`, where there is no GPU."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from packaging.requirements import Requirement

from foredraft_cli.doctor.random_model import RandomTensors
from foredraft_cli.gpu_check.__main__ import PARTS, run_part
from foredraft_engine.backends.reference.backend import ReferenceBackend
from support.fake_gpu import fake_gpu

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """A checkout with nothing built, and a Python that has the four packages and what they require."""
    folder, wanted, linked = (
        tmp_path_factory.mktemp("bare"),
        ["torch", "triton", "transformers", "grpcio"],
        set(),
    )
    unbuilt = shutil.ignore_patterns(".*", "*.so", "__pycache__", "build", "docs", "tests")
    shutil.copytree(ROOT, folder / "checkout", ignore=unbuilt)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True, timeout=60)
    (site,) = folder.glob("venv/lib/*/site-packages")
    while wanted:
        package = importlib.metadata.distribution(wanted.pop())
        if package.name not in linked:
            linked.add(package.name)
            needs = map(Requirement, package.requires or ())
            wanted += [one.name for one in needs if not one.marker or one.marker.evaluate({"extra": ""})]
            for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(package.locate_file(top))
    assert not linked & {"protobuf", "prometheus_client", "llguidance", "ray", "redis"}
    return folder


def gpu_check(bare, tmp_path, *arguments):
    environment = os.environ | {"PYTHON": str(bare / "venv/bin/python"), "CUDA_VISIBLE_DEVICES": ""}
    environment.pop("PYTHONPATH", None)
    command = [bare / "checkout/scripts/gpu-check", *arguments]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=580)
    report = tmp_path / "gpu-check.json"
    return done, json.loads(report.read_text()) if report.exists() else None


@pytest.mark.full
def test_all_of_it_passes_under_the_interpreter_with_only_the_four_packages(bare, tmp_path):
    done, report = gpu_check(bare, tmp_path, "--interpret")
    assert done.returncode == 0, done.stdout + done.stderr
    assert (report["version"], report["ok"], report["machine"]["device"]) == (1, True, "interpreter")
    assert tuple(part["name"] for part in report["parts"]) == PARTS
    assert all(part["checks"] for part in report["parts"])


@pytest.mark.full
def test_it_goes_on_after_a_part_that_crashes_and_the_step_loop_needs_no_other_package(bare, tmp_path):
    broken = bare / "checkout/cli/foredraft_cli/gpu_check/graphs.py"
    source = broken.read_text()
    broken.write_text("import os; print('an illegal address', flush=True); os._exit(3)")
    try:
        done, report = gpu_check(bare, tmp_path, "--interpret", "--only=loop", "--only=graphs")
    finally:
        broken.write_text(source)
    crashed, loop = report["parts"]
    assert (done.returncode, report["ok"], crashed["ok"], loop["ok"]) == (1, False, False, True), done.stdout
    assert "an illegal address" in crashed["checks"][0]["output"]
    assert loop["checks"][1]["figures"]["scripted_drafter"]["tokens_per_turn"] > 1


@pytest.mark.full
def test_without_a_gpu_it_says_so(bare, tmp_path):
    done, report = gpu_check(bare, tmp_path)
    assert (done.returncode, report) == (1, None)
    assert "sees no CUDA device" in done.stderr and len(done.stderr.splitlines()) == 1


def test_a_part_that_hangs_is_ended():
    part = run_part("machine", dict(os.environ), 0.01)
    assert (part["ok"], part["checks"][-1]["detail"]) == (False, "it did not end within 0.01 s")


def test_the_reference_gets_the_gpus_weights_on_the_host():
    with (
        fake_gpu() as gpu,
        mock.patch.object(torch, "Generator"),
        mock.patch.object(torch.Tensor, "normal_", lambda self, **_: self),
    ):
        weight = RandomTensors(gpu.where, ReferenceBackend().device).read("head", 4, 4)
    assert weight.device.type == "cpu"
