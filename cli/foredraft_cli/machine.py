"""The cores and the memory that this process may use."""

from foredraft_engine.machine import count_cores, memory_bytes

__all__ = ["count_cores", "memory_bytes"]
