"""Moves bytes over a KV transfer link to another process, and outlives a peer that stops answering or dies.

The link is NCCL's, or Gloo's under the interpreter. With one GPU both ends share it, and NCCL is told that
they are on two hosts, so it sends through loopback sockets: that tries our code, and says nothing of speed.
"""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch

from foredraft_cli.gpu_check.part import Checks, Finding
from foredraft_engine.backends.cuda.checks.compare import Mismatch, require_same_bits
from foredraft_kv.limits import NCCL_LIBRARY_BYTES, NCCL_LINK_BYTES, PIECE_BYTES
from foredraft_kv.streams import wait_for_steps
from foredraft_kv.transfer.link import GLOO, NCCL, RECEIVER, SENDER, LocalLink

_PIECES = 4
_WAIT_SECONDS = 90
# After a failure, torch's defaults would end the process once these have passed. They are usually minutes.
_TORCH_TIMERS = {"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "2", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "200"}
_SURVIVAL_SECONDS = 6


def _piece(number: int, device: torch.device) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(number)
    piece = torch.randint(256, (4, PIECE_BYTES // 4), dtype=torch.uint8, device=device, generator=generator)
    wait_for_steps(device)
    return piece


def _receive(pipe: Connection) -> Any:
    if not pipe.poll(_WAIT_SECONDS):
        raise TimeoutError(f"the other process was silent for {_WAIT_SECONDS} s")
    return pipe.recv()


def _connect(role: int, device: torch.device, pipe: Connection) -> LocalLink:
    os.environ.update(_TORCH_TIMERS)
    if torch.cuda.device_count() == 1:
        os.environ.update(NCCL_HOSTID=f"host-{role}", NCCL_NET="Socket")
    link = LocalLink(NCCL if device.type == "cuda" else GLOO, role, "127.0.0.1", device)
    theirs: dict[str, bytes] = {}
    while True:
        ours, is_up = link.meet(theirs)
        pipe.send((ours, is_up))
        theirs, peer_is_up = _receive(pipe)
        if is_up and peer_is_up:
            return link
        time.sleep(0.01)


def _run_sender(device: torch.device, pipe: Connection) -> None:
    pieces = [_piece(number, device) for number in range(_PIECES)]
    pipe.send("ready")
    links = []
    while _receive(pipe) == "connect":
        links.append(_connect(SENDER, device, pipe))
        for number in range(_receive(pipe)):
            links[-1].send(pieces[number], number + 1)


class _Peer:
    def __init__(self, device: torch.device, pipe: Connection, kill: Callable[[], None]) -> None:
        self.kill = kill
        self._device = device
        self._pipe = pipe
        _receive(pipe)

    def pull(self, pieces: int) -> tuple[LocalLink, dict[str, Any]]:
        """Over a new link."""
        expected = [_piece(number, self._device) for number in range(pieces)]
        self._pipe.send("connect")
        free, began = self._free_bytes(), time.perf_counter()
        link = _connect(RECEIVER, self._device, self._pipe)
        taken, connected = free - self._free_bytes(), time.perf_counter()
        self._pipe.send(pieces)
        arrived = [link.receive(4, PIECE_BYTES // 4, number + 1)() for number in range(pieces)]
        speed = pieces * PIECE_BYTES / (time.perf_counter() - connected)
        for ours, theirs in zip(arrived, expected, strict=True):
            require_same_bits("a piece that crossed the link", ours, theirs)
        # On a shared GPU both ends' memory has been counted.
        each = taken // (2 if torch.cuda.device_count() == 1 else 1)
        return link, {"connect_seconds": connected - began, "bytes_taken": each, "bytes_per_s": speed}

    def _free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self._device)[0] if self._device.type == "cuda" else 0


@contextmanager
def _peer(device: torch.device) -> Iterator[_Peer]:
    context, theirs_on = multiprocessing.get_context("spawn"), device
    if device.type == "cuda" and torch.cuda.device_count() > 1:
        theirs_on = torch.device("cuda", 1)
    ours, theirs = context.Pipe()
    process = context.Process(target=_run_sender, args=(theirs_on, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        yield _Peer(device, ours, process.kill)
    finally:
        process.kill()


def _require_failure(link: LocalLink, meanwhile: Callable[[], None]) -> None:
    arrival = link.receive(1, 1, _PIECES + 1)
    meanwhile()
    try:
        arrival()
    except RuntimeError:
        link.close()
    else:
        raise Mismatch("a piece arrived that was never sent")


def _check_link(device: torch.device) -> Finding:
    def kill_peer() -> None:
        peer.kill()
        # So that torch's watchdog meets the error before we do.
        time.sleep(1)

    with _peer(device) as peer:
        link, first = peer.pull(_PIECES)
        spare, second = peer.pull(_PIECES)
        _require_failure(link, lambda: None)
        _require_failure(spare, kill_peer)
    time.sleep(_SURVIVAL_SECONDS if device.type == "cuda" else 0)
    # No kernel may be left waiting for the peer.
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    for taken, reserved in ((first, NCCL_LIBRARY_BYTES + NCCL_LINK_BYTES), (second, NCCL_LINK_BYTES)):
        if taken["bytes_taken"] > reserved:
            raise Mismatch(f"a link took {taken['bytes_taken'] >> 20} MiB, and {reserved >> 20} are reserved")
    return Finding(
        f"{link.transport} connects in {first['connect_seconds']:.1f} s and carries "
        f"{second['bytes_per_s'] / 1e9:.1f} GB/s; the first link takes {first['bytes_taken'] >> 20} MiB "
        f"and the next {second['bytes_taken'] >> 20}; a silent peer and a dead one ended only their links",
        {"transport": link.transport, "first_link": first, "second_link": second},
    )


def checks(device: torch.device) -> Checks:
    return {"link": partial(_check_link, device)}
