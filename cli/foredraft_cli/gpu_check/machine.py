"""Names the device and the versions, or says why there is nothing to check."""

import os
from importlib.metadata import version

import torch

from foredraft_cli.gpu_check.part import Checks, Finding
from foredraft_engine.backends.cuda.device import open_device
from foredraft_engine.backends.driver import require_gpu


def _describe(where: torch.device) -> Finding:
    if where.type == "cuda":
        require_gpu()
    device = open_device(where)
    versions = {"torch": torch.__version__, "cuda": torch.version.cuda}
    versions |= {name: version(name) for name in ("triton", "transformers")}
    detail = ", ".join([device.name, *(f"{name} {one}" for name, one in versions.items() if one)])
    counts = {"gpus": torch.cuda.device_count(), "cores": len(os.sched_getaffinity(0))}
    return Finding(detail, {"device": device.name, "architecture": device.architecture, **counts, **versions})


def checks(device: torch.device) -> Checks:
    return {"machine": lambda: _describe(device)}
