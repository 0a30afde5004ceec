"""Makes a pod's ends of links, in its own process or on its ranks."""

import threading
import time
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import torch

from foredraft_kv.groups import gpu_name
from foredraft_kv.limits import MAX_NCCL_LINKS
from foredraft_kv.storage import RankBuffers
from foredraft_kv.transfer.link import CONNECT_SECONDS, NCCL, Link, LocalLink

# A link that has been idle for this long gives way to a new one. Its peer may be long gone.
_IDLE_SECONDS = 2 * CONNECT_SECONDS[NCCL]


@runtime_checkable
class RankStorage(Protocol):
    """A `BlockStorage` that is spread over ranks. Each sends its shard to the same rank of a peer."""

    @property
    def gpus(self) -> Sequence[str]:
        """Each rank's `gpu_name`."""

    def stage_blocks(self, blocks: Sequence[int]) -> RankBuffers:
        """Like `read_blocks`, but the copies stay on the ranks."""

    def open_link(self, transport: str, role: int) -> Link: ...


class Connector:
    """Keeps the links over NCCL within the memory that is reserved for them. Any thread may use it."""

    def __init__(self, host: str, device: torch.device, ranks: RankStorage | None = None) -> None:
        """This process's own ends listen on `host`."""
        self.ranks = ranks
        self.device = device
        self._host = host
        self._lock = threading.Lock()
        self._nccl_links: list[Link] = []

    def gpus(self, *, on_ranks: bool) -> Sequence[str]:
        """The `gpu_name` of each process that a link would end in."""
        return self.ranks.gpus if on_ranks and self.ranks else [gpu_name(self.device)]

    def open(self, transport: str, role: int, *, on_ranks: bool) -> Link:
        """Raises RuntimeError if there is no room for another link over NCCL."""
        with self._lock:
            if transport == NCCL:
                self._make_room()
            link = (
                self.ranks.open_link(transport, role)
                if on_ranks and self.ranks
                else LocalLink(transport, role, self._host, self.device)
            )
            if transport == NCCL:
                self._nccl_links.append(link)
            return link

    def _make_room(self) -> None:
        links = self._nccl_links = [link for link in self._nccl_links if not link.closed]
        if len(links) >= MAX_NCCL_LINKS:
            oldest = min(links, key=lambda link: link.used_at)
            if time.monotonic() - oldest.used_at < _IDLE_SECONDS:
                raise RuntimeError(f"all {MAX_NCCL_LINKS} of the pod's NCCL links are in use")
            oldest.close()
