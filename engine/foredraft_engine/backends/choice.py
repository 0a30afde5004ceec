"""Which back end to use, as plain data that another process can be handed. It needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BackendChoice:
    """`name` is `cpu`, `cuda` or `reference`. The rest matters only to some of them."""

    name: str
    threads: int = 1
    kernels: str | None = None
    int8: bool = False
    gpu: int = 0
    exact: bool = True
