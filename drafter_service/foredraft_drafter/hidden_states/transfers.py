"""Copies between the host and a drafter's device, which wait for nothing that the device is doing."""

from typing import Any

import torch
from numpy.typing import NDArray


def upload(values: NDArray[Any] | torch.Tensor, device: torch.device) -> torch.Tensor:
    tensor = torch.as_tensor(values)
    if tensor.device == device:
        return tensor
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def download(tensor: torch.Tensor) -> torch.Tensor:
    """The result may be read once something that is queued later has been waited for."""
    if tensor.is_cpu:
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
