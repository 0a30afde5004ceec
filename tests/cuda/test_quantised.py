"""Quantised weights and the 8-bit KV cache, in whole models. The kernels have checks of their own."""

import itertools
from dataclasses import replace

import pytest
import torch

from foredraft_engine.backends.cuda.backend import CudaBackend
from foredraft_engine.backends.cuda.checks import quantised
from foredraft_engine.backends.cuda.checks.compare import Inputs
from foredraft_engine.backends.cuda.kernels.basis import change_basis
from foredraft_engine.backends.reference.backend import ReferenceBackend
from foredraft_engine.quantised import Quantised
from foredraft_engine.runner import Runner
from foredraft_engine.step import Segment
from support.logits import error
from support.rig import random_tokens
from support.slots import read_slot
from support.tiny_models import save_model

PREFILL = [Segment(random_tokens(16), [1], 0, 0, 16)]


def random_weight(*arguments):
    return Quantised(*quantised.random_weight(*arguments))


def test_each_setting_has_its_own_identity(device):
    flags = itertools.product([False, True], repeat=3)
    identities = {CudaBackend(device, exact=a, int8=b, kv_int8=c).identity for a, b, c in flags}
    assert len(identities) == 8
    assert CudaBackend(device).identity.endswith(" exact")


@pytest.mark.parametrize("exact", [True, False])
def test_int8_weights_with_a_tied_table_match_the_reference_on_the_same_steps(device, tmp_path, exact):
    folder = save_model(tmp_path, family="qwen2", tie_word_embeddings=True, num_hidden_layers=1)
    logits = Runner(folder, CudaBackend(device, exact=exact, int8=True), 2).forward(PREFILL).cpu()
    same, unrounded = (Runner(folder, ReferenceBackend(int8=on), 2).forward(PREFILL) for on in (True, False))
    assert error(logits, same) < 0.01 < error(logits, unrounded)


@pytest.mark.parametrize(("kind", "group", "bits"), [("int8", 512, 8), ("fp8", 128, 8), ("int4", 128, 4)])
def test_weights_stay_narrow_on_the_device_even_under_int8(device, kind, group, bits):
    weight = random_weight(Inputs(device), kind, 16, 512, group)
    matrix = CudaBackend(device, int8=True).gated_matrix(weight, weight)
    assert matrix.packing.kind == kind
    assert matrix.weight.nbytes + matrix.packing.scales.nbytes == 2 * 16 * (
        512 * bits // 8 + 4 * 512 // group
    )


@pytest.mark.parametrize("up_as", ["floats", "fp8", "int4"])
def test_gate_and_up_may_differ_in_format(device, up_as):
    backend, inputs = CudaBackend(device), Inputs(device)
    gate, rows = random_weight(inputs, "int4", 8, 128, 32), inputs.normal(3, 128)
    up = random_weight(inputs, "fp8" if up_as == "fp8" else "int4", 8, 128, 64)
    matrix = backend.gated_matrix(gate, up.dequantise() if up_as == "floats" else up)
    gates, ups = (rows.cpu() @ one.dequantise().T for one in (gate, up))
    assert error(backend.multiply(rows, matrix).cpu(), torch.nn.functional.silu(gates) * ups) < 0.01


def test_a_group_that_the_kernel_cannot_follow_is_refused(device):
    weight = replace(random_weight(Inputs(device), "int4", 8, 96, 32), group=40)
    with pytest.raises(ValueError, match="cannot have groups of 40"):
        CudaBackend(device).matrix(weight)


@pytest.mark.parametrize("dim", [18, 24, 64])
def test_the_change_of_basis_keeps_dot_products_and_undoes_itself(dim):
    matrix = change_basis(torch.eye(dim))
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(dim))
    torch.testing.assert_close(change_basis(matrix), torch.eye(dim))


def test_one_large_dimension_does_not_drown_the_rest_of_a_key(device, tmp_path):
    def enlarge(model):
        model.model.layers[0].self_attn.k_proj.bias[31::64] = 100

    folder = save_model(tmp_path, family="qwen2", head_dim=64, num_hidden_layers=1, edit=enlarge)
    keys = []
    for backend in (CudaBackend(device, kv_int8=True), ReferenceBackend()):
        runner = Runner(folder, backend, 1)
        runner.forward([Segment([3, 4], [0], 0, 0, 0)])
        keys.append(runner.executable.read_keys(0, [0], 2).cpu()[..., :31])
    # With a step of 100 / 127, this would be 0.23.
    assert (keys[0] - keys[1]).std() < 0.06


def test_an_int8_cache_holds_more_and_stays_close(device, tmp_path):
    folder = save_model(tmp_path, family="qwen3", head_dim=64, num_hidden_layers=1)
    narrow, wide = (Runner(folder, CudaBackend(device, kv_int8=kv_int8), 2) for kv_int8 in (True, False))
    assert 0 < error(narrow.forward(PREFILL).cpu(), wide.forward(PREFILL).cpu()) < 0.02
    assert 0 < error(read_slot(narrow.executable, 20).float(), read_slot(wide.executable, 20).float()) < 0.01
    assert narrow.storage.read_blocks([1]).shape == (1, narrow.storage.block_bytes)
    assert 1.8 * narrow.storage.block_bytes <= wide.storage.block_bytes
