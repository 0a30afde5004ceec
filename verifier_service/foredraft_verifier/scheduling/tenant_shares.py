"""How much of a verifier each tenant uses, as in dominant resource fairness (Ghodsi et al., 2011)."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property

from foredraft_verifier.scheduling.request import Request


class TenantShares:
    """A tenant's share is that of the batch's slots or of the KV blocks, whichever is larger."""

    def __init__(
        self, running: Iterable[Request], slots: int, blocks: int, blocks_of: Callable[[Request], int]
    ) -> None:
        self._running = list(running)
        self._slots, self._blocks, self._blocks_of = slots, blocks, blocks_of

    @cached_property
    def _held(self) -> tuple[Counter[str], Counter[str]]:
        """Counted on demand, since one tenant alone seldom needs it."""
        blocks: Counter[str] = Counter()
        for request in self._running:
            blocks[request.tenant] += self._blocks_of(request)
        return Counter([request.tenant for request in self._running]), blocks

    def of(self, request: Request, change: int = 0) -> float:
        """The share of the request's tenant. With a `change` of 1 or -1, once it has joined or left."""
        slots_held, blocks_held = self._held
        slots = slots_held[request.tenant] + change
        blocks = blocks_held[request.tenant] + change * self._blocks_of(request)
        return max(slots / self._slots, blocks / self._blocks)


def share_rows(wanted: Mapping[Request, int], spare: int) -> dict[Request, int]:
    """Interactive requests come first. Tenants get equal parts, and within one the earliest comes first."""
    groups: dict[tuple[bool, str], dict[Request, int]] = {}
    for request, count in wanted.items():
        groups.setdefault((request.low_priority, request.tenant), {})[request] = count
    groups_left = Counter(low_priority for low_priority, _ in groups)
    granted = {}
    # The modest ones first, so that what they leave goes to the others.
    for (low_priority, _), group in sorted(
        groups.items(), key=lambda item: (item[0][0], sum(item[1].values()))
    ):
        part = spare // groups_left[low_priority]
        groups_left[low_priority] -= 1
        for request, count in group.items():
            granted[request] = rows = min(count, part)
            part, spare = part - rows, spare - rows
    return granted
