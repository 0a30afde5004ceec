import contextlib
import io
import json
import runpy
from pathlib import Path

import pytest

from support.tiny_models import save_model

SCRIPT = str(Path(__file__).parents[2] / "benchmarks" / "gpu_step.py")


def run(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = runpy.run_path(SCRIPT)["main"]([*map(str, arguments), "--json"])
    return status, json.loads(printed.getvalue())


@pytest.mark.full
def test_the_benchmark_reports_the_three_targets_at_a_tiny_shape(device, tmp_path):
    config = save_model(tmp_path, family="qwen3", head_dim=16, num_hidden_layers=1) / "config.json"
    status, report = run("--device", device, "--config", config, "--context=4", "--repeats=1")
    seconds, (share, cost, gain) = report["seconds"], report["targets"]
    # The head, one layer, and the keys and values of four tokens.
    assert report["step_bytes"] == 2 * (64 * (259 + 2 * (64 + 32) + 3 * 112) + 4 * 2 * 32)
    assert share["value"] == pytest.approx(
        report["step_bytes"] / seconds["1 row"] / report["memory_bytes_per_s"]
    )
    assert cost["value"] == pytest.approx(seconds["16 rows"] / seconds["1 row"])
    assert gain["value"] == pytest.approx(seconds["transformers"] / seconds["1 row"])
    assert not share["met"]
    assert status == 1
