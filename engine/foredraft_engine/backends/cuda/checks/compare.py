"""What the checks share. A check returns what it found, or raises `Mismatch`."""

import torch


class Mismatch(Exception):
    """A kernel gave a wrong result."""


class Inputs:
    """The same random tensors on every device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # The interpreter would take hours over a real model's shapes.
        self.full_size = device.type == "cuda"
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator).to(self.device, dtype)

    def random_bytes(self, *shape: int) -> torch.Tensor:
        """They stay on the host."""
        return torch.randint(256, shape, dtype=torch.uint8, generator=self._generator)

    def shuffled(self, count: int) -> list[int]:
        return torch.randperm(count, generator=self._generator).tolist()


def require_close(what: str, ours: torch.Tensor, exact: torch.Tensor, tolerance: float) -> float:
    """Returns the worst row's error, relative to that row's size."""
    if ours.shape != exact.shape:
        raise Mismatch(f"{what} has shape {tuple(ours.shape)}, not {tuple(exact.shape)}")
    error = float(((ours.double() - exact).norm(dim=-1) / exact.norm(dim=-1).clamp(min=1e-30)).max())
    # Written so that NaN fails.
    if not error <= tolerance:
        raise Mismatch(f"{what} is off by {error:.2g} of its size, and {tolerance:.2g} is allowed")
    return error


def require_same_bits(what: str, first: torch.Tensor, second: torch.Tensor) -> None:
    if not torch.equal(first.contiguous().view(torch.uint8), second.contiguous().view(torch.uint8)):
        raise Mismatch(f"{what}: the bits differ")


# Twice the most that rounding to bfloat16 can change a value.
BFLOAT16_ERROR = 2**-7
FLOAT32_ERROR = 1e-4
