"""The rule by which routers and verifiers share their queues between tenants."""

from collections import Counter


def has_room(held: Counter[str], tenant: str, more: int, limit: float) -> bool:
    """A tenant may use whatever is free, and its equal part of the limit even when nothing is.

    So the total can exceed the limit, until those with more than their part have been refused for a while.
    """
    others = sum(1 for name, count in held.items() if count and name != tenant)
    return held.total() + more - 1 < limit or held[tenant] + more - 1 < limit // (others + 1)
