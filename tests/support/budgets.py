"""KV budgets for tiny models."""

from foredraft_engine.backends.cpu.backend import CpuBackend
from foredraft_engine.eviction.calibration import calibrate
from foredraft_engine.kv_budget import KvBudget
from support.rig import random_tokens


def calibrated_budget(folder, path, tokens=32, seed=0):
    """Writes the model's statistics to `path`. The first compaction comes after `tokens + 128` tokens."""
    path.write_bytes(calibrate(folder, CpuBackend(), random_tokens(300, seed)).to_bytes())
    return KvBudget(tokens, str(path))
