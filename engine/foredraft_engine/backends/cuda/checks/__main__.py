"""Runs the kernel checks without the rest of Foredraft, on the first GPU or under the interpreter."""

import sys

import torch

from foredraft_engine.backends.cuda.checks.catalogue import KERNEL_CHECKS
from foredraft_engine.backends.cuda.checks.compare import Inputs, Mismatch
from foredraft_engine.backends.cuda.kernels.arithmetic import INTERPRETED


def main(names: list[str]) -> int | str:
    if unknown := set(names) - KERNEL_CHECKS.keys():
        return f"there is no check {min(unknown)!r}; there are {', '.join(KERNEL_CHECKS)}"
    if not (INTERPRETED or torch.cuda.is_available()):
        return "torch sees no CUDA device; TRITON_INTERPRET=1 runs the checks on the CPU"
    device, failures = torch.device("cpu" if INTERPRETED else "cuda"), 0
    for name in names or KERNEL_CHECKS:
        try:
            print(f"ok      {name}: {KERNEL_CHECKS[name](Inputs(device))}", flush=True)
        except Mismatch as mismatch:
            print(f"failed  {name}: {mismatch}", flush=True)
            failures += 1
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
