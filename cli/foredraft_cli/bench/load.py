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
class Contender:
    run: Run
    target: Target
    options: Options


async def _send(
    contender: Contender,
    prompts: Sequence[Prompt],
    concurrency: int,
    rate: float | None,
    on_answer: Callable[[], None],
) -> None:
    slots = asyncio.Semaphore(len(prompts) if rate else concurrency)

    async def ask(prompt: Prompt) -> None:
        async with slots:
            contender.run.add(prompt, await measure(contender.target, prompt, contender.options))
        on_answer()

    # Poisson arrivals, the same for every contender.
    gaps = random.Random(0)
    started = due = time.monotonic()
    async with asyncio.TaskGroup() as group:
        for prompt in prompts:
            await asyncio.sleep(due - time.monotonic())
            group.create_task(ask(prompt))
            due += gaps.expovariate(rate) if rate else 0
    contender.run.seconds += time.monotonic() - started


async def drive(
    contenders: Sequence[Contender],
    prompts: Sequence[Prompt],
    concurrency: int,
    rate: float | None,
    on_answer: Callable[[], None],
) -> None:
    """One contender is under load at a time."""
    for one in contenders:
        warm_up = await measure(
            one.target, Prompt("", _WARM_UP), one.options | {"max_tokens": _WARM_UP_TOKENS}
        )
        if (
            warm_up.error
            and (first := await measure(one.target, prompts[0], one.options | {"max_tokens": 1})).error
        ):
            raise ForedraftError(f"{one.run.label} does not answer: {first.error}")
    # Taking turns prompt by prompt gives all contenders the same share of a machine's slow minutes.
    rounds = [[prompt] for prompt in prompts] if concurrency == 1 and not rate else [list(prompts)]
    for batch in rounds:
        for contender in contenders:
            await _send(contender, batch, concurrency, rate, on_answer)
