"""Checks the products and the embedding with weights of 8 and 4 bits."""

from collections.abc import Iterator

import torch

from foredraft_engine.backends.cuda.checks import layers
from foredraft_engine.backends.cuda.checks.compare import Inputs, require_close
from foredraft_engine.backends.cuda.kernels import layout
from foredraft_engine.backends.cuda.kernels.matmul import Matrix
from foredraft_engine.backends.cuda.kernels.packing import Kind, Unpacked, pack, take_tokens
from foredraft_engine.quantised import Quantised

# The kind, outputs, inputs, group and use. Groups end inside tiles, and the last ones are short.
_CASES: tuple[tuple[Kind, int, int, int, str], ...] = (
    ("int8", 38, 1101, 1101, "biased"),
    ("fp8", 70, 200, 96, "plain"),
    ("int4", 38, 1101, 32, "plain"),
    ("int4", 48, 77, 77, "gated"),
    ("mxfp4", 48, 160, 32, "gated"),
)
_FULL_CASES: tuple[tuple[Kind, int, int, int, str], ...] = (
    ("int8", 4096, 12288, 12288, "plain"),
    ("int8", 6144, 4096, 4096, "gated"),
    ("fp8", 2560, 8192, 128, "plain"),
    ("fp8", 6144, 4096, 4096, "gated"),
    ("int4", 6144, 4096, 128, "biased"),
)
_E4M3_NAN = 0x7F


def random_weight(inputs: Inputs, kind: Kind, outputs: int, width: int, group: int) -> Unpacked:
    """It uses every code but NaN, and keeps the size of the rows that it multiplies."""
    codes, groups = inputs.random_bytes(outputs, width), -(-width // group)
    # In 16 bits, as they are published.
    scales = ((inputs.random_bytes(outputs, groups) / 256 + 0.5) / width**0.5).bfloat16().float()
    if kind == "int4":
        return Unpacked(kind, codes % 16, scales / 8, group, inputs.random_bytes(outputs, groups) % 16)
    if kind == "mxfp4":
        exponents = (inputs.random_bytes(outputs, groups) % 3 - 3.0 - width.bit_length() // 2).float()
        return Unpacked(kind, codes % 16, exponents.exp2(), group)
    if kind == "int8":
        return Unpacked(kind, codes.view(torch.int8), scales / 64, group)
    codes[codes % 128 == _E4M3_NAN] = 0
    return Unpacked(kind, codes.view(torch.float8_e4m3fn), scales / 128, group)


def as_read(weight: Unpacked, device: torch.device) -> torch.Tensor:
    """The floats that a product multiplies by."""
    floats = Quantised(*weight).dequantise().to(device)
    return floats if weight.kind == "int8" else floats.bfloat16().float()


def _pair(inputs: Inputs, weight: Unpacked, bias: torch.Tensor | None = None) -> tuple[Matrix, Matrix]:
    packed, packing = pack(weight, inputs.device)
    return Matrix(packed, bias, packing=packing), Matrix(as_read(weight, inputs.device), bias)


def _matrices(inputs: Inputs) -> Iterator[tuple[Matrix, Matrix]]:
    """Yields each with one of floats that it should equal."""
    for kind, outputs, width, group, use in _CASES + _FULL_CASES * inputs.full_size:
        if use == "gated":
            gates, ups = (
                _pair(inputs, random_weight(inputs, kind, outputs // 2, width, group)) for _ in range(2)
            )
            yield gates[0].gate(ups[0]), gates[1].gate(ups[1])
        else:
            bias = inputs.normal(outputs) if use == "biased" else None
            yield _pair(inputs, random_weight(inputs, kind, outputs, width, group), bias)


def check_products(inputs: Inputs) -> str:
    return layers.compare_products(inputs, _matrices(inputs))


def check_product_invariance(inputs: Inputs) -> str:
    return layers.compare_sizes(inputs, (matrix for matrix, _ in _matrices(inputs)))


def check_embedding(inputs: Inputs) -> str:
    first, tables = 10, 0
    for matrix, exact in _matrices(inputs):
        if matrix.packing and not matrix.gated:
            # Some lie before the table, and some after it.
            tokens = [*inputs.shuffled(first + len(exact.weight))[:30], 0, first + len(exact.weight)]
            plan = torch.zeros(layout.HEADER.value + len(tokens) * layout.RECORD.value, dtype=torch.int32)
            plan[layout.HEADER.value + layout.TOKEN.value :: layout.RECORD.value] = torch.tensor(tokens)
            found = take_tokens(matrix.weight, matrix.packing, plan.to(inputs.device), len(tokens), first)
            whole = torch.nn.functional.pad(exact.weight, (0, 0, first, 1))
            require_close(f"the {matrix.packing.kind} embedding", found, whole[tokens], 0)
            tables += 1
    return f"{tables} tables give their weights exactly"
