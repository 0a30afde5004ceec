import json
import os
import subprocess
import threading
import time
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch

from foredraft_cli.doctor import collectives, compute, host
from foredraft_cli.doctor.findings import CheckRunner, Status
from foredraft_engine.backends.cpu.backend import CpuExecutable
from foredraft_engine.backends.cuda.checks import attention, layers
from foredraft_engine.backends.cuda.checks.compare import Inputs, Mismatch
from support.processes import COMMAND, FORKED, run


def doctor(*arguments, command=COMMAND, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "FOREDRAFT_REDIS_URL"}
    return run("doctor", *arguments, command=command, env=inherited | environment)


def statuses(done):
    return {check["name"]: check["status"] for check in json.loads(done.stdout)["checks"]}


@pytest.fixture
def redis_url(program, tmp_path_factory):
    socket = tmp_path_factory.mktemp("redis") / "socket"
    options = ["--port", "0", "--unixsocket", socket, "--save", "", "--dir", socket.parent]
    with subprocess.Popen([program("redis-server"), *options], stdout=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + 20
            while not socket.exists() and time.monotonic() < deadline:
                time.sleep(0.02)
            yield f"unix://{socket}"
        finally:
            server.kill()


@pytest.mark.full
def test_a_machine_without_a_gpu_is_checked_as_it_would_serve():
    done = doctor("--json", CUDA_VISIBLE_DEVICES="")
    found = statuses(done)
    assert done.returncode == 0, done.stdout
    assert json.loads(done.stdout)["ok"]
    assert list(found) == [
        "device",
        "kernels",
        "model",
        "model-int8",
        "speed",
        "collectives",
        "shared-memory",
        "redis",
        "peer",
    ]
    assert found["model"] == found["model-int8"] == found["collectives"] == "ok"
    assert found["kernels"] == found["redis"] == found["peer"] == "skipped"
    assert found["speed"] in ("ok", "warning")


def test_the_interpreter_stands_in_for_a_gpu_and_a_failure_sets_the_exit_status(tmp_path):
    arguments = ["--only=device", "--only=norm", "--only=redis", f"--redis=unix://:secret@{tmp_path}/none"]
    done = doctor(*arguments, command=FORKED, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    device, norm, redis = done.stdout.splitlines()
    assert "cuda interpreter" in device
    assert norm.split()[:2] == ["ok", "norm"]
    assert redis.split()[:3] == ["failed", "redis", "ConnectionError:"]
    assert "secret" not in done.stdout + done.stderr
    assert done.returncode == 1


@pytest.mark.full
def test_an_unknown_check_or_gpu_is_named():
    assert "there is no check 'sped'" in doctor("--only=sped").stderr
    assert "there is no cuda:99" in doctor("--only=device", "--gpu=99").stdout


@pytest.mark.gpu
def test_a_gpu_passes_every_check():
    done = doctor("--json")
    assert done.returncode == 0, done.stdout
    assert statuses(done)["attention-invariance"] == statuses(done)["collectives"] == "ok"


def test_a_check_that_hangs_fails_and_the_rest_are_skipped():
    examiner, release = CheckRunner(0.05), threading.Event()
    hung = examiner.run_check("first", lambda: release.wait(30) and (Status.ok, ""))
    release.set()
    assert (hung.status, examiner.stuck) == (Status.failed, "first")
    assert examiner.run_check("second", lambda: (Status.ok, "")).status == Status.skipped


def test_ranks_that_do_not_answer_in_time_are_ended():
    before = {child.pid for child in psutil.Process().children()}
    status, detail = collectives.check_collectives(0.01)
    assert status == Status.failed
    assert "hung" in detail
    left = [child for child in psutil.Process().children() if child.pid not in before]
    assert all("resource_tracker" in " ".join(child.cmdline()) for child in left)


def test_redis_must_keep_a_value_and_should_evict(redis_url):
    status, detail = host.check_redis(redis_url)
    assert status == Status.warning
    assert "maxmemory" in detail
    with host.redis.Redis.from_url(redis_url) as client:
        assert client.dbsize() == 0
        client.config_set("maxmemory", "100mb", "maxmemory-policy", "allkeys-lru")
    assert host.check_redis(redis_url)[0] == Status.ok


@pytest.mark.parametrize(("free", "status"), [(64 << 20, Status.warning), (2 << 30, Status.ok)])
def test_a_containers_default_shared_memory_is_too_small(tmp_path, free, status):
    with mock.patch("shutil.disk_usage", lambda folder: SimpleNamespace(free=free)):
        assert host.check_shared_memory(tmp_path)[0] == status


def test_the_model_check_notices_one_bit():
    run_exactly = CpuExecutable.run

    def run_one_row_differently(self, segments):
        logits = run_exactly(self, segments)
        return torch.nextafter(logits, logits + 1) if len(logits) == 1 else logits

    with (
        mock.patch.object(torch.cuda, "is_available", lambda: False),
        mock.patch.object(CpuExecutable, "run", run_one_row_differently),
    ):
        assert compute.Machine(None).check_model() == (Status.failed, mock.ANY)


def test_the_kernel_checks_notice_a_wrong_kernel(device):
    attend, add_norm = attention.attend, layers.add_norm

    def window_too_wide(queries, cache, plan, parts, window, *rest):
        return attend(queries, cache, plan, parts, window and window + 1, *rest)

    with (
        mock.patch.object(attention, "attend", window_too_wide),
        pytest.raises(Mismatch, match="window of 70"),
    ):
        attention.check_attention(Inputs(device))

    def parts_reversed(parts, *rest):
        return add_norm(parts.flip(0), *rest)

    with mock.patch.object(layers, "add_norm", parts_reversed), pytest.raises(Mismatch, match="bits differ"):
        layers.check_norm(Inputs(device))
