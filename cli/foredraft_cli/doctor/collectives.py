"""Checks the exchanges of tensor parallelism: NCCL among all the GPUs, or else Gloo between two processes."""

import multiprocessing
import os
import tempfile
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path

import torch

from foredraft_cli.doctor.findings import CheckResult, Status
from foredraft_cli.doctor.random_model import median_seconds
from foredraft_verifier.ranks.collectives import Collectives
from foredraft_verifier.ranks.groups import join_group, reach_store
from foredraft_verifier.ranks.private_ray import NO_NVLS

# A 70B model's residual in a plain step and in a prefill, which are summed in different ways.
_SHAPES = ((1, 8192), (128, 8192))


def _time_sum(ranks: Collectives, shape: tuple[int, int], device: torch.device) -> float:
    parts = torch.randn(ranks.size, *shape, generator=torch.Generator().manual_seed(0))
    ours, total = parts[ranks.rank].to(device), torch.empty(shape, device=device)

    def add() -> None:
        total.copy_(ranks.sum(ours))

    if device.type == "cuda":
        from foredraft_engine.backends.cuda.device import open_device

        # As in a step.
        repeat = open_device(device).capture(add)
    else:
        repeat = add
    total.zero_()

    def add_and_wait() -> None:
        repeat()
        total[0, 0].item()

    seconds = median_seconds(add_and_wait, 10)
    if not torch.equal(total.cpu(), sum(parts[1:], parts[0])):
        raise ArithmeticError(f"the sum of {shape[0]} rows is not that of the ranks' parts in order")
    return seconds


def _run_rank(rank: int, size: int, on_gpu: bool, store: str, report: Connection) -> None:
    """Sends the times, or what went wrong."""
    try:
        device = torch.device("cuda", rank) if on_gpu else torch.device("cpu")
        torch.set_num_threads(1)
        os.environ.update(NO_NVLS)
        if on_gpu:
            torch.cuda.set_device(device)
        ranks = Collectives(join_group(reach_store(store), "doctor", rank, size, "127.0.0.1", device))
        report.send([_time_sum(ranks, shape, device) for shape in _SHAPES])
    except Exception as error:
        report.send(f"{type(error).__name__}: {error}")
    # The others may still need this rank. It is ended with them, or finds its parent gone.
    report.poll(60)


def check_collectives(seconds: float) -> CheckResult:
    gpus, deadline = torch.cuda.device_count(), time.monotonic() + seconds
    size, library = (gpus, "NCCL") if gpus else (2, "Gloo")
    context, processes, waiting = multiprocessing.get_context("spawn"), [], {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(size):
                ours, theirs = context.Pipe()
                arguments = (rank, size, gpus > 0, str(Path(folder, "store")), theirs)
                process = context.Process(target=_run_rank, args=arguments, daemon=True)
                process.start()
                processes.append((process, ours))
                theirs.close()
                waiting[ours] = rank
            while waiting:
                ready = wait(list(waiting), max(0, deadline - time.monotonic()))
                if not ready:
                    return Status.failed, f"{library}'s ranks {[*waiting.values()]} hung for {seconds:.0f} s"
                pipe = next(one for one in waiting if one in ready)
                rank = waiting.pop(pipe)
                try:
                    result = pipe.recv()
                except (EOFError, ConnectionError):
                    result = "its process died"
                if isinstance(result, str):
                    return Status.failed, f"{library}'s rank {rank}: {result}"
        finally:
            for process, _ in processes:
                process.kill()
                process.join(10)
    times = (
        f"{4 * rows * width >> 10} KiB in {one * 1e6:.0f} µs"
        for (rows, width), one in zip(_SHAPES, result, strict=True)
    )
    return Status.ok, f"{library} over {size} {'GPUs' if gpus else 'processes'} sums {' and '.join(times)}"
