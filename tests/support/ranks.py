"""Models on real Ray ranks, loaded as the command line loads them."""

import psutil

from foredraft_cli.loading import Compute, load_target


def on_ranks(folder, tp=2, *, backend=None, device="cpu", kv_cache_tokens=2048, **options):
    return load_target(folder, Compute(backend, None, None, kv_cache_tokens, device=device, tp=tp, **options))


def ray_processes(rank_pid):
    """Everything in a private Ray that holds this rank, its driver first."""
    driver = next(
        one for one in psutil.Process(rank_pid).parents() if "ranks.driver" in " ".join(one.cmdline())
    )
    return [driver, *driver.children(recursive=True)]
