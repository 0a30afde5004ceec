"""The surroundings in which Ray keeps to this machine."""

import os
import secrets
import site
import tempfile
from pathlib import Path

from foredraft_common.hosts import is_loopback

LOOPBACK = "127.0.0.1"
# Otherwise Ray swaps a loopback address for the one that faces the internet, and listens everywhere.
KEEP_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# Told not to report, a head may still report just that, unless it has no URL to report to.
NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "none"}
# Given a count, Ray does not look for TPUs, which would make it ask a metadata server about them.
NO_TPUS = {"TPU": 0}
# For the ranks, on any Ray. From NCCL 2.26 on, an all-gather through NVLS may return its parts out of
# order unless the ranks' GPUs are in the machine's order, which neither Ray nor a user's list promises.
NO_NVLS = {"NCCL_NVLS_ENABLE": "0"}
# The least that Ray accepts. Nothing of ours is kept there.
OBJECT_STORE_BYTES = 80 << 20
# Ray's sockets lie deep in its folder, and a socket's path may have about 100 bytes.
_LONGEST_TEMP_PATH = 15


def make_home() -> Path:
    """Returns a new folder that only its owner can enter, for Ray's HOME and its temporary files."""
    short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_PATH
    home = Path(tempfile.mkdtemp(prefix="fd-ray-", dir=None if short else "/tmp"))
    # Without this file a starting head probes cloud metadata addresses, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return home


def environment(home: Path, link_host: str = LOOPBACK) -> dict[str, str]:
    """For a process that starts a Ray node. Settings meant for some other Ray are dropped."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    real_home = {"PYTHONUSERBASE": site.getuserbase(), "TRITON_HOME": os.path.expanduser("~")}
    private = {
        "HOME": str(home),
        # Whoever can call Ray can run code, and other users can reach loopback.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # Ray would kill a rank whenever anything at all made the machine's memory tight.
        "RAY_memory_monitor_refresh_ms": "0",
        # Ray would fold lines of several ranks that differ only in their numbers.
        "RAY_DEDUP_LOGS": "0",
    }
    # NCCL takes one interface for the whole process, and a pod's ranks must reach other pods' through it.
    if is_loopback(link_host):
        private["NCCL_SOCKET_IFNAME"] = "lo"
    return real_home | inherited | private | KEEP_LOOPBACK | NO_REPORTS | NO_NVLS
