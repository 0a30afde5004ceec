"""Measures the CPU's expert cache, with its file held to a share of the memory's speed.

Each setting runs in a process of its own, so that its peak memory is its own. It fails unless all give the
same tokens.
"""

import argparse
import math
import multiprocessing
import re
import sys
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from experts import MODEL, chat_prompts, memory_probe, memory_speed

from foredraft_cli.flags import STEP_TOKENS
from foredraft_common.model_files import locate
from foredraft_common.sampling_params import SamplingParams
from foredraft_drafter.lookup import LookupProposer
from foredraft_engine.backends.cpu.backend import CpuBackend
from foredraft_engine.backends.interface import ExpertCounts
from foredraft_engine.config import ModelConfig
from foredraft_engine.machine import count_cores
from foredraft_engine.runner import Runner, read_end_tokens
from foredraft_engine.sampling import SequenceData
from foredraft_engine.step import LinearBlocks
from foredraft_engine.step_costs import StepCosts
from foredraft_verifier.metrics import VerifierMetrics
from foredraft_verifier.scheduling.request import Request
from foredraft_verifier.spec_decode.controller import AdaptiveController
from foredraft_verifier.spec_decode.speculator import Speculator
from foredraft_verifier.verifier import Verifier

# The experts that one layer used in one step, numbered through the whole model, and whether it decoded.
Visit = tuple[list[int], bool]


@dataclass
class Answers:
    """Of requests that ran one at a time. The seconds and counts leave out the prefill."""

    texts: list[list[int]] = field(default_factory=list)
    visits: list[Visit] = field(default_factory=list)
    seconds: float = 0
    prefill_seconds: float = 0
    counts: ExpertCounts = field(default_factory=ExpertCounts)

    @property
    def tokens_per_second(self) -> float:
        return sum(len(text) - 1 for text in self.texts) / self.seconds


def answer(
    runner: Runner, params: SamplingParams, prompts: list[list[int]], tokens: int, lookup: bool
) -> Answers:
    metrics, answers, executable = VerifierMetrics(), Answers(), runner.executable
    controller, proposer = AdaptiveController(StepCosts.measure(runner)), LookupProposer() if lookup else None
    speculator = Speculator(controller, runner.config.vocab_size, proposer, None, metrics)
    verifier, each = Verifier(runner, speculator, STEP_TOKENS, 1, metrics), runner.config.experts[0].count
    for prompt in prompts:
        sequence = SequenceData(list(prompt), len(prompt), params, b"")
        verifier.add(Request(sequence, tokens, lambda _: None))
        while len(verifier.scheduler):
            decodes, before, began = (
                sequence.output_length > 0,
                executable.expert_counts(),
                time.perf_counter(),
            )
            verifier.step()
            seconds = time.perf_counter() - began
            for layer, touched in enumerate(executable.touched_experts()):
                answers.visits.append(([layer * each + expert for expert in touched], decodes))
            if decodes:
                answers.seconds += seconds
                totals = np.add(answers.counts, executable.expert_counts()) - before
                answers.counts = ExpertCounts(*totals.tolist())
            else:
                answers.prefill_seconds += seconds
        answers.texts.append(list(sequence.tokens[len(prompt) :]))
    return answers


def measure(
    folder: Path, runs: Sequence[tuple[list[list[int]], bool]], tokens: int, options: dict[str, Any]
) -> tuple[list[Answers], int]:
    """Each run has its prompts, and whether it uses lookup. Also returns the peak of resident bytes."""
    torch.set_num_threads(1)
    config, longest = ModelConfig.read(folder), max(len(one) for prompts, _ in runs for one in prompts)
    runner = Runner(folder, CpuBackend(**options), LinearBlocks(config.cache, longest + tokens + 256).count)
    params = SamplingParams(temperature=0, end_token_ids=read_end_tokens(folder, config))
    answers = [answer(runner, params, prompts, tokens, lookup) for prompts, lookup in runs]
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return answers, 1024 * int(peak[0])


def in_new_process(*arguments: Any) -> tuple[list[Answers], int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def hit_rate(visits: Sequence[Visit], ranks: Iterable[dict[int, float]], slots: int) -> float:
    """Of decoding, in a cache that keeps the lowest ranks. Each visit gives its experts new ones."""
    held: dict[int, float] = {}
    hits = uses = 0
    for (experts, decodes), new in zip(visits, ranks, strict=True):
        hits, uses = hits + decodes * len(held.keys() & experts), uses + decodes * len(experts)
        held = dict(sorted((held | new).items(), key=lambda item: item[1])[:slots])
    return hits / uses


def least_recently_used(visits: Sequence[Visit]) -> list[dict[int, float]]:
    return [dict.fromkeys(experts, -at) for at, (experts, _) in enumerate(visits)]


def ideal(visits: Sequence[Visit]) -> list[dict[int, float]]:
    """Belady's cache, which keeps what is needed soonest."""
    next_use: dict[int, float] = {}
    ranks = []
    for at, (experts, _) in reversed(list(enumerate(visits))):
        ranks.append({expert: next_use.get(expert, math.inf) for expert in experts})
        next_use |= dict.fromkeys(experts, at)
    return ranks[::-1]


def report(label: str, answers: Answers, slots: int, load_seconds: float) -> None:
    hits, misses, prefetched, moved = answers.counts
    uses, visits = hits + misses, answers.visits
    best, plain = (hit_rate(visits, policy(visits), slots) for policy in (ideal, least_recently_used))
    print(
        f"{label}: {answers.tokens_per_second:.1f} tokens/s, "
        f"{(misses + prefetched) * load_seconds / answers.seconds:.0%} of what its loads allow; "
        f"prefill {answers.prefill_seconds:.1f} s\n"
        f"  {(hits - prefetched) / uses:.1%} hits (ideal {best:.1%}, least recently used {plain:.1%}), "
        f"{prefetched / uses:.1%} more by fetching ahead; {moved / answers.seconds / 1e9:.2f} GB/s moved",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--threads", type=int, default=count_cores())
    parser.add_argument("--share", type=float, default=0.25)
    parser.add_argument("--tier", type=float, default=0.1, help="the file's share of the memory's speed")
    parser.add_argument("--prompts", type=int, default=1, help="of each suite; copy gets all of its own")
    parser.add_argument("--tokens", type=int, default=128, help="the most for each answer")
    given = parser.parse_args()
    folder = locate(given.model, weights=True)
    config = ModelConfig.read(folder)
    if (
        not config.experts
        or not 0 <= given.share < 1
        or min(given.tier, given.prompts, given.tokens - 1) <= 0
    ):
        parser.error("it needs experts, a --share below 1, 2 --tokens, and a positive --tier and --prompts")
    with memory_probe() as probe:
        tier = given.tier * memory_speed(probe)
    print(f"The file is held to {tier / 1e9:.2f} GB/s. A slower disk shows as fewer GB/s moved.", flush=True)
    experts = sum(spec.count for spec in config.experts)
    sizes = max(2, round(given.share * experts)), config.expert_bytes() / experts / tier
    mixed, copy = (chat_prompts(folder, limit=given.prompts), False), chat_prompts(folder, ["copy"])

    def run(runs: Sequence[tuple[list[list[int]], bool]], **options: Any) -> tuple[list[Answers], int]:
        options |= {"threads": given.threads, "tier_bytes_per_second": tier}
        return in_new_process(folder, runs, given.tokens, options)

    (whole,), whole_peak = run([mixed])
    print(
        f"share 1: {whole.tokens_per_second:.1f} tokens/s; prefill {whole.prefill_seconds:.1f} s", flush=True
    )
    (demand,), _ = run([mixed], expert_cache=given.share, fetch_ahead=False)
    report(f"share {given.share}, on demand only", demand, *sizes)
    (ahead, off, lookup), peak = run([mixed, (copy, False), (copy, True)], expert_cache=given.share)
    for label, answers in ((f"share {given.share}", ahead), ("copy", off), ("copy with lookup", lookup)):
        report(label, answers, *sizes)
    print(
        f"Fetching ahead gives {ahead.tokens_per_second / demand.tokens_per_second:.2f}x in decoding and "
        f"{demand.prefill_seconds / ahead.prefill_seconds:.2f}x in prefill. "
        f"Lookup gives {lookup.tokens_per_second / off.tokens_per_second:.2f}x on copy.\n"
        f"Resident memory peaked at {whole_peak / 1e9:.2f} GB at share 1, and at {peak / 1e9:.2f} GB."
    )
    if not (whole.texts == demand.texts == ahead.texts and off.texts == lookup.texts):
        sys.exit("the settings gave different tokens")


if __name__ == "__main__":
    main()
