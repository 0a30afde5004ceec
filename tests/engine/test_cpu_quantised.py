"""The `cpu` back end's products with quantised weights."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from foredraft_engine.backends.cpu.backend import CpuBackend, kernel_paths
from foredraft_engine.config import ModelConfig
from foredraft_engine.quantised import quantise_int8
from foredraft_engine.step import Segment
from support.logits import error
from support.random_weights import random_weight

# Kind, inputs and group. Long rows take several blocks, and some end in a short group or a part of a word.
FORMATS = [
    ("int8", 54, 54),
    ("int8", 64, 64),
    ("int8", 1501, 1501),
    ("int8", 2230, 2230),
    ("fp8", 1501, 1501),
    ("fp8", 1501, 128),
    ("fp8", 75, 32),
    ("int4", 54, 128),
    ("int4", 1501, 32),
    ("int4", 1501, 96),
    ("int4", 2816, 128),
    ("int4", 1501, 256),
    ("mxfp4", 54, 32),
    ("mxfp4", 1501, 32),
    ("mxfp4", 2880, 32),
]


def tolerance(path, kind, inputs):
    """Byte products round activations to 8 bits, and the other integer products, AMX's included, to 16."""
    fills_amx = -inputs % 64 < 32
    has_byte_products = path in ("avx512vnni", "avx512bf16") or (path == "amx" and not fills_amx)
    return 0.02 if kind == "int8" and has_byte_products else 5e-4


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(("kind", "inputs", "group"), FORMATS)
@pytest.mark.parametrize("path", kernel_paths())
def test_a_product_matches_the_dequantised_one_and_is_the_same_in_any_batch(path, kind, inputs, group):
    weight, bias, rows = random_weight(kind, 300, inputs, group), torch.randn(300), torch.randn(31, inputs)
    rows[3] = 0
    rows[5:9, 40] = 300

    def product(chunk, threads, many_streams):
        backend = CpuBackend(path, threads, many_streams=many_streams)
        matrix = backend.matrix(weight, bias)
        return torch.cat([backend.multiply(part, matrix) for part in rows.split(chunk)])

    alone, exact = product(1, 1, False), functional.linear(rows, weight.dequantise(), bias)
    assert max(map(error, alone, exact)) < tolerance(path, kind, inputs)
    for settings in ((31, 2, False), (14, 3, True), (9, 1, True), (2, 1, False)):
        assert torch.equal(product(*settings), alone), settings


@pytest.mark.parametrize("path", kernel_paths())
def test_every_fp8_code_is_read_exactly(path):
    weight, backend = random_weight("fp8", 64, 64, 64), CpuBackend(path)
    assert len(weight.values.view(torch.uint8).unique()) == 254
    assert torch.equal(backend.multiply(torch.eye(64), backend.matrix(weight)).T, weight.dequantise())


@pytest.mark.parametrize(("kind", "group"), [("int8", 300), ("fp8", 64), ("int4", 32), ("mxfp4", 32)])
@pytest.mark.parametrize("path", kernel_paths())
def test_quantised_matrices_embed_and_gate_within_a_step(target, path, kind, group):
    backend, config = CpuBackend(path), ModelConfig.read(target)
    table, gate, up = (random_weight(kind, rows, 300, group) for rows in (config.vocab_size, 75, 75))
    exact = table.dequantise()[30:46]
    gated = functional.silu(exact @ gate.dequantise().T) * (exact @ up.dequantise().T)

    def forward(ops):
        rows = ops.embed(backend.matrix(table))
        for other in (up, up.dequantise()):
            ops.capture_layer(ops.gated_linear(rows, backend.gated_matrix(gate, other)))
        return rows

    model = backend.compile(forward, config, 1)
    assert torch.equal(model.run([Segment(list(range(30, 46)), [0], 0, 0, 16)]), exact)
    alike, mixed = model.captured_layers()
    assert error(alike[:, :75], gated) < tolerance(path, kind, 300)
    assert error(mixed[:, :75], gated) < 0.01


@pytest.mark.parametrize("code", [7, 15])
@pytest.mark.parametrize("path", kernel_paths())
def test_the_largest_fp4_values_do_not_overflow(path, code):
    weight, backend = random_weight("mxfp4", 32, 64, 32), CpuBackend(path)
    weight.values.fill_(code)
    assert (
        error(backend.multiply(torch.ones(1, 64), backend.matrix(weight)), weight.dequantise().sum(1)) < 1e-4
    )


def test_int8_quantises_floats_as_every_back_end_does_and_leaves_other_formats():
    floats, int4, rows = torch.randn(150, 64), random_weight("int4", 40, 64, 32), torch.randn(3, 64)
    ours, plain = CpuBackend(int8=True), CpuBackend()
    for given, held in ((floats, quantise_int8(floats)), (int4, int4)):
        assert torch.equal(ours.multiply(rows, ours.matrix(given)), plain.multiply(rows, plain.matrix(held)))
    kept = ours.matrix(floats, quantise=False)
    assert torch.equal(ours.multiply(rows, kept), plain.multiply(rows, plain.matrix(floats)))


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"group": 32}, "a value for each group"),
        ({"group": 48}, "a multiple of 32"),
        ({"zeros": None}, "need zero points"),
        ({"kind": "int8"}, "one scale for each output"),
        ({"kind": "mxfp4"}, "every 32 inputs"),
        ({"kind": "mxfp4", "group": 32, "zeros": None, "scales": torch.full((8, 3), 0.75)}, "powers of two"),
    ],
)
def test_weights_that_the_kernels_would_misread_are_refused(change, problem):
    with pytest.raises(ValueError, match=problem):
        CpuBackend().matrix(replace(random_weight("int4", 8, 96, 64), **change))
