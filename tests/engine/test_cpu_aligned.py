"""bfloat16 weights stay as they are on every path, also on the one that stores them as integers."""

import pytest
import torch

from foredraft_engine.backends.cpu.backend import CpuBackend, kernel_paths
from foredraft_engine.config import ModelConfig
from foredraft_engine.step import Segment
from support.logits import error

every_path = pytest.mark.parametrize("path", kernel_paths())
avx2 = pytest.mark.skipif("avx2" not in kernel_paths(), reason="only the avx2 kernels align weights")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def uneven_weight(outputs, inputs):
    """Outputs of many sizes, with zeros, and with weights too small and too large for their integers."""
    weight = torch.randn(outputs, inputs) * 2.0 ** torch.randint(-12, 4, (outputs, 1))
    weight[::3, 0] *= 1e-9
    weight[1::3, -1] *= 300
    weight[:, 5] = 0
    weight[7] = 0
    return weight.bfloat16()


def embedded(backend, matrix, target):
    model = backend.compile(lambda ops: ops.embed(matrix), ModelConfig.read(target), 8)
    return model.run([Segment(list(range(matrix.outputs)), list(range(8)), 0, 0, 0)]).clone()


@every_path
def test_an_embedding_gives_back_every_weight(path, target):
    backend, weight = CpuBackend(path), uneven_weight(75, 1501)
    weight[9, 100:103] = torch.tensor([float("inf"), 3e38, 1e-40])
    weight[10] *= 2.0**-120
    weight[11] *= 2.0**100
    weight[11, 7] = 1e-30
    matrix = backend.matrix(weight)
    assert matrix.aligned == (path == "avx2")
    assert torch.equal(embedded(backend, matrix, target), weight.float())


@every_path
def test_each_weight_reaches_the_product_however_small_beside_its_neighbours(path):
    backend, weight = CpuBackend(path, 2), uneven_weight(75, 301)
    product = backend.multiply(torch.eye(301), backend.matrix(weight))
    torch.testing.assert_close(product.T, weight.float(), rtol=2e-7, atol=0)


@pytest.mark.parametrize("inputs", [54, 1501, 4100])
@every_path
def test_a_product_is_close_and_the_same_in_any_batch(path, inputs):
    weight, rows = uneven_weight(600, inputs), torch.randn(71, inputs)
    rows[3] = 0
    rows[5:9, 40] = 300
    bias = 1e-3 * torch.randn(600)

    def product(chunk, threads, many_streams):
        backend = CpuBackend(path, threads, many_streams=many_streams)
        matrix = backend.matrix(weight, bias)
        return torch.cat([backend.multiply(part, matrix) for part in rows.split(chunk)])

    alone, exact = product(1, 1, False), rows @ weight.float().T + bias
    assert max(map(error, alone, exact)) < (0.005 if path in ("amx", "avx512bf16") else 0.001)
    for chunk in (2, 3, 4, 5, 8, 9, 16, 17, 19, 71):
        assert torch.equal(product(chunk, 1 + chunk % 3, chunk % 2 == 1), alone), chunk


@avx2
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("filled", [1, 2, 3, 127, 128, 1024])
def test_the_largest_integers_do_not_overflow(filled, sign):
    backend, weight = CpuBackend("avx2"), torch.full((32, 1024), sign * 255 / 128).bfloat16()
    # The smallest weights that the integers can hold leave no room above the others.
    weight[:, -8:] = 129 / 128 / 128
    rows = (torch.arange(1024) < filled).float()[None]
    matrix = backend.matrix(weight)
    assert matrix.aligned
    assert error(backend.multiply(rows, matrix), rows @ weight.float().T) < 0.001


@avx2
def test_strays_far_apart_find_their_inputs(target):
    backend, weight = CpuBackend("avx2"), torch.ones(3, 2000).bfloat16()
    weight[0, 255], weight[2, 511], weight[1, 1999] = 1e-9, 2e-9, 3e9
    matrix = backend.matrix(weight)
    assert matrix.aligned
    assert torch.equal(embedded(backend, matrix, target), weight.float())
    torch.testing.assert_close(backend.multiply(torch.eye(2000), matrix).T, weight.float(), rtol=2e-7, atol=0)


@avx2
def test_weights_of_every_size_are_left_as_floats():
    backend, even = CpuBackend("avx2"), torch.randn(1024, 256)
    spread = even * 2.0 ** torch.randint(-20, 0, even.shape)
    assert backend.gated_matrix(even, even).aligned
    assert not backend.gated_matrix(spread, even).aligned
    assert not backend.gated_matrix(even, spread).aligned


@avx2
def test_a_huge_activation_leaves_its_neighbours_what_15_bits_can_hold():
    backend, weight, rows = CpuBackend("avx2"), torch.randn(64, 1024).bfloat16(), torch.randn(8, 1024)
    weight[:, 40], rows[:, 40] = 0, 1000
    assert error(backend.multiply(rows, backend.matrix(weight)), rows @ weight.float().T) < 0.004


@pytest.mark.parametrize("broken", [float("nan"), float("inf")])
@every_path
def test_a_broken_row_shows_and_harms_no_other(path, broken):
    backend, rows = CpuBackend(path), torch.randn(19, 300)
    matrix = backend.matrix(uneven_weight(40, 300))
    sound = backend.multiply(rows, matrix)
    rows[17, 1] = broken
    product = backend.multiply(rows, matrix)
    assert not product[17].isfinite().any()
    others = torch.arange(19) != 17
    assert torch.equal(product[others], sound[others])
