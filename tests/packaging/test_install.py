"""Foredraft as users get it: installed away from the checkout."""

import os
import re
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

from support.installs import ROOT, Venv, call
from support.processes import Cluster, Process, is_alive, run, run_json, wait_until


def assert_serves(venv, target, draft):
    installed = {"command": [venv / "bin" / "foredraft"], "cwd": venv}
    where = run(
        "-c", "import foredraft; print(foredraft.__file__)", command=[venv / "bin" / "python"], cwd=venv
    )
    assert Path(where.stdout).is_relative_to(venv)
    with Cluster(target, "--draft", draft, "--draft-tokens=4", **installed) as cluster:
        answer = run_json(
            "generate", "hi", "--address", cluster.address, "--max-tokens=40", "--seed=1", **installed
        )
        assert answer["speculation"]["accepted"] > 5
        done = run("bench", cluster.url, "--suite=chat", "--max-tokens=4", "--chart=chart.svg", **installed)
        assert done.returncode == 0, done.stderr


@pytest.mark.full
@pytest.mark.timeout(900)
def test_a_wheel_built_from_the_source_archive_serves(target, draft, tmp_path):
    call(sys.executable, "-m", "build", ROOT, "--outdir", tmp_path)
    venv = Venv(tmp_path / "venv")
    venv.pip("install", "--no-deps", *tmp_path.glob("*.whl"))
    venv.borrow_dependencies()
    assert_serves(venv.folder, target, draft)


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_an_install_from_a_git_url_brings_all_that_it_needs(target, draft, tmp_path):
    call(sys.executable, "-m", "venv", venv := tmp_path / "venv")
    call(venv / "bin" / "pip", "install", "-q", "torch==2.13.0")
    call(venv / "bin" / "pip", "install", "-q", f"git+{ROOT.as_uri()}")
    assert_serves(venv, target, draft)


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_make_run_in_a_fresh_clone(tmp_path, program):
    call("git", "clone", "-q", ROOT, tmp_path)
    arguments = ("run", "ARGS=--port=0 --http-port=0")
    with Process(*arguments, command=[program("make")], cwd=tmp_path, start_new_session=True) as make:
        address = make.expect(r"on (\S+) \(gRPC\)", 1500)[1]
        assert re.search(r"[1-9]\d* of \d+ drafts accepted.*x, with the same tokens", make.output, re.DOTALL)
        answer = run_json(
            "generate", "What is the capital of France?", "--address", address, "--temperature=0"
        )
        assert "Paris" in answer["text"]
        family = [child.pid for child in psutil.Process(make.popen.pid).children(recursive=True)]
        # The launcher and three roles, and Redis where it is installed.
        assert len(family) == 4 + bool(shutil.which("redis-server"))
        os.killpg(make.popen.pid, signal.SIGINT)
        wait_until(lambda: not any(map(is_alive, family)), 20)
