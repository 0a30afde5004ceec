"""Checks the link that would carry KV blocks from another pod to this machine."""

import socket
import time
from contextlib import closing
from functools import partial

import torch

from foredraft_cli.doctor.findings import CheckResult, Status
from foredraft_cli.doctor.random_model import median_seconds
from foredraft_common import rpc
from foredraft_kv.limits import PIECE_BYTES
from foredraft_kv.transfer.connector import Connector
from foredraft_kv.transfer.receiver import Receiver

# About one block of an 8B model's KV cache.
_BLOCK_BYTES = 2 << 20
_PIECES = 5


def facing_host(address: str) -> str:
    """The address of this machine from which it would call `address`."""
    host, _, port = address.rpartition(":")
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)
        # IPv4 first, because `localhost` has both kinds and servers listen on 127.0.0.1.
        family, kind, _, _, target = min(found, key=lambda one: one[0] != socket.AF_INET)
        # Connecting a datagram socket picks the route and sends nothing.
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise ConnectionError(f"cannot reach {address}: {error.strerror}") from error


def check_peer(address: str | None, device: torch.device, insecure: bool) -> CheckResult:
    if not address:
        return Status.skipped, "no --peer HOST:PORT was given"
    host = facing_host(address)
    rpc.Endpoint(host, 0, insecure).check()
    keys = [b"filler"] * (PIECE_BYTES // _BLOCK_BYTES)
    with closing(Receiver(address, _BLOCK_BYTES, Connector(host, device), probe=True)) as receiver:

        def pull(count: int) -> None:
            if (arrived := len(receiver.pull(keys[:count]))) != count:
                raise ConnectionError(f"{address} sent {arrived} of {count} blocks")

        started = time.perf_counter()
        pull(1)
        opening = time.perf_counter() - started
        receiver.wait_for_nccl()
        speed = PIECE_BYTES / median_seconds(partial(pull, len(keys)), _PIECES)
        fallback = f"; NCCL is not used: {receiver.nccl_problem}" if receiver.nccl_problem else ""
        return Status.warning if fallback else Status.ok, (
            f"{receiver.transport} carries {speed / 1e9:.2f} GB/s from {address} to {host}; "
            f"the link and its first block took {opening * 1e3:.0f} ms{fallback}"
        )
