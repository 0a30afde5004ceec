"""The `cpu` back end's mixtures of experts, and the operations on rows around them."""

import pytest
import torch

from foredraft_engine.backends.cpu.backend import CpuBackend, kernel_paths
from foredraft_engine.backends.interface import Expert
from foredraft_engine.backends.reference.backend import ReferenceBackend
from foredraft_engine.config import ModelConfig
from foredraft_engine.layer_specs import ExpertsSpec
from foredraft_engine.quantised import Quantised
from foredraft_engine.step import Segment
from support.logits import error
from support.random_weights import random_weight

every_path = pytest.mark.parametrize("path", kernel_paths())
ROWS = 150


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def random_expert(spec, kind, biased):
    def weight(outputs, inputs):
        if kind != "bfloat16":
            return random_weight(kind, outputs, inputs, inputs if kind == "int8" else 32)
        # Some are too uneven to be aligned, so that a layer has both forms.
        spread = 2.0 ** torch.randint(-20, 1, (outputs, inputs)) if torch.rand(1) < 0.3 else 0.1
        return (torch.randn(outputs, inputs) * spread).bfloat16()

    shapes = [(spec.inner, spec.hidden)] * 2 + [(spec.hidden, spec.inner)]
    biases = tuple(3 * torch.randn(outputs) for outputs, _ in shapes) if biased else None
    return Expert(*(weight(*shape) for shape in shapes), biases)


def compile_on(backend, target, tables, forward):
    """`forward` gets a row of each table for each token."""
    held = [backend.matrix(table.bfloat16()) for table in tables]
    return backend.compile(lambda ops: forward(ops, *map(ops.embed, held)), ModelConfig.read(target), 16)


def mixture(backend, target, spec, experts, rows, logits, scales=None):
    held = backend.experts(spec, experts.__getitem__, scales)
    return compile_on(backend, target, (rows, logits), lambda ops, *both: ops.experts(*both, held))


def run(model, count=ROWS, chunk=ROWS):
    pieces = [piece.tolist() for piece in torch.arange(count).split(chunk)]
    return torch.cat([model.run([Segment(piece, range(16), 0, 0, 0)]).clone() for piece in pieces])


@pytest.mark.parametrize(
    ("kind", "activation", "renormalise", "biased"),
    [
        ("bfloat16", "silu", True, False),
        ("bfloat16", "swigluoai", True, True),
        ("int8", "gelu_tanh", False, True),
        ("fp8", "silu", False, False),
        ("int4", "gelu_tanh", True, False),
        ("mxfp4", "swigluoai", True, True),
    ],
)
@every_path
def test_a_mixture_matches_the_reference_and_is_the_same_in_any_batch(
    target, path, kind, activation, renormalise, biased
):
    spec = ExpertsSpec(7, 3, 300, 75, activation, renormalise)
    experts = [random_expert(spec, kind, biased) for _ in range(spec.count)]
    # Rounded logits tie often, and the first expert gets no row at all.
    logits = (torch.randn(ROWS, spec.count) * 2).round() - 99 * (torch.arange(spec.count) == 0)
    given = target, spec, experts, torch.randn(ROWS, spec.hidden), logits, 0.5 + torch.rand(spec.count)
    alone = run(mixture(CpuBackend(path), *given), chunk=1)
    exact = run(mixture(ReferenceBackend(), *given))
    assert max(map(error, alone, exact)) < (0.003 if path in ("portable", "avx2", "avx512") else 0.04)
    for chunk, threads in ((2, 2), (9, 3), (40, 2), (ROWS, 1)):
        model = mixture(CpuBackend(path, threads, many_streams=chunk == 9), *given)
        assert torch.equal(run(model, chunk=chunk), alone), chunk
    assert model.touched_experts() == [list(range(1, spec.count))]


@pytest.mark.parametrize("broken", [float("nan"), float("inf")])
def test_a_row_with_broken_logits_shows_and_harms_no_other(target, broken):
    spec = ExpertsSpec(5, 2, 40, 20)
    experts = [random_expert(spec, "bfloat16", False) for _ in range(spec.count)]
    rows, logits = torch.randn(9, spec.hidden), torch.randn(9, spec.count)
    sound = run(mixture(CpuBackend(), target, spec, experts, rows, logits), 9)
    logits[8] = broken
    result = run(mixture(CpuBackend(), target, spec, experts, rows, logits), 9)
    assert result[8].isnan().all()
    assert torch.equal(result[:8], sound[:8])


def test_experts_that_the_kernels_would_misread_are_refused():
    spec, wider = ExpertsSpec(2, 1, 40, 20), ExpertsSpec(2, 3, 40, 64)
    experts = [random_expert(one, "bfloat16", False) for one in (spec, wider)]
    with pytest.raises(ValueError, match="widths differ"):
        CpuBackend().experts(spec, experts.__getitem__)
    with pytest.raises(ValueError, match="top_k"):
        CpuBackend().experts(wider, experts.__getitem__)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "swigluoai"])
@every_path
def test_operations_on_rows_match_the_reference(target, path, activation):
    tables = 6 * torch.randn(20, 70), 6 * torch.randn(20, 41)

    def results(backend):
        # fp8 is the one format that rounds no activations.
        head = backend.matrix(Quantised("fp8", torch.eye(41).to(torch.float8_e4m3fn), torch.ones(41, 1), 41))

        def forward(ops, wide, rows):
            gated = ops.gate(ops.columns(wide, 13, 54), rows, activation)
            ops.capture_layer(gated)
            # A norm also sees whatever the padding holds.
            ops.capture_layer(ops.rms_norm(ops.add(ops.scale(gated, 0.3), rows), torch.ones(41), 0))
            return ops.logits(rows, head, 5.0)

        model = compile_on(backend, target, tables, forward)
        return run(model, 20), *model.captured_layers()

    for ours, exact in zip(results(CpuBackend(path)), results(ReferenceBackend()), strict=True):
        torch.testing.assert_close(ours, exact, rtol=1e-5, atol=1e-5)
