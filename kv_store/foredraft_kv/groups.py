"""torch.distributed groups that need no global world, and listen only where they are told to."""

import os
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from foredraft_common.hosts import is_loopback

# A ProcessGroupGloo or a ProcessGroupNCCL. torch's stubs leave out their methods.
Group = Any

# NCCL's users report up to 55 s.
NCCL_CONNECT_SECONDS = 60
# torch reads these when a process makes its first group. We keep our own deadlines, so nothing is lost.
_NCCL_ENVIRONMENT = {
    # By default, a failure in any group ends the process at once, or has its monitor do so 8 minutes later.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    # A group cannot be aborted while it waits for its peer, which by default it does for 30 minutes.
    "TORCH_NCCL_NONBLOCKING_TIMEOUT": str(NCCL_CONNECT_SECONDS),
}


def gpu_name(device: torch.device) -> str:
    """Names a GPU so that no other is alike. Empty where NCCL is no option."""
    usable = device.type == "cuda" and distributed.is_nccl_available()
    return str(torch.cuda.get_device_properties(device).uuid) if usable else ""


def gloo_group(store: Any, member: int, size: int, host: str, timeout: timedelta) -> Group:
    """Listens on `host`, and returns once all members have joined."""
    kind: Any = distributed.ProcessGroupGloo
    options = kind._Options()
    options._devices = [kind.create_device(hostname=host)]
    options._timeout, options._threads = timeout, 1
    return kind(store, member, size, options)


def nccl_group(store: Any, member: int, size: int, host: str, *, link_ctas: int | None = None) -> Group:
    """Returns at once: NCCL connects on first use.

    With `link_ctas` the group is for a peer that may vanish. Connecting then has a deadline, and the group
    takes only so many multiprocessors and their buffers.
    """
    os.environ.update(_NCCL_ENVIRONMENT)
    if is_loopback(host):
        # Left to itself, NCCL listens on any interface but loopback.
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    kind: Any = distributed.ProcessGroupNCCL
    options = kind.Options()
    if link_ctas:
        options.config.blocking = 0
        options.config.min_ctas, options.config.max_ctas = 1, link_ctas
        # From another pool of streams than the steps' collectives, so it never shares one with them.
        options.is_high_priority_stream = True
    return kind(store, member, size, options)
