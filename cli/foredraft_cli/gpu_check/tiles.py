"""Times every tile that the back end may choose for the model's matrices, and compares their bits."""

from functools import partial

import torch

from foredraft_cli.doctor.random_model import RandomTensors
from foredraft_cli.gpu_check.models import shape_for
from foredraft_cli.gpu_check.part import Checks, Finding
from foredraft_engine.backends.cuda.checks.compare import Mismatch
from foredraft_engine.backends.cuda.device import open_device
from foredraft_engine.backends.cuda.kernels.matmul import Matrix
from foredraft_engine.backends.cuda.kernels.tiles import ROW_CLASSES
from foredraft_engine.backends.cuda.tuning import time_tiles
from foredraft_engine.config import ModelConfig


def _sweep(where: torch.device, outputs: int, inputs: int, *, gated: bool) -> Finding:
    device, weight = open_device(where), RandomTensors(where).read("", outputs, inputs)
    matrix = Matrix(weight, gated=gated, activation="silu" if gated else None)
    figures, bests = {}, []
    for rows in ROW_CLASSES if where.type == "cuda" else ROW_CLASSES[:1]:
        with device.queue():
            timings = list(time_tiles(device, matrix, rows))
        if wrong := [one.tile for one in timings if not one.same_bits]:
            raise Mismatch(f"at {rows} rows these give other bits than {timings[0].tile}: {wrong}")
        figures[f"{rows} rows"] = [one.tile._asdict() | {"seconds": one.seconds} for one in timings]
        best = min(one.seconds for one in timings)
        bests.append(f"{rows}: {best * 1e6:.0f} µs ({timings[0].seconds / best:.2f}x)")
    return Finding(
        f"the same bits; by rows, the best and its gain over the default: {', '.join(bests)}", figures
    )


def checks(device: torch.device) -> Checks:
    config = ModelConfig.parse(shape_for(device))
    hidden, inner, spec = config.hidden_size, config.options.integer("intermediate_size"), config.attention[0]
    queries = spec.heads * spec.head_dim
    return {
        "qkv": partial(_sweep, device, queries + 2 * spec.kv_heads * spec.head_dim, hidden, gated=False),
        "o": partial(_sweep, device, hidden, queries, gated=False),
        "gate_up": partial(_sweep, device, 2 * inner, hidden, gated=True),
        "down": partial(_sweep, device, hidden, inner, gated=False),
    }
