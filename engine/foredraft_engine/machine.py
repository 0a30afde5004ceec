"""The cores and the memory that this process may use, container limits included."""

import ctypes
import math
import os
from pathlib import Path

_M_ARENA_MAX = -8


def _cgroup_numbers(name: str) -> list[int]:
    """Empty if there is no such limit."""
    try:
        return [int(word) for word in Path("/sys/fs/cgroup", name).read_text().split()]
    except (OSError, ValueError):
        return []


def count_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if quota := _cgroup_numbers("cpu.max"):
        cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def return_freed_memory() -> None:
    """glibc keeps much of what loading has freed, in the gaps between small allocations."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def share_one_heap() -> None:
    """By default glibc has a heap for each thread, and each keeps the largest buffers that it has freed."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_ARENA_MAX, 1)


def memory_bytes() -> int:
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_cgroup_numbers("memory.max")])
