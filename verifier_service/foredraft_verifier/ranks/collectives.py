"""The exchanges within a step, on NCCL or Gloo alike.

An all-reduce adds in an order that depends on the message's size, so a row's bits would depend on the
other rows. These only move data, and the sums are ours.
"""

import torch

from foredraft_kv.groups import Group

# From here on, the bytes saved by letting each rank add one slice outweigh a second exchange.
_SLICED_FROM_BYTES = 256 << 10


def _add_in_order(parts: torch.Tensor) -> torch.Tensor:
    total = parts[0]
    for part in parts[1:]:
        total += part
    return total


class Collectives:
    """Implements `foredraft_engine.backends.interface.Ranks`."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self.rank: int = group.rank()
        self.size: int = group.size()

    def sum(self, partial: torch.Tensor) -> torch.Tensor:
        return _add_in_order(self.partials(partial))

    def partials(self, partial: torch.Tensor) -> torch.Tensor:
        if self.size <= 2 or partial.nbytes < _SLICED_FROM_BYTES:
            return self._gather(partial)
        count = partial.numel()
        slices = torch.nn.functional.pad(partial.flatten(), (0, -count % self.size)).view(self.size, -1)
        ours = torch.empty_like(slices)
        self._group.alltoall_base(ours, slices, [], []).wait()
        return self._gather(_add_in_order(ours)).flatten()[:count].view(1, *partial.shape)

    def join(self, part: torch.Tensor) -> torch.Tensor:
        return self._gather(part).transpose(0, 1).flatten(1)

    def _gather(self, part: torch.Tensor) -> torch.Tensor:
        parts = part.new_empty(self.size, *part.shape)
        if part.numel():
            self._group._allgather_base(parts.view(-1), part.contiguous().view(-1)).wait()
        return parts
