"""Runs whole steps through real CUDA graphs."""

import random
from dataclasses import replace
from functools import cache, partial
from unittest import mock

import torch

from foredraft_cli.gpu_check.models import load, shape_for
from foredraft_cli.gpu_check.part import Checks, Finding
from foredraft_engine.backends.cuda import executable
from foredraft_engine.backends.cuda.backend import CudaBackend
from foredraft_engine.backends.cuda.checks.compare import require_close, require_same_bits
from foredraft_engine.backends.reference.backend import ReferenceBackend
from foredraft_engine.lora import Pair
from foredraft_engine.lora_limits import LoraLimits
from foredraft_engine.runner import Runner
from foredraft_engine.step import Segment
from foredraft_kv import blocks_for

# Rounding activations to bfloat16 costs about a hundredth.
_ALLOWED_ERROR = 0.03


def _chain(runner: Runner, rows: int, outputs: int) -> list[Segment]:
    tokens = random.Random(0).choices(range(runner.config.vocab_size), k=rows)
    return [Segment(tokens, range(runner.blocks), 0, 0, outputs)]


def _check_replays(runner: Runner, sizes: list[int]) -> Finding:
    """One chain's beginnings must give the rows that the whole chain gives without a graph."""
    with mock.patch.object(executable, "bucket", lambda rows, outputs: None):
        expected = runner.forward(_chain(runner, max(sizes), max(sizes))).clone()
    for rows in sizes:
        for outputs in {1, rows}:
            logits = runner.forward(_chain(runner, rows, outputs))
            what = f"a graph for {rows} rows and {outputs} outputs, against plain launches"
            require_same_bits(what, logits, expected[rows - outputs : rows])
    return Finding(f"{len(sizes)} sizes of step, up to {max(sizes)} rows, have the bits of plain launches")


def _check_reference(runner: Runner, device: torch.device) -> Finding:
    step = _chain(runner, 20, 4)
    reference = load(shape_for(device, 2), ReferenceBackend(), runner.blocks, device)
    error = require_close("the logits", runner.forward(step).cpu(), reference.forward(step), _ALLOWED_ERROR)
    return Finding(f"off the reference back end by {error:.1e}")


def _check_lora(plain: Runner, device: torch.device) -> Finding:
    """An adapter is loaded after the graphs were captured, and shares a step with the base model."""
    generator, rank = torch.Generator().manual_seed(0), 16

    def draw(outputs: int, inputs: int) -> torch.Tensor:
        return torch.randn(outputs, inputs, generator=generator).mul(0.7 / inputs**0.5).bfloat16()

    shapes = plain.config.base_shape.modules().items()
    weights = {module: Pair(draw(rank, inputs), draw(outputs, rank)) for module, (outputs, inputs) in shapes}
    (base,) = _chain(plain, 4, 2)
    step, results = [replace(base, blocks=[0]), replace(base, blocks=[1], adapter=2)], []
    for backend in (CudaBackend(device), ReferenceBackend()):
        runner = load(shape_for(device, 2), backend, 2, device, LoraLimits(2, rank))
        runner.load_adapter(2, runner.pack_adapter(weights))
        results.append(runner.forward(step).to("cpu", copy=True))
    ours, exact = results
    require_same_bits("the base model's rows, with LoRA and without", ours[:2], plain.forward(step[:1]).cpu())
    error = require_close("the logits with an adapter", ours[2:], exact[2:], _ALLOWED_ERROR)
    return Finding(f"off the reference back end by {error:.1e}, and the base model's rows keep their bits")


def checks(device: torch.device) -> Checks:
    buckets = executable.ROW_BUCKETS if device.type == "cuda" else executable.ROW_BUCKETS[:3]
    # Each bucket full, and with padding.
    sizes = sorted({*buckets, *(rows + 1 for rows in buckets[:-1])})
    blocks = blocks_for(max(20, *sizes))
    runner = cache(partial(load, shape_for(device, 2), CudaBackend(device), blocks, device))
    return {
        "replays": lambda: _check_replays(runner(), sizes),
        "reference": lambda: _check_reference(runner(), device),
        "lora": lambda: _check_lora(runner(), device),
    }
