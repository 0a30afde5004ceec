"""Times a mixture of experts' steps on the CPU, on real text, beside the speed of the memory.

A step's weights are the dense ones and the experts that it touches.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import AutoTokenizer

from foredraft_cli.bench.prompts import BUILT_IN, read_prompts
from foredraft_common.model_files import locate
from foredraft_engine.backends.cpu.backend import CpuBackend
from foredraft_engine.config import ModelConfig
from foredraft_engine.machine import count_cores
from foredraft_engine.runner import Runner
from foredraft_engine.step import LinearBlocks, Segment

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
REQUESTS = 8
CHAINS = (2, 4, 8, 16, 32, 64)
PREFILL = 256


def chat_prompts(folder: Path, suites: Sequence[str] = (), limit: int | None = None) -> list[list[int]]:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chats = (prompt.content for prompt in read_prompts(BUILT_IN, suites, limit))
    return [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]


@contextmanager
def memory_probe() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        probe, source = Path(folder, "probe"), Path(__file__).with_name("read_speed.c")
        subprocess.run(["cc", "-O2", "-march=native", "-fopenmp", source, "-o", probe], check=True)
        yield probe


def memory_speed(probe: Path) -> float:
    """In bytes a second."""
    return 1e9 * float(subprocess.check_output([probe], timeout=120))


def time_steps(
    runner: Runner, prompts: list[list[int]], tables: list[LinearBlocks], steps: int
) -> Iterator[tuple[str, float, int]]:
    """Yields each step's kind, its seconds and the experts that it touched."""
    texts = [list(prompt) for prompt in prompts]

    def timed(kind: str, segments: list[Segment]) -> tuple[str, float, int]:
        began = time.perf_counter()
        runner.forward(segments)
        return kind, time.perf_counter() - began, sum(map(len, runner.executable.touched_experts()))

    for text, table in zip(texts, tables, strict=True):
        runner.forward([table.segment(text[:-1], 0, 0)])
    for _ in range(max(CHAINS)):
        rows = [table.segment(text[-1:], len(text) - 1, 1) for text, table in zip(texts, tables, strict=True)]
        for text, token in zip(texts, runner.forward(rows).argmax(1).tolist(), strict=True):
            text.append(token)

    # The answers are computed again, a few rows at a time. That leaves their keys as they were.
    def chain(request: int, skipped: int, count: int) -> Segment:
        start = len(prompts[request]) + skipped
        return tables[request].segment(texts[request][start : start + count], start, count)

    for step in range(steps):
        request, skipped = step % REQUESTS, step % max(CHAINS)
        for later in range(4):
            yield timed("1 row", [chain(request, (skipped + 16 * later) % max(CHAINS), 1)])
        yield timed(f"{REQUESTS} requests", [chain(one, skipped, 1) for one in range(REQUESTS)])
        for count in CHAINS:
            yield timed(f"chain of {count}", [chain(request, min(skipped, max(CHAINS) - count), count)])
    joined = [token for text in texts for token in text]
    for start in range(0, min(steps * PREFILL, len(joined) - PREFILL), PREFILL):
        yield timed(f"prefill of {PREFILL}", [tables[0].segment(joined[start : start + PREFILL], 0, 1)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--threads", type=int, default=count_cores())
    parser.add_argument("--steps", type=int, default=16, help="of each kind")
    given = parser.parse_args()
    torch.set_num_threads(1)
    folder = locate(given.model, weights=True)
    config, prompts = ModelConfig.read(folder), chat_prompts(folder)[:REQUESTS]
    if not config.experts or given.steps < 1:
        parser.error("--model must have experts, and --steps must be positive")
    longest = max(PREFILL, max(map(len, prompts)) + max(CHAINS))
    each = LinearBlocks(config.cache, longest).count
    tables = [LinearBlocks(config.cache, longest, request * each) for request in range(REQUESTS)]
    runner = Runner(folder, CpuBackend(threads=given.threads), REQUESTS * each)

    by_kind = defaultdict(list)
    with memory_probe() as probe:
        before = memory_speed(probe)
        for kind, *figures in time_steps(runner, prompts, tables, given.steps):
            by_kind[kind].append(figures)
        memory = (before + memory_speed(probe)) / 2
    expert = config.expert_bytes() / sum(spec.count for spec in config.experts)
    dense = config.weight_bytes() - config.expert_bytes()
    if not config.tied_embeddings:
        dense -= config.vocab_size * config.hidden_size * torch.bfloat16.itemsize
    print(f"Memory reads at {memory / 1e9:.1f} GB/s. Medians:")
    for kind, figures in by_kind.items():
        seconds, touched = map(statistics.median, zip(*figures, strict=True))
        speed = statistics.median((dense + experts * expert) / taken for taken, experts in figures)
        print(
            f"{kind:>15}: {seconds * 1e3:7.1f} ms, {touched / len(config.experts):4.1f} experts a layer, "
            f"{speed / 1e9:4.1f} GB/s of weights, {speed / memory:.0%} of memory speed"
        )


if __name__ == "__main__":
    main()
