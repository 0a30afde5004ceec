"""A rank as Ray sees it. Ray starts it and asks whether it lives; no step passes through here."""

import os
import socket
from typing import TYPE_CHECKING

import ray

from foredraft_verifier.ranks.plan import Plan, RankInfo

if TYPE_CHECKING:
    from foredraft_verifier.ranks.rank import Rank


def node_address() -> str:
    return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]


class RankActor:
    """Needs two threads, so that `heartbeat` answers while another method runs."""

    _rank: "Rank"

    def locate(self) -> tuple[str, int]:
        return socket.gethostname(), os.getpid()

    def address(self) -> str:
        return node_address()

    def can_write(self, folder: str) -> bool:
        return os.access(folder, os.W_OK)

    def start(self, plan: Plan, index: int) -> None:
        # Imported late, so that the driver, which imports this module, needs no torch.
        from foredraft_verifier.ranks.rank import Rank

        self._rank = Rank(plan, index, node_address())

    def heartbeat(self) -> tuple[int, int]:
        """Returns how far the loading has come."""
        if not hasattr(self, "_rank"):
            return 0, 1
        self._rank.check()
        return self._rank.progress

    def open_store(self) -> str:
        return self._rank.open_store()

    def join(self, store_address: str, ranks_here: int) -> int:
        return self._rank.join(store_address, ranks_here)

    def load(self, blocks: int) -> RankInfo:
        return self._rank.load(blocks)

    def serve(self) -> None:
        self._rank.serve()
