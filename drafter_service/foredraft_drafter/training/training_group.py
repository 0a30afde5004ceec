"""The processes that `torchrun` started, or this one alone."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
from torch import distributed

from foredraft.errors import SetupError

# One rank may finish generating its completions long before another.
_TIMEOUT = timedelta(hours=2)

Item = TypeVar("Item")


@dataclass(frozen=True)
class TrainingGroup:
    """All members make the same calls in the same order, with tensors on their own `device`."""

    rank: int
    size: int
    device: torch.device

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.size]

    def all_reduce(self, tensors: Iterable[torch.Tensor]) -> None:
        """Replaces each tensor with its sum over the ranks."""
        if self.size > 1:
            for work in [distributed.all_reduce(tensor, async_op=True) for tensor in tensors]:
                work.wait()

    def total(self, *numbers: float) -> list[float]:
        tensor = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        self.all_reduce([tensor])
        return tensor.tolist()

    def broadcast(self, owned: Iterable[tuple[torch.Tensor, int]]) -> None:
        """Takes pairs of a tensor and a rank, and replaces each tensor with that rank's."""
        if self.size > 1:
            for work in [distributed.broadcast(tensor, rank, async_op=True) for tensor, rank in owned]:
                work.wait()

    def from_main(self, number: float) -> float:
        return self.total(number if self.is_main else 0)[0]

    def barrier(self) -> None:
        self.total(0)


def local_rank_and_size() -> tuple[int, int]:
    """The local rank and the local world size."""
    return int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@contextmanager
def join_group(device: torch.device) -> Iterator[TrainingGroup]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield TrainingGroup(0, 1, device)
        return
    try:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_TIMEOUT)
    except (ValueError, RuntimeError) as error:
        raise SetupError(f"WORLD_SIZE is set, but the other processes cannot be joined: {error}") from error
    yield TrainingGroup(distributed.get_rank(), distributed.get_world_size(), device)
    # Not after a failure, when it could wait for the others.
    distributed.destroy_process_group()
