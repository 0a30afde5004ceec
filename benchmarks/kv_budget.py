"""Measures what a KV budget costs and what it gains. TriAttention's statistics come from the end of TEXT."""

import argparse
import math
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from foredraft.errors import ForedraftError, SetupError
from foredraft_cli.flags import STEP_TOKENS
from foredraft_cli.loading import Compute, choose_backend
from foredraft_common.model_files import locate, read_tokenizer
from foredraft_common.sampling_params import SamplingParams
from foredraft_drafter.lookup import LookupProposer
from foredraft_engine.backends.factory import create_backend
from foredraft_engine.backends.interface import Backend
from foredraft_engine.eviction.calibration import calibrate
from foredraft_engine.kv_budget import INTERVAL, KvBudget
from foredraft_engine.runner import Runner
from foredraft_engine.sampling import SequenceData
from foredraft_engine.step import Segment
from foredraft_kv import blocks_for
from foredraft_verifier.metrics import VerifierMetrics
from foredraft_verifier.scheduling.request import Request
from foredraft_verifier.spec_decode.controller import FixedController
from foredraft_verifier.spec_decode.speculator import Speculator
from foredraft_verifier.verifier import Verifier

_PROMPT_TOKENS = 32
_LOOKUP_TOKENS = 16


@dataclass(frozen=True)
class Setup:
    """`tokens` is the part of the text that calibration has not seen."""

    folder: Path
    backend: Backend[Any]
    tokens: Sequence[int]
    statistics: str

    def load(self, slots: int, budget: KvBudget | None) -> Runner:
        return Runner(self.folder, self.backend, blocks_for(slots), budget=budget)

    def passages(self, count: int, length: int) -> list[Sequence[int]]:
        """Spread evenly over the text."""
        stride = len(self.tokens) // count
        if stride < length:
            raise SetupError(f"the text is too short for calibration and {count} passages of {length} tokens")
        return [self.tokens[at * stride : at * stride + length] for at in range(count)]


def losses(runner: Runner, passage: Sequence[int], unscored: int) -> list[float]:
    """Compacts where a verifier would."""
    blocks, scored, start, stored = range(runner.blocks), [], 0, 0
    limit = runner.budget.limit if runner.budget else len(passage)
    while start < len(passage) - 1:
        if stored == limit:
            runner.compact(blocks, start)
            stored -= INTERVAL
        stop = min(start + min(INTERVAL, limit - stored), len(passage) - 1)
        following = passage[max(start, unscored) + 1 : stop + 1]
        logits = runner.forward([Segment(passage[start:stop], blocks, stored, start, len(following))])
        if following:
            wanted = torch.tensor(following, device=logits.device)
            scored += torch.nn.functional.cross_entropy(logits, wanted, reduction="none").tolist()
        start, stored = stop, stored + stop - start
    return scored


def perplexity(setup: Setup, options: argparse.Namespace) -> None:
    passages = setup.passages(options.passages, options.tokens)
    unscored = KvBudget(max(options.budgets)).limit
    if unscored >= options.tokens - 1:
        raise SetupError(f"--tokens must be above {unscored + 1}, where the largest budget starts to evict")

    def measure(budget: KvBudget | None) -> str:
        runner = setup.load(options.tokens, budget)
        if options.tokens > runner.context_length:
            raise SetupError(f"--tokens exceeds the model's context of {runner.context_length}")
        means = [math.fsum(one) / len(one) for one in (losses(runner, one, unscored) for one in passages)]
        each = " ".join(f"{math.exp(mean):.2f}" for mean in means)
        return f"{math.exp(math.fsum(means) / len(means)):.3f} ({each})"

    count = len(passages) * (options.tokens - 1 - unscored)
    print(f"perplexity (and each passage's) of {count} tokens, those after the first {unscored} of a passage")
    print(f"full cache: {measure(None)}", flush=True)
    for tokens in options.budgets:
        for name, statistics in (("TriAttention", setup.statistics), ("window", None)):
            print(f"budget {tokens}, {name}: {measure(KvBudget(tokens, statistics))}", flush=True)


def serve(
    runner: Runner, prompts: Sequence[Sequence[int]], tokens: int, *, lookup: bool
) -> tuple[int, float]:
    """Answers greedily, past any end token. Returns the most blocks held, and the tokens a second."""
    if _PROMPT_TOKENS + tokens > runner.context_length:
        raise SetupError(f"an answer of {tokens} tokens does not fit the context of {runner.context_length}")
    metrics, proposer = VerifierMetrics(), LookupProposer() if lookup else None
    speculator = Speculator(
        FixedController(_LOOKUP_TOKENS), runner.config.vocab_size, proposer, None, metrics
    )
    verifier = Verifier(runner, speculator, STEP_TOKENS, len(prompts), metrics)
    peak, allocate = 0, verifier.pool.allocate

    def allocate_and_count() -> int:
        nonlocal peak
        block = allocate()
        peak = max(peak, verifier.pool.used)
        return block

    # At every allocation, since a peak may lie within a step.
    verifier.pool.allocate = allocate_and_count  # type: ignore[method-assign]
    sequences = [SequenceData(list(one), len(one), SamplingParams(temperature=0), b"") for one in prompts]
    for seq_data in sequences:
        verifier.add(Request(seq_data, tokens, lambda _: None))
    began = time.perf_counter()
    while verifier.step():
        pass
    seconds, generated = time.perf_counter() - began, sum(one.output_length for one in sequences)
    print(
        f"{f'budget {runner.budget.tokens}' if runner.budget else 'full cache'}: {generated} tokens in "
        f"{seconds:.1f} s, {generated / seconds:.1f} a second; at most {peak} of {runner.blocks} blocks; "
        f"{verifier.scheduler.preemptions} preemptions",
        flush=True,
    )
    return peak, generated / seconds


def blocks(setup: Setup, options: argparse.Namespace) -> None:
    """Lookup only saves time here: its drafts never take more slots than the answer will."""
    prompts, slots = setup.passages(1, _PROMPT_TOKENS), _PROMPT_TOKENS + options.tokens
    (budgeted, _), (full, _) = (
        serve(setup.load(slots, budget), prompts, options.tokens, lookup=True)
        for budget in (KvBudget(options.budget, setup.statistics), None)
    )
    print(f"the budget holds 1/{full / budgeted:.1f} of the blocks")


def throughput(setup: Setup, options: argparse.Namespace) -> None:
    """The pool is just large enough for the batch under the budget, and each answer alone would fill it."""
    budget, prompts = (
        KvBudget(options.budget, setup.statistics),
        setup.passages(options.batch, _PROMPT_TOKENS),
    )
    slots = options.batch * budget.limit
    (_, budgeted), (_, full) = (
        serve(setup.load(slots, one), prompts, slots - _PROMPT_TOKENS, lookup=False) for one in (budget, None)
    )
    print(f"the budget gives {budgeted / full:.2f}x the throughput")


def _positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for run, defaults in (
        (perplexity, {"calibration-tokens": 8192, "passages": 4, "tokens": 2048}),
        (blocks, {"calibration-tokens": 1024, "budget": 512, "tokens": 6000}),
        (throughput, {"calibration-tokens": 1024, "budget": 128, "batch": 6}),
    ):
        command = commands.add_parser(run.__name__)
        command.set_defaults(run=run)
        command.add_argument("model")
        command.add_argument("text", type=Path)
        command.add_argument("--threads", type=_positive)
        for name, default in defaults.items():
            command.add_argument(f"--{name}", type=_positive, default=default, help="default: %(default)s")
        if run is perplexity:
            command.add_argument("--budgets", type=_positive, nargs="+", default=[128, 256, 512])
    return parser.parse_args(arguments)


def main(arguments: list[str]) -> None:
    options = parse(arguments)
    folder = locate(options.model, weights=True)
    text = options.text.read_text(encoding="utf-8")
    tokens = read_tokenizer(folder).encode(text, add_special_tokens=False).ids
    if len(tokens) <= options.calibration_tokens:
        raise SetupError(f"{options.text} has only {len(tokens)} tokens")
    backend = create_backend(choose_backend(Compute(None, None, options.threads, None)))
    print(backend.identity, flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        statistics, split = Path(scratch) / "statistics.safetensors", -options.calibration_tokens
        statistics.write_bytes(calibrate(folder, backend, tokens[split:]).to_bytes())
        options.run(Setup(folder, backend, tokens[:split], str(statistics)), options)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (ForedraftError, OSError) as error:
        sys.exit(f"error: {error}")
