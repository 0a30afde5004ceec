"""Where the kernels find experts: all on the device, or some in a cache and the rest in host memory."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from foredraft_engine.backends.cuda.device import Action, Device
from foredraft_engine.backends.cuda.kernels.experts import Resident
from foredraft_engine.backends.cuda.kernels.matmul import Matrix
from foredraft_engine.backends.cuda.kernels.offload import Books, admit, copy_experts
from foredraft_engine.backends.cuda.weights import Experts
from foredraft_engine.backends.interface import ExpertCounts, Forward


def count_slots(counts: Sequence[int], share: float) -> int:
    """For layers of so many experts. One step may need all of a layer's at once."""
    return max(round(share * sum(counts)), *counts)


class ExpertStore:
    """This one has every expert on the device."""

    def __init__(self, device: Device, layers: Sequence[Experts]) -> None:
        most = max((layer.spec.count for layer in layers), default=0)
        self._own_slots = torch.arange(most, dtype=torch.int32, device=device.where)

    def fetch(self, layer: Experts, tally: torch.Tensor) -> Resident:
        """The tallied experts are there for the work queued next, until the next call."""
        return Resident(layer.records, self._own_slots)

    def fetch_ahead(self, layer: Experts, tally: torch.Tensor) -> None:
        """Begins to load the experts that the next call of `fetch` is expected to want."""

    def settle(self) -> None:
        """Ends any fetching ahead. A step must do so before it ends."""

    def report(self) -> None:
        """Lets `counts` see the steps queued so far, once they have run."""

    def counts(self) -> ExpertCounts:
        return ExpertCounts()


class ExpertCache(ExpertStore):
    """One pool of equal slots for all layers. The least recently used expert leaves first."""

    def __init__(self, device: Device, layers: Sequence[Experts], share: float) -> None:
        counts = [layer.spec.count for layer in layers]
        slots, size = count_slots(counts, share), max(layer.form.size for layer in layers)
        self._device = device
        self._firsts = dict(zip(layers, itertools.accumulate(counts, initial=0), strict=False))
        self.pool = torch.empty(slots, size, dtype=torch.uint8, device=device.where)
        self.books = Books.empty(sum(counts), slots, device.where)
        self._reported = device.stage(torch.zeros(len(ExpertCounts._fields), dtype=torch.int64))
        self._join: Action | None = None

    def fetch(self, layer: Experts, tally: torch.Tensor) -> Resident:
        first, count = self._firsts[layer], layer.spec.count
        self.settle()
        admit(self.books, tally, first, count, guess=False)
        copy_experts(self.books, layer.records, self.pool, first)
        return Resident(self.pool, self.books.slots.narrow(0, first, count))

    def fetch_ahead(self, layer: Experts, tally: torch.Tensor) -> None:
        first = self._firsts[layer]
        admit(self.books, tally, first, layer.spec.count, guess=True)
        self._join = self._device.fork(lambda: copy_experts(self.books, layer.records, self.pool, first))

    def settle(self) -> None:
        if self._join:
            # From here on the link is better spent on what is known to be needed.
            self.books.stop.fill_(1)
            self._join()
            self._join = None

    def report(self) -> None:
        self._reported.copy_(self.books.totals.narrow(0, 0, len(self._reported)), non_blocking=True)

    def counts(self) -> ExpertCounts:
        return ExpertCounts(*self._reported.tolist())


class _Survey:
    """Operations that do nothing but note a model's mixtures."""

    def __init__(self) -> None:
        self.found: dict[Experts, None] = {}

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *arguments, **keywords: self

    def experts(self, rows: object, logits: object, experts: Experts, ahead: object = None) -> object:
        self.found[experts] = None
        return self


def open_store(device: Device, forward: Forward[Matrix], share: float) -> ExpertStore:
    """For the model's own experts: its back end may have loaded those of others too."""
    survey: Any = _Survey()
    forward(survey)
    layers = list(survey.found)
    return ExpertCache(device, layers, share) if layers and share < 1 else ExpertStore(device, layers)
