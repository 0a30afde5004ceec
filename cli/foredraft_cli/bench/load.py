"""Sends prompts at a fixed concurrency or arrival rate."""

import asyncio
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from foredraft import ForedraftError, Options
from foredraft_cli.bench.prompts import Prompt
from foredraft_cli.bench.runs import Run
from foredraft_cli.bench.targets import Target, measure

_WARM_UP = "Counting from one: one, two, three,"
_WARM_UP_TOKENS = 8


@dataclass(frozen=True)
class Variant:
    """One server with one set of request options."""

    run: Run
    target: Target
    options: Options


async def _send(
    variant: Variant,
    prompts: Sequence[Prompt],
    concurrency: int,
    rate: float | None,
    on_answer: Callable[[], None],
) -> None:
    slots = asyncio.Semaphore(len(prompts) if rate else concurrency)

    async def ask(prompt: Prompt) -> None:
        async with slots:
            variant.run.add(prompt, await measure(variant.target, prompt, variant.options))
        on_answer()

    # Poisson arrivals, the same for every variant.
    gaps = random.Random(0)
    started = due = time.monotonic()
    async with asyncio.TaskGroup() as group:
        for prompt in prompts:
            await asyncio.sleep(due - time.monotonic())
            group.create_task(ask(prompt))
            due += gaps.expovariate(rate) if rate else 0
    variant.run.seconds += time.monotonic() - started


async def drive(
    variants: Sequence[Variant],
    prompts: Sequence[Prompt],
    concurrency: int,
    rate: float | None,
    on_answer: Callable[[], None],
) -> None:
    """One variant is under load at a time."""
    for one in variants:
        warm_up = await measure(
            one.target, Prompt("", _WARM_UP), one.options | {"max_tokens": _WARM_UP_TOKENS}
        )
        if (
            warm_up.error
            and (first := await measure(one.target, prompts[0], one.options | {"max_tokens": 1})).error
        ):
            raise ForedraftError(f"{one.run.label} does not answer: {first.error}")
    # Alternating prompt by prompt spreads a machine's slow periods evenly over the variants.
    rounds = [[prompt] for prompt in prompts] if concurrency == 1 and not rate else [list(prompts)]
    for batch in rounds:
        for variant in variants:
            await _send(variant, batch, concurrency, rate, on_answer)
