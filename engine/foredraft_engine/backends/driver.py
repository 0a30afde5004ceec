"""Says why torch cannot use a GPU. It only warns of that itself, and then runs on the CPU."""

import os
from pathlib import Path

import torch

from foredraft.errors import SetupError

# The oldest NVIDIA driver that runs each major version of CUDA.
_OLDEST_DRIVERS = {"12": 525, "13": 580}
_DEVICES = Path("/dev")


def require_gpu(device: str = "cuda") -> None:
    if torch.cuda.is_available():
        return
    # torch counts through NVML, which finds the GPUs that CUDA cannot start on too.
    if not torch.cuda.device_count():
        raise SetupError(f"cannot run on {device}: torch {torch.__version__} sees no CUDA device")
    cuda = str(torch.version.cuda)
    oldest = _OLDEST_DRIVERS.get(cuda.partition(".")[0])
    driver = f"NVIDIA's driver {oldest} or later" if oldest else "a driver as new"
    raise SetupError(
        f"torch {torch.__version__} finds a GPU but cannot start CUDA {cuda} on it, which needs {driver}: "
        "check the driver with nvidia-smi, install a build of torch for an older CUDA, or pass --device cpu",
        reason="GPU_UNUSABLE",
    )


def has_gpu() -> bool:
    """A GPU that cannot be used is an error, since nobody who has one means to serve from the CPU unasked."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not (torch.version.cuda or torch.cuda.device_count() or hidden) and any(_DEVICES.glob("nvidia[0-9]*")):
        raise SetupError(
            f"this machine has a GPU, and torch {torch.__version__} was built without CUDA: install a build "
            "with it, or pass --device cpu",
            reason="GPU_UNUSABLE",
        )
    if not torch.cuda.device_count():
        return False
    require_gpu()
    return True
