"""Checks shared memory and Redis."""

import secrets
import shutil
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import redis

from foredraft_cli.doctor.findings import CheckResult, Status
from foredraft_cli.flags import NO_REDIS
from foredraft_common.redis_link import connect

# A container gets 64 MB unless it asks, and neither NCCL nor Ray gets by on that.
_ENOUGH_SHARED_BYTES = 1 << 30
# About one block of an 8B model's KV cache.
_PROBE_BYTES = 2 << 20


def check_shared_memory(folder: Path = Path("/dev/shm")) -> CheckResult:
    if not folder.is_dir():
        return Status.skipped, f"there is no {folder}"
    free = shutil.disk_usage(folder).free
    found = f"{folder} has {free / 1e9:.2f} GB free"
    if free < _ENOUGH_SHARED_BYTES:
        return Status.warning, (
            f"{found}, and --tp wants 1 GiB: use docker's --shm-size, or an emptyDir with `medium: Memory`"
        )
    return Status.ok, found


def _try_other_commands(client: redis.Redis, block: str) -> None:
    """An ACL may refuse any of those that pods use. The names are of a pod's kinds, and no pod's own."""
    client.expire(block, 60)
    client.unlink(block)
    index = f"foredraft:lease:doctor:{secrets.token_hex(8)}"
    # First, so that no set is made that could not be removed.
    client.delete(index)
    try:
        client.sadd(index, "doctor")
        client.smembers(index)
        client.srem(index, "doctor")
    finally:
        client.delete(index)


def check_redis(url: str | None) -> CheckResult:
    if not url or url == NO_REDIS:
        return Status.skipped, "no --redis URL was given"
    with closing(connect(url)) as client:
        client.ping()
        started = time.perf_counter()
        client.ping()
        pinged = time.perf_counter()
        key, value = f"foredraft:kv:doctor:{secrets.token_hex(8)}", secrets.token_bytes(_PROBE_BYTES)
        written = time.perf_counter()
        client.set(key, value, ex=60)
        returned = client.mget([key])
        speed = 2 * len(value) / (time.perf_counter() - written)
        _try_other_commands(client, key)
        if returned != [value]:
            return Status.failed, "a value came back changed, or not at all"
        found = f"a round trip takes {(pinged - started) * 1e3:.2f} ms; values move at {speed / 1e6:.0f} MB/s"
        try:
            memory: Any = client.info("memory")
        except redis.ResponseError:
            return Status.ok, f"{found}; it does not show its memory limit"
    if not memory.get("maxmemory") or memory.get("maxmemory_policy") == "noeviction":
        return Status.warning, f"{found}; a cache needs maxmemory and a maxmemory-policy such as allkeys-lru"
    return Status.ok, found
