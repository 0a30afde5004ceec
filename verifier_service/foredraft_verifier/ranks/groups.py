"""Where a verifier and its ranks meet, and the groups that they form there."""

import socket
from datetime import timedelta

import torch
from torch._C._distributed_c10d import FileStore, PrefixStore, Store, TCPStore

from foredraft_kv.groups import Group, gloo_group, nccl_group

# The longest that a step, or any one exchange in it, may take. Death and freezing are noticed far sooner.
STEP_TIMEOUT = timedelta(minutes=10)
_MEETING_TIMEOUT = timedelta(minutes=2)


def open_store(host: str) -> tuple[Store, str]:
    """Returns a store that other machines can reach while it is held, and its address."""
    # Left to bind its own socket, the store would listen on every interface.
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    store = TCPStore(
        host,
        port,
        is_master=True,
        timeout=_MEETING_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return store, f"{host}:{port}"


def reach_store(address: str) -> Store:
    """Takes what `open_store` gave, or the absolute path of a file that all members can reach."""
    if address.startswith("/"):
        store = FileStore(address, -1)
        store.set_timeout(_MEETING_TIMEOUT)
        return store
    host, _, port = address.rpartition(":")
    return TCPStore(host, int(port), timeout=_MEETING_TIMEOUT)


def join_group(store: Store, name: str, member: int, size: int, host: str, device: torch.device) -> Group:
    """NCCL on a GPU. Otherwise Gloo, which listens on `host`, and returns once all members have joined."""
    store = PrefixStore(name, store)
    if device.type == "cuda":
        return nccl_group(store, member, size, host)
    return gloo_group(store, member, size, host, STEP_TIMEOUT)
