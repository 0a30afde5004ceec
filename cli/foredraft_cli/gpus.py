"""Shares one machine's GPUs among the processes that `serve` starts."""

import ctypes
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass

from foredraft.errors import SetupError

_VARIABLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class GpuRequirements:
    """Devices are spelt as in the flags. A process that needs none of this machine's GPUs has `cpu`.

    Attributes:
        verifiers: Prefill verifiers included.
        colocated: Whether the draft model runs inside the verifiers.
        sized_caches: Whether --kv-cache-tokens is set, without which a verifier fills its GPU.
    """

    verifiers: int
    tp: int
    device: str
    drafters: int
    draft_device: str
    colocated: bool = False
    sized_caches: bool = False


@dataclass(frozen=True)
class GpuAssignment:
    """The GPUs that a process sees, if not all, and which of those its colocated draft model is to take."""

    gpus: tuple[str, ...] = ()
    draft_device: str | None = None

    @property
    def environment(self) -> dict[str, str]:
        return {_VARIABLE: ",".join(self.gpus)} if self.gpus else {}


def visible_gpus() -> list[str]:
    """The GPUs that torch sees, each as CUDA_VISIBLE_DEVICES would name it."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        # Without a driver, the seconds that torch takes to import are saved.
        return []
    import torch

    count, listed = torch.cuda.device_count(), os.environ.get(_VARIABLE)
    return [name.strip() for name in listed.split(",")][:count] if listed else list(map(str, range(count)))


def _named(device: str, gpus: Sequence[str]) -> str | None:
    if ":" not in device:
        return None
    index = int(device.partition(":")[2])
    if index >= len(gpus):
        raise SetupError(f"there is no {device}: {len(gpus)} GPUs are visible")
    return gpus[index]


def assign_gpus(
    gpus: Sequence[str], demand: GpuRequirements
) -> tuple[list[GpuAssignment], list[GpuAssignment]]:
    """Returns each verifier's GPUs and each drafter's. A process told `cuda:N` keeps the user's numbering."""
    verifiers, drafters = [GpuAssignment()] * demand.verifiers, [GpuAssignment()] * demand.drafters
    if not gpus:
        return verifiers, drafters
    named, draft_gpu = _named(demand.device, gpus), _named(demand.draft_device, gpus)
    taken: list[str] = []
    if named:
        if demand.verifiers > 1 and not demand.sized_caches:
            raise SetupError(
                f"--device {demand.device} names one GPU for {demand.verifiers} verifiers: pass --device "
                "cuda to give each its own, or --kv-cache-tokens to let them share it"
            )
        taken = [named]
    elif demand.device != "cpu":
        needed, tp = demand.verifiers * demand.tp, demand.tp
        if needed > len(gpus):
            raise SetupError(
                f"{demand.verifiers} verifiers at --tp {tp} need {needed} GPUs, and {len(gpus)} are visible "
                f"({','.join(gpus)}): lower --verifiers, --prefill-verifiers or --tp, widen {_VARIABLE}, or "
                "pass --device cpu"
            )
        # The draft model's GPU is the last to be taken.
        taken = sorted(gpus, key=lambda gpu: gpu == draft_gpu)[:needed]
        verifiers = [GpuAssignment(tuple(taken[first : first + tp])) for first in range(0, needed, tp)]
        if demand.colocated and draft_gpu:
            seen = (tuple(dict.fromkeys((*seat.gpus, draft_gpu))) for seat in verifiers)
            verifiers = [GpuAssignment(own, f"cuda:{own.index(draft_gpu)}") for own in seen]
    if demand.draft_device != "cpu" and not draft_gpu:
        free = itertools.cycle([gpu for gpu in gpus if gpu not in taken] or taken[:: demand.tp])
        drafters = [GpuAssignment((next(free),)) for _ in drafters]
    return verifiers, drafters
