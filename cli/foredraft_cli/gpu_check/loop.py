"""Times the verifier's real step loop, without the network and the router."""

from dataclasses import dataclass
from functools import cache, partial

import torch

from foredraft_cli.gpu_check.models import load, shape_for
from foredraft_cli.gpu_check.part import Checks, Finding
from foredraft_cli.gpu_check.workload import Answer, ScriptedProposer, Workload, make_requests
from foredraft_engine.backends.cuda import memory
from foredraft_engine.backends.cuda.backend import CudaBackend
from foredraft_engine.backends.cuda.checks.compare import Mismatch
from foredraft_engine.config import ModelConfig
from foredraft_engine.proposer import Proposer
from foredraft_engine.runner import Runner
from foredraft_engine.step_costs import StepCosts
from foredraft_kv import BLOCK_SIZE, blocks_for

_ACCURACY = 0.7


@dataclass(frozen=True)
class _Sizes:
    sequences: tuple[int, ...]
    prompt: int
    answer: int


_REAL, _TOY = _Sizes((1, 64, 256), 256, 128), _Sizes((1, 2), 3, 4)


def _load(device: torch.device, sizes: _Sizes) -> tuple[Runner, StepCosts]:
    """With the cache that a verifier would take by default, so that the sizing of memory is tried too."""
    shape = shape_for(device)
    if device.type != "cuda":
        return load(shape, CudaBackend(device), 8, device), StepCosts({1: 1.0, 16: 1.0})
    blocks = memory.count_blocks(ModelConfig.parse(shape), device, None)
    runner = load(shape, CudaBackend(device), blocks, device)
    return runner, StepCosts.measure(runner)


def _run(
    runner: Runner, costs: StepCosts, sizes: _Sizes, count: int, drafter: Proposer | None
) -> tuple[list[Answer], dict[str, float]]:
    """Reads the prompts first, so that in the timed pass they are cached and all decode together."""
    workload = Workload(runner, costs, "auto" if drafter else "off", drafter)
    requests = make_requests(runner, count, sizes.prompt + 1, [{"temperature": 1}])
    for prompt, params in requests:
        workload.submit(prompt, params, 1)
    prefill_seconds = workload.finish()
    answers = [workload.submit(prompt, params, sizes.answer) for prompt, params in requests]
    seconds, tokens = workload.finish(), count * sizes.answer
    return answers, {
        "prefill_tokens_per_s": count * (sizes.prompt + 1) / prefill_seconds,
        "tokens_per_s": tokens / seconds,
        "tokens_per_turn": tokens / sum(answer.decode_steps for answer in answers),
    }


def _measure(runner: Runner, costs: StepCosts, sizes: _Sizes, count: int) -> Finding:
    if count * blocks_for(sizes.prompt + sizes.answer + BLOCK_SIZE) > runner.blocks:
        return Finding(f"not run: the KV cache holds only {runner.blocks * BLOCK_SIZE} tokens")
    plain, off = _run(runner, costs, sizes, count, None)
    drafted, on = _run(runner, costs, sizes, count, ScriptedProposer(plain, _ACCURACY))
    if [one.tokens for one in drafted] != [one.tokens for one in plain]:
        raise Mismatch("speculation changed the tokens")
    figures = {"off": off, "scripted_drafter": on, "kv_cache_tokens": runner.blocks * BLOCK_SIZE}
    if runner.on_gpu:
        figures["free_bytes"] = torch.cuda.mem_get_info()[0]
    return Finding(
        f"{off['tokens_per_s']:.0f} tokens/s with speculation off, {on['tokens_per_s']:.0f} with a scripted "
        f"drafter ({on['tokens_per_turn']:.2f} tokens a step); "
        f"prefill {off['prefill_tokens_per_s']:.0f} tokens/s",
        figures,
    )


def checks(device: torch.device) -> Checks:
    sizes = _REAL if device.type == "cuda" else _TOY
    model = cache(partial(_load, device, sizes))

    def measure(count: int) -> Finding:
        return _measure(*model(), sizes, count)

    return {f"{count} at once": partial(measure, count) for count in sizes.sequences}
