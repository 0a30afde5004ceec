"""How much of a request's KV cache is kept. It needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KvBudget:
    """`statistics` is a file from `foredraft calibrate`. Without one, the first and latest tokens stay."""

    tokens: int
    statistics: str | None = None
