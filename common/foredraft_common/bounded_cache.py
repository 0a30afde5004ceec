"""A least-recently-used cache whose entries differ in cost."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class BoundedCache(Generic[_Value]):
    """Keeps entries up to a total cost, and always the newest. It has no lock."""

    def __init__(self, budget: float) -> None:
        self._left = budget
        self._entries: OrderedDict[Hashable, tuple[_Value, float]] = OrderedDict()

    def get(self, key: Hashable) -> _Value | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: Hashable, value: _Value, cost: float) -> None:
        if key in self._entries:
            self._left += self._entries.pop(key)[1]
        while self._entries and self._left < cost:
            self._left += self._entries.popitem(last=False)[1][1]
        self._entries[key] = value, cost
        self._left -= cost
