"""Compares a row's bits alone and among others."""

import torch

from foredraft_cli.gpu_check.kernels import kernel_checks
from foredraft_cli.gpu_check.part import Checks
from foredraft_engine.backends.cuda.checks.catalogue import KERNEL_CHECKS


def checks(device: torch.device) -> Checks:
    return kernel_checks(device, (name for name in KERNEL_CHECKS if name.endswith("invariance")))
