"""Compares each kernel with plain torch in float64."""

from collections.abc import Iterable
from functools import partial

import torch

from foredraft_cli.gpu_check.part import Checks, Finding
from foredraft_engine.backends.cuda.checks.catalogue import KERNEL_CHECKS
from foredraft_engine.backends.cuda.checks.compare import Inputs
from foredraft_engine.backends.cuda.device import open_device


def kernel_checks(device: torch.device, names: Iterable[str]) -> Checks:
    def run(name: str) -> Finding:
        with open_device(device).queue():
            return Finding(KERNEL_CHECKS[name](Inputs(device)))

    return {name: partial(run, name) for name in names}


def checks(device: torch.device) -> Checks:
    return kernel_checks(device, (name for name in KERNEL_CHECKS if not name.endswith("invariance")))
