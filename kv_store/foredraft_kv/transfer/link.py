"""One end of a two-process torch.distributed group that belongs to no global world."""

import os
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

SENDER, RECEIVER = 0, 1
NCCL, GLOO = "nccl", "gloo"
# For making a link, and for each piece on it.
DEADLINE_SECONDS = 5.0
PIECE_BYTES = 32 << 20
_DEADLINE = timedelta(seconds=DEADLINE_SECONDS)
_POLL_SECONDS = 1e-4


def gpu_name(device: torch.device) -> str:
    """Names a GPU so that no other is alike. Empty where NCCL is no option."""
    usable = device.type == "cuda" and distributed.is_nccl_available()
    return str(torch.cuda.get_device_properties(device).uuid) if usable else ""


def choose_transport(our_gpu: str, their_gpu: str) -> str:
    # NCCL refuses two ranks on one GPU.
    return NCCL if our_gpu and their_gpu and our_gpu != their_gpu else GLOO


class Link:
    """Connects in the background, while its owner swaps `entries` with the other end's.

    Each end has a rendezvous store of its own, in memory, so a link opens no port but its transport's.
    """

    def __init__(self, transport: str, rank: int, host: str, device: torch.device) -> None:
        self.transport = transport
        self.device = device if transport == NCCL else torch.device("cpu")
        self._peer = SENDER + RECEIVER - rank
        self._store: Any = distributed.HashStore()  # type: ignore[attr-defined]
        self._store.set_timeout(_DEADLINE)
        self._group: Future[Any] = Future()
        threading.Thread(
            target=self._connect, args=(self._group, rank, host), name="kv link", daemon=True
        ).start()

    def entries(self) -> dict[str, bytes]:
        return {key: self._store.get(key) for key in self._store.list_keys()}

    def learn(self, entries: Mapping[str, bytes]) -> None:
        for key, value in entries.items():
            if not self._store.check([key]):
                self._store.set(key, value)

    def is_up(self) -> bool:
        """Raises RuntimeError if it never will be."""
        return self._group.done() and self._group.result() is not None

    def send(self, data: torch.Tensor, transfer_id: int) -> None:
        data = data.to(self.device)
        self.finish(self._group.result(0).send([data], self._peer, transfer_id))

    def receive(self, staging: torch.Tensor, transfer_id: int) -> Any:
        """Starts receiving, and returns the work to `finish`."""
        return self._group.result(0).recv([staging], self._peer, transfer_id)

    def finish(self, work: Any) -> None:
        if self.transport == NCCL:
            # NCCL's wait makes the steps' stream wait too, so a frozen peer would stop the model.
            deadline = time.monotonic() + DEADLINE_SECONDS
            while not work.is_completed():
                if time.monotonic() > deadline:
                    raise RuntimeError(f"the peer did not take part within {DEADLINE_SECONDS:g} s")
                time.sleep(_POLL_SECONDS)
        work.wait(_DEADLINE)

    def close(self) -> None:
        """Gloo's connection closes with the last reference to its group, which wakes the other end."""
        group, self._group = self._group, Future()
        self._group.set_exception(RuntimeError("the link is closed"))
        if self.transport == NCCL and group.done() and not group.exception():
            # It can hang on a dead peer.
            threading.Thread(target=group.result().abort, name="kv link abort", daemon=True).start()

    def _connect(self, group: Future[Any], rank: int, host: str) -> None:
        try:
            group.set_result(self._nccl(rank, host) if self.transport == NCCL else self._gloo(rank, host))
        except Exception as error:  # Torch raises several kinds.
            group.set_exception(RuntimeError(f"the {self.transport} link did not come up: {error}"))

    def _gloo(self, rank: int, host: str) -> Any:
        gloo: Any = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=host)]
        options._timeout, options._threads = _DEADLINE, 1
        return gloo(self._store, rank, 2, options)

    def _nccl(self, rank: int, host: str) -> Any:
        # By default a timeout ends the whole process, where only this link should end.
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
        if host in ("localhost", "::1") or host.startswith("127."):
            # Left to itself, NCCL listens on any interface but loopback.
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        nccl: Any = distributed.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = _DEADLINE
        with torch.cuda.device(self.device):
            group = nccl(self._store, rank, 2, options)
            # NCCL meets its peer at the first transfer, which must happen while entries are being swapped.
            hello = [torch.zeros(1, dtype=torch.uint8, device=self.device)]
            try:
                self.finish((group.send if rank == SENDER else group.recv)(hello, self._peer, 0))
            except RuntimeError:
                # Its kernel would spin on the GPU for good.
                threading.Thread(target=group.abort, name="kv link abort", daemon=True).start()
                raise
        return group
