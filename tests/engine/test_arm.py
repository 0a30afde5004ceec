"""The portable kernels, built for 64-bit Arm and run under emulation."""

import subprocess
from pathlib import Path

import numpy as np
import torch

from foredraft_engine.backends.cpu import _native

NATIVE = Path(__file__).parents[2] / "engine" / "native"


def run_here(table, projection, gated):
    device, cache = _native.Device("portable", 1, False), _native.KvCache(1, 3, 1, 32)
    program = _native.Program(device, cache, [0.25] * 16)
    hidden, normed, qkv, out = map(program.add_register, (64, 64, 128, 64))
    program.embed(_native.Matrix(device, table, _native.Format.bfloat16), hidden)
    program.rms_norm(hidden, [1.0] * 64, 1e-5, normed)
    program.matmul(
        normed, _native.Matrix(device, projection, _native.Format.bfloat16), _native.Epilogue.store, qkv
    )
    program.attention(qkv, 0, 2, hidden)
    program.matmul(hidden, _native.Matrix(device, gated, _native.Format.int8), _native.Epilogue.swiglu, out)
    return program.run([_native.Segment(list(range(40)), [], [0, 1, 2], 0, 0, 0)], out).copy()


def test_arm_kernels_agree_with_this_machines_and_are_row_invariant(program, tmp_path):
    sources = [one for one in NATIVE.rglob("*.cpp") if one.name != "bindings.cpp"]
    flags = ["-std=c++20", "-O2", "-ffp-contract=off", "-static", "-pthread", "-DKERNEL_PATH=portable"]
    source, driver = Path(__file__).with_name("kernel_driver.cpp"), tmp_path / "driver"
    compiler, emulator = program("aarch64-linux-gnu-g++"), program("qemu-aarch64")
    subprocess.run([compiler, *flags, "-I", NATIVE, source, *sources, "-o", driver], check=True, timeout=240)

    torch.manual_seed(0)
    weights = [(0.2 * torch.randn(rows, 64)).bfloat16().view(torch.uint16).numpy() for rows in (40, 128, 128)]
    given = b"".join(one.tobytes() for one in weights)
    outputs = {
        subprocess.check_output([emulator, driver, str(chunk)], input=given, timeout=60)
        for chunk in (1, 15, 40)
    }
    assert len(outputs) == 1
    theirs, ours = np.frombuffer(outputs.pop(), np.float32).reshape(40, 64), run_here(*weights)
    assert np.linalg.norm(theirs - ours) < 0.002 * np.linalg.norm(ours)
