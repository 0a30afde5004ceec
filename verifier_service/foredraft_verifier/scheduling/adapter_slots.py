"""Decides which LoRA adapters the model holds, and so which requests may queue for the batch."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from foredraft_verifier.scheduling.request import LoadedAdapter, Request


@dataclass(eq=False)
class _Slot:
    number: int
    adapter: LoadedAdapter | None = None
    # They keep the slot until they end, also while they are queued.
    users: set[Request] = field(default_factory=set)


class AdapterSlots:
    """Interactive before batch, then first come, first served. It works only when a request comes or goes.

    A request that finds no slot closes one to later requests, so that it empties. It need not wait for a
    slot that only batch requests use, or only tenants that have at least two slots more than its own.
    """

    def __init__(self, count: int, load: Callable[[int, object], None]) -> None:
        self.waiting: list[Request] = []
        # Whether `assign` could do anything.
        self.changed = False
        self._load = load
        # The least recently used first.
        self._slots = [_Slot(number) for number in range(1, count + 1)]

    def add(self, request: Request) -> None:
        self.waiting.append(request)
        self.changed = True

    def release(self, request: Request) -> None:
        """Call it for any request with an adapter that leaves, with a slot or without."""
        self.changed = True
        if slot := next((one for one in self._slots if request in one.users), None):
            slot.users.remove(request)
            self._slots = [*(one for one in self._slots if one is not slot), slot]

    def assign(self, withdraw: Callable[[Request], None]) -> Iterator[Request]:
        """Yields each request that gets a slot. `withdraw` must stop one that loses its slot."""
        self.changed = False
        holders = {slot.adapter.digest: slot for slot in self._slots if slot.adapter}
        closed: set[_Slot] = set()
        # The adapters, and the kinds of request, for which no slot was found.
        wanted: set[str] = set()
        refused: set[tuple[bool, str]] = set()
        for request in sorted(self.waiting, key=lambda one: (one.low_priority, one.id)):
            assert request.adapter
            digest, kind = request.adapter.digest, (request.low_priority, request.tenant)
            slot = holders.get(digest)
            if not slot and kind not in refused and (slot := self._vacate(request, withdraw)):
                holders = {name: one for name, one in holders.items() if one is not slot} | {digest: slot}
                closed.discard(slot)
                self._load(slot.number, request.adapter.packed)
                slot.adapter = request.adapter
            if not slot:
                refused.add(kind)
                if digest not in wanted and len(closed) < len(self._slots):
                    closed.add(min((one for one in self._slots if one not in closed), key=_work_left))
                wanted.add(digest)
            elif slot not in closed:
                self.waiting.remove(request)
                slot.users.add(request)
                request.adapter_slot = slot.number
                yield request

    def _vacate(self, newcomer: Request, withdraw: Callable[[Request], None]) -> _Slot | None:
        if free := next((slot for slot in self._slots if not slot.users), None):
            return free
        held = Counter(
            tenant
            for slot in self._slots
            for tenant in {one.tenant for one in slot.users if one.low_priority == newcomer.low_priority}
        )

        def gives_way(user: Request) -> bool:
            if user.low_priority != newcomer.low_priority:
                return user.low_priority
            return held[user.tenant] > held[newcomer.tenant] + 1

        yielding = (slot for slot in self._slots if all(map(gives_way, slot.users)))
        if not (
            slot := min(yielding, key=lambda one: sum(user.computed for user in one.users), default=None)
        ):
            return None
        while slot.users:
            withdraw(user := slot.users.pop())
            self.add(user)
        return slot


def _work_left(slot: _Slot) -> int:
    """It only falls while a slot is closed, so the wait ends even if the choice of slot changes."""
    return sum(user.room for user in slot.users)
