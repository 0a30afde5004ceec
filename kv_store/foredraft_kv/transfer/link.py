"""One end of a connection for KV blocks: a two-process torch.distributed group."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import nullcontext
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from foredraft_kv.groups import NCCL_CONNECT_SECONDS, Group, gloo_group, nccl_group
from foredraft_kv.limits import NCCL_LINK_BYTES, NCCL_LINK_CTAS
from foredraft_kv.storage import Piece
from foredraft_kv.streams import on_copy_stream

SENDER, RECEIVER = 0, 1
NCCL, GLOO = "nccl", "gloo"
# For each piece.
DEADLINE_SECONDS = 5.0
CONNECT_SECONDS = {GLOO: DEADLINE_SECONDS, NCCL: NCCL_CONNECT_SECONDS}
_POLL_SECONDS = 1e-4


class Link(ABC):
    """Connects in the background, while its owner calls `meet`. Every failure is a RuntimeError."""

    def __init__(self, transport: str) -> None:
        self.transport = transport
        self.closed = False
        # Kept by its owner.
        self.used_at = time.monotonic()

    @abstractmethod
    def meet(self, theirs: Mapping[str, bytes]) -> tuple[dict[str, bytes], bool]:
        """Exchanges rendezvous entries: takes the other end's, returns this end's and whether it is up."""

    @abstractmethod
    def send(self, piece: Piece, transfer_id: int) -> None:
        """The piece must be finished: nothing that is queued on a GPU may still write it."""

    @abstractmethod
    def receive(self, rows: int, row_bytes: int, transfer_id: int) -> Callable[[], Piece]:
        """Starts receiving into a new buffer, and returns a call that waits for it."""

    @abstractmethod
    def close(self) -> None:
        """Does not wait, and may be repeated."""


class LocalLink(Link):
    """An end in this process. Its rendezvous store is in memory, so it opens no port but its transport's."""

    def __init__(self, transport: str, role: int, host: str, device: torch.device) -> None:
        super().__init__(transport)
        self._device = device if transport == NCCL else torch.device("cpu")
        # Of high priority, because that pool of streams has none that steps or copies use.
        self._waiting_stream = None
        if self._device.type == "cuda":
            self._waiting_stream = torch.cuda.Stream(self._device, priority=-1)  # type: ignore[no-untyped-call]
        self._peer = SENDER + RECEIVER - role
        self._store: Any = distributed.HashStore()  # type: ignore[attr-defined]
        self._store.set_timeout(timedelta(seconds=CONNECT_SECONDS[transport]))
        self._group: Future[Group] = Future()
        # Gloo gives up within seconds, and a daemon thread that returns from it during exit aborts Python.
        threading.Thread(
            target=self._connect, args=(self._group, role, host), name="kv link", daemon=transport == NCCL
        ).start()

    def meet(self, theirs: Mapping[str, bytes]) -> tuple[dict[str, bytes], bool]:
        for key, value in theirs.items():
            if not self._store.check([key]):
                self._store.set(key, value)
        # First, so that an end that is up has nothing more to tell.
        is_up = self._group.done() and self._group.result() is not None
        return {key: self._store.get(key) for key in self._store.list_keys()}, is_up

    def send(self, piece: Piece, transfer_id: int) -> None:
        assert isinstance(piece, torch.Tensor)
        # NCCL starts after the work on the current stream, so that must not be the steps'.
        with on_copy_stream(piece.device if piece.is_cuda else self._device):
            data = piece.to(self._device)
            work = self._group.result(0).send([data], self._peer, transfer_id)
        self._finish(work, DEADLINE_SECONDS)

    def receive(self, rows: int, row_bytes: int, transfer_id: int) -> Callable[[], torch.Tensor]:
        with on_copy_stream(self._device):
            staging = torch.empty(rows, row_bytes, dtype=torch.uint8, device=self._device)
            work = self._group.result(0).recv([staging], self._peer, transfer_id)

        def wait() -> torch.Tensor:
            self._finish(work, DEADLINE_SECONDS)
            return staging

        return wait

    def close(self) -> None:
        """Gloo's connection closes with the last reference to its group, which wakes the other end."""
        closed: Future[Group] = Future()
        closed.set_exception(RuntimeError("the link is closed"))
        group, self._group, self.closed = self._group, closed, True
        if self.transport == NCCL:
            group.add_done_callback(lambda made: None if made.exception() else _abort(made.result()))

    def _finish(self, work: Any, seconds: float) -> None:
        if self.transport == NCCL:
            # NCCL's wait makes the current stream wait too, so a frozen peer would stop all other copies.
            deadline = time.monotonic() + seconds
            while not work.is_completed():
                if time.monotonic() > deadline:
                    raise RuntimeError(f"the peer did not take part within {seconds:g} s")
                time.sleep(_POLL_SECONDS)
        # After an error the work counts as completed while its kernel still spins, so hold up no copies.
        with torch.cuda.stream(self._waiting_stream) if self._waiting_stream else nullcontext():
            work.wait(timedelta(seconds=seconds))
        if self.closed:
            # NCCL reports aborted work as done.
            raise RuntimeError("the link was closed during a transfer")

    def _connect(self, group: Future[Group], role: int, host: str) -> None:
        try:
            if self.transport == NCCL:
                group.set_result(self._connect_nccl(role, host))
            else:
                group.set_result(gloo_group(self._store, role, 2, host, timedelta(seconds=DEADLINE_SECONDS)))
        except Exception as error:  # Torch raises several kinds.
            group.set_exception(RuntimeError(f"the {self.transport} link did not come up: {error}"))

    def _connect_nccl(self, role: int, host: str) -> Group:
        with torch.cuda.device(self._device), on_copy_stream(self._device):
            # Another process may have taken what was reserved, and a step needs the rest more.
            if torch.cuda.mem_get_info()[0] < 2 * NCCL_LINK_BYTES:
                raise RuntimeError(f"{self._device} has too little free memory")
            group = nccl_group(self._store, role, 2, host, link_ctas=NCCL_LINK_CTAS)
            # NCCL meets its peer at the first transfer, which must happen while entries are being swapped.
            hello = [torch.zeros(1, dtype=torch.uint8, device=self._device)]
            try:
                work = (group.send if role == SENDER else group.recv)(hello, self._peer, 0)
                self._finish(work, CONNECT_SECONDS[NCCL])
            except RuntimeError:
                _abort(group)
                raise
        return group


def _abort(group: Group) -> None:
    """Frees the group's buffers, and ends a kernel that waits for the peer. It can hang on a dead one."""
    threading.Thread(target=group.abort, name="kv link abort", daemon=True).start()
