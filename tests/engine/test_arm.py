"""The portable kernels, built for 64-bit Arm and run under emulation."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from foredraft_engine.backends.cpu import _native
from foredraft_engine.backends.cpu.matrices import pack
from foredraft_engine.step import Segment, Step
from support.random_weights import random_weight

NATIVE = Path(__file__).parents[2] / "engine" / "native"


def run_here(weights, kv_int8):
    device = _native.Device("portable", 1, False)
    cache = _native.KvCache(_native.CacheShape(1, 1, 1, 32, 0), _native.CacheShape(), 3, kv_int8)
    table, projection, gated, fp8, int4, mxfp4 = (pack(device, weight, None) for weight in weights)
    program = _native.Program(device, cache)
    hidden, normed, qkv, out = map(program.add_register, (64, 64, 128, 64))
    program.embed(table, hidden)
    program.rms_norm(hidden, [1.0] * 64, 1e-5, normed)
    program.matmul(normed, projection, _native.Epilogue.store, qkv)
    rope = program.add_rope([0.25] * 16, 1)
    program.attention(qkv, _native.AttentionLayer(_native.CacheLayer(False, 0), True, 2, rope, 0.125), hidden)
    program.matmul(hidden, gated, _native.Epilogue.gated, normed)
    program.matmul(normed, fp8, _native.Epilogue.store, out)
    program.matmul(normed, int4, _native.Epilogue.add, out)
    program.matmul(normed, mxfp4, _native.Epilogue.add, out)
    return program.run(Step.of([Segment(range(40), [0, 1, 2], 0, 0, 0)]).words, out).copy()


def to_bytes(weight):
    parts = [weight] if isinstance(weight, torch.Tensor) else [weight.values, weight.scales, weight.zeros]
    return b"".join(part.view(torch.uint8).numpy().tobytes() for part in parts if part is not None)


@pytest.mark.full
def test_arm_kernels_agree_with_this_machines_and_are_row_invariant(program, tmp_path):
    sources = [one for one in NATIVE.rglob("*.cpp") if one.name != "bindings.cpp"]
    flags = ["-std=c++20", "-O2", "-ffp-contract=off", "-static", "-pthread", "-DKERNEL_PATH=portable"]
    source, driver = Path(__file__).with_name("kernel_driver.cpp"), tmp_path / "driver"
    compiler, emulator = program("aarch64-linux-gnu-g++"), program("qemu-aarch64")
    subprocess.run([compiler, *flags, "-I", NATIVE, source, *sources, "-o", driver], check=True, timeout=500)

    torch.manual_seed(0)
    weights = [(0.2 * torch.randn(rows, 64)).bfloat16() for rows in (40, 128)]
    weights += [
        random_weight("int8", 128, 64, 64),
        *(random_weight(kind, 64, 64, 32) for kind in ("fp8", "int4", "mxfp4")),
    ]
    given = b"".join(map(to_bytes, weights))
    for kv_int8 in (0, 1):
        outputs = {
            subprocess.check_output([emulator, driver, str(chunk), str(kv_int8)], input=given, timeout=60)
            for chunk in (1, 15, 40)
        }
        assert len(outputs) == 1
        theirs = np.frombuffer(outputs.pop(), np.float32).reshape(40, 64)
        ours = run_here(weights, bool(kv_int8))
        assert np.linalg.norm(theirs - ours) < 0.002 * np.linalg.norm(ours)
