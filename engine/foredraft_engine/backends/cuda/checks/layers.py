"""Checks the matrix product, the norm and the activations."""

from collections.abc import Iterable
from typing import get_args

import torch

from foredraft_engine.backends.cuda.checks.compare import (
    BFLOAT16_ERROR,
    FLOAT32_ERROR,
    Inputs,
    require_close,
    require_same_bits,
)
from foredraft_engine.backends.cuda.kernels.activations import gate
from foredraft_engine.backends.cuda.kernels.matmul import Matrix, library_matmul, matmul
from foredraft_engine.backends.cuda.kernels.rowwise import add_norm, add_parts
from foredraft_engine.layer_specs import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation

# Outputs and inputs. The first is odd in both, and long enough to be split.
_SHAPES = ((70, 1101), (48, 64))
_FULL_SHAPES = ((6144, 4096), (4096, 12288), (2560, 8192))


def _matrices(inputs: Inputs) -> list[Matrix]:
    matrices = []
    for outputs, width in _SHAPES + _FULL_SHAPES * inputs.full_size:
        weight = inputs.normal(outputs, width, dtype=torch.bfloat16) / width**0.5
        matrices += [
            Matrix(weight),
            Matrix(weight, inputs.normal(outputs)),
            Matrix(weight, gated=True, activation="silu"),
        ]
    return matrices


def exact_gate(gates: torch.Tensor, ups: torch.Tensor, activation: Activation) -> torch.Tensor:
    if activation == "swigluoai":
        gates = gates.clamp(max=SWIGLU_LIMIT)
        return gates * (SWIGLU_ALPHA * gates).sigmoid() * (ups.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)
    if activation == "gelu_tanh":
        return torch.nn.functional.gelu(gates, approximate="tanh") * ups
    return (gates.sigmoid() if activation == "sigmoid" else torch.nn.functional.silu(gates)) * ups


def _exact_product(rows: torch.Tensor, matrix: Matrix) -> torch.Tensor:
    product = rows.double() @ matrix.weight.double().T + (0 if matrix.bias is None else matrix.bias)
    return exact_gate(product[:, ::2], product[:, 1::2], matrix.activation) if matrix.activation else product


def _describe(matrix: Matrix) -> str:
    kind = matrix.packing.kind if matrix.packing else "bfloat16"
    return f"the product with {'gated ' * matrix.gated}{kind} weights of shape {matrix.shape}"


def check_products(inputs: Inputs) -> str:
    return compare_products(inputs, ((matrix, matrix) for matrix in _matrices(inputs)))


def check_product_invariance(inputs: Inputs) -> str:
    return compare_sizes(inputs, _matrices(inputs))


def compare_products(inputs: Inputs, pairs: Iterable[tuple[Matrix, Matrix]]) -> str:
    """The kernel multiplies by the first of a pair, and torch by the second."""
    errors = []
    for matrix, floats in pairs:
        for count in (1, 19, 261):
            rows = inputs.normal(count, matrix.shape[1], dtype=torch.bfloat16)
            what, exact = f"{_describe(matrix)} at {count} rows", _exact_product(rows, floats)
            tolerance = BFLOAT16_ERROR if matrix.gated else FLOAT32_ERROR
            errors.append(require_close(what, matmul(rows, matrix).double().sum(0), exact, tolerance))
            if count < 20 and not matrix.packing:
                require_close(
                    f"{what}, by cuBLAS,", library_matmul(rows, matrix)[0], exact, 2 * BFLOAT16_ERROR
                )
    return f"{len(errors)} cases, off by {max(errors):.1e} at most"


def compare_sizes(inputs: Inputs, matrices: Iterable[Matrix]) -> str:
    counts = (1, 16, 17, 65, 257) + (2, 64, 128, 256, 1000) * inputs.full_size
    for matrix in matrices:
        rows = inputs.normal(max(counts) + 3, matrix.shape[1], dtype=torch.bfloat16)

        def last_rows(count: int, rows: torch.Tensor = rows, matrix: Matrix = matrix) -> torch.Tensor:
            # With the kernel that adds the parts in a step, but over few enough rows for the interpreter.
            parts = matmul(rows[-count:].clone(), matrix)
            return add_parts(parts if inputs.full_size else parts[:, -2:].contiguous())

        together = last_rows(len(rows))
        for count in counts:
            apart = last_rows(count)
            what = f"{_describe(matrix)}, at {count} rows and at {len(rows)}"
            require_same_bits(what, apart, together[-len(apart) :])
    return f"the same bits at {len(counts) + 1} sizes of step"


def check_activations(inputs: Inputs) -> str:
    # Wide enough to reach the clamps, and where the exponentials would overflow.
    gates, ups = (
        inputs.normal(count, 3, 1100) * torch.tensor([[0.5], [5], [50]], device=inputs.device)
        for count in (2, 1)
    )
    summed = gates.double().sum(0)
    errors = [
        require_close(
            name, gate(gates, ups, name)[0], exact_gate(summed, ups[0].double(), name), BFLOAT16_ERROR
        )
        for name in get_args(Activation)
    ]
    single = gate(gates[..., :1].contiguous(), ups, "silu")[0]
    require_close("a single gate", single, exact_gate(summed[:, :1], ups[0].double(), "silu"), BFLOAT16_ERROR)
    capped = add_parts(gates.narrow(2, 3, 1000), factor=0.5, cap=30.0)
    require_close("the cap on logits", capped, 30 * (summed[:, 3:1003] / 60).tanh(), FLOAT32_ERROR)
    return f"{len(errors)} activations and the cap on logits, off by {max(errors):.1e} at most"


def check_norm(inputs: Inputs) -> str:
    errors = []
    for count, width, has_residual in ((1, 54, False), (3, 4096, True), (8, 2049, True)):
        parts, weight = inputs.normal(count, 3, width), inputs.normal(width)
        residual = inputs.normal(3, width) if has_residual else None
        summed, normed = add_norm(parts, residual, weight, 0.1)
        exact = parts.double().sum(0) + (0 if residual is None else residual)
        require_close(f"the residual of width {width}", summed, exact, FLOAT32_ERROR)
        exact = torch.nn.functional.rms_norm(exact, (width,), weight.double(), 0.1)
        errors.append(require_close(f"the norm of width {width}", normed, exact, BFLOAT16_ERROR))

        last = add_parts(parts)[-1:].clone().unsqueeze(0)
        alone = add_norm(last, None if residual is None else residual[-1:].clone(), weight, 0.1)
        for single, whole in zip(alone, (summed, normed), strict=True):
            require_same_bits(f"the norm of width {width}, alone and in a batch", single, whole[-1:])
    return f"{len(errors)} cases, off by {max(errors):.1e} at most"
