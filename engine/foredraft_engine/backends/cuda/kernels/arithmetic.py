"""Arithmetic in bfloat16 that also works under Triton's interpreter, which gets it wrong if left alone."""

import torch
import triton
import triton.language as tl

INTERPRETED: bool = triton.knobs.runtime.interpret
_INTERPRETED = tl.constexpr(INTERPRETED)

# For every launch. Left free, the compiler could fuse a multiply with an add in one variant of a formula and
# not in another, and so round them differently.
STRICT = {"enable_fp_fusion": False}


def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Returns the float32 `total + left @ right` for bfloat16 operands."""
    if _INTERPRETED and left.shape[1] > 64:
        # Tensor cores round at fixed steps, whatever a tile's depth. So must this.
        early, late = tl.split(
            tl.permute(tl.reshape(left, (left.shape[0], 2, left.shape[1] // 2)), (0, 2, 1))
        )
        upper, lower = tl.split(
            tl.permute(tl.reshape(right, (2, right.shape[0] // 2, right.shape[1])), (1, 2, 0))
        )
        total = dot(late, lower, dot(early, upper, total))
    elif _INTERPRETED:
        # In float64, so that the order in which the host's BLAS adds does not show.
        left, right = left.to(tl.float32).to(tl.float64), right.to(tl.float32).to(tl.float64)
        total += tl.dot(left, right, out_dtype=tl.float64).to(tl.float32)
    else:
        total = tl.dot(left, right, total)
    return total


@triton.jit
def to_bfloat16(values: tl.tensor) -> tl.tensor:
    """Rounds float32 to the nearest, ties to even. The interpreter's own cast truncates."""
    if _INTERPRETED:
        bits = values.to(tl.uint32, bitcast=True)
        rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = values.to(tl.bfloat16)
    return rounded


@triton.jit
def widen(steps: tl.tensor) -> tl.tensor:
    """Turns int8 into bfloat16, which holds it exactly."""
    return to_bfloat16(steps.to(tl.float32)) if _INTERPRETED else steps.to(tl.bfloat16)


@triton.jit
def load_float(word: tl.tensor) -> tl.tensor:
    """Reads a float32 from an array of int32."""
    return tl.load(word).to(tl.float32, bitcast=True)
