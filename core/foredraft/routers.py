"""The routers that a client may call. Internal."""

from collections.abc import Sequence


class Routers:
    """A client stays with one router until that one fails it. Threads may share this."""

    def __init__(self, address: str | Sequence[str]) -> None:
        self.addresses = [address] if isinstance(address, str) else list(address)
        if not self.addresses:
            raise ValueError("address must name at least one router")
        self.current = 0

    def leave(self, index: int) -> None:
        if self.current == index:
            self.current = (index + 1) % len(self.addresses)
