"""The ways in which a gate scales a value. `layer_specs` has the formulas."""

import torch
import triton
import triton.language as tl

from foredraft_engine.backends.cuda.kernels.arithmetic import STRICT, to_bfloat16
from foredraft_engine.backends.cuda.kernels.rowwise import load_sum
from foredraft_engine.layer_specs import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation

_ALPHA, _LIMIT = tl.constexpr(SWIGLU_ALPHA), tl.constexpr(SWIGLU_LIMIT)
_BLOCK = 1024


@triton.jit
def _activate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    logit = gate
    if ACTIVATION == "swigluoai":
        gate, up = tl.minimum(gate, _LIMIT), tl.minimum(tl.maximum(up, -_LIMIT), _LIMIT) + 1
        logit = _ALPHA * gate
    elif ACTIVATION == "gelu_tanh":
        logit = 1.5957691 * (gate + 0.044715 * gate * gate * gate)
    elif ACTIVATION == "sigmoid":
        gate = tl.full(gate.shape, 1, tl.float32)
    return to_bfloat16(gate / (1 + tl.exp(tl.minimum(-logit, 88.0))) * up)


@triton.jit
def activate_pairs(pairs: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Takes float32 whose last dimension is a gate and its value, and returns bfloat16."""
    gate, up = tl.split(pairs)
    return _activate(gate, up, ACTIVATION)


@triton.jit
def _gate_pairs(
    pairs: tl.tensor, out: tl.tensor, width: tl.tensor, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * width + column
    both = tl.load(pairs + 2 * at[:, None] + tl.arange(0, 2)[None, :], (column < width)[:, None], 0)
    tl.store(out + at, activate_pairs(both.to(tl.float32), ACTIVATION), column < width)


def gate_pairs(pairs: torch.Tensor, activation: Activation) -> torch.Tensor:
    """Takes a gated matrix's `[row, output]`, and returns what `matmul` would have made of those sums."""
    count, width = len(pairs), pairs.shape[1] // 2
    out = pairs.new_empty(1, count, width, dtype=torch.bfloat16)
    _gate_pairs[count, triton.cdiv(width, _BLOCK)](pairs, out, width, activation, _BLOCK, **STRICT)
    return out


@triton.jit(do_not_specialize=["gate_parts", "up_parts"])
def _gate(
    gates: tl.tensor,
    ups: tl.tensor,
    out: tl.tensor,
    gate_parts: tl.tensor,
    up_parts: tl.tensor,
    width: tl.tensor,
    ONE_GATE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if ONE_GATE:
        gate = load_sum(gates + row + 0 * column, column < width, 1, gate_parts)
    else:
        gate = load_sum(gates + row * width + column, column < width, width, gate_parts)
    up = load_sum(ups + row * width + column, column < width, width, up_parts)
    tl.store(out + row * width + column, _activate(gate, up, ACTIVATION), column < width)


def gate(gates: torch.Tensor, ups: torch.Tensor, activation: Activation) -> torch.Tensor:
    """Takes parts, and returns one part in bfloat16. A single column of gates serves all."""
    _, count, width = ups.shape
    out = gates.new_empty(1, count, width, dtype=torch.bfloat16)
    _gate[count, triton.cdiv(width, _BLOCK)](
        gates, ups, out, len(gates), len(ups), width, gates.shape[2] == 1, activation, _BLOCK, **STRICT
    )
    return out
