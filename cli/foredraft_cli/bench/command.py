"""The command's flags."""

import asyncio
import itertools
import os
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from foredraft import Options
from foredraft.errors import SetupError
from foredraft_cli import flags
from foredraft_cli.bench import report
from foredraft_cli.bench.load import Variant, drive
from foredraft_cli.bench.prompts import BUILT_IN, Prompt, read_prompts
from foredraft_cli.bench.runs import Run, read_runs, summarize, to_json
from foredraft_cli.bench.targets import connect

_CHART_SUFFIXES = (".png", ".svg", ".pdf")
_INTERRUPTED_STATUS = 130


def _check_outputs(json_file: Path | None, chart: Path | None) -> None:
    for path in filter(None, (json_file, chart)):
        if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise SetupError(f"cannot write {path}")
    if chart and chart.suffix.lower() not in _CHART_SUFFIXES:
        raise SetupError(f"--chart must end in one of {', '.join(_CHART_SUFFIXES)}")


def _name_apart(runs: Sequence[Run]) -> None:
    taken = set()
    for run in runs:
        names = itertools.chain([run.label], (f"{run.label} ({number})" for number in itertools.count(2)))
        run.label = next(name for name in names if name not in taken)
        taken.add(run.label)


async def _measure(
    targets: Sequence[str],
    modes: Sequence[flags.Speculation],
    prompts: Sequence[Prompt],
    settings: dict[str, Any],
    runs: list[Run],
) -> None:
    """Adds to `runs` as it goes, so that an interruption loses no answer."""
    variants = []
    async with AsyncExitStack() as stack:
        for given in targets:
            label, _, address = given.rpartition("=")
            if "://" not in address:
                flags.check_address(address)
            target = await stack.enter_async_context(connect(address, settings["model"]))
            # Other servers need not know the field, so a URL gets it only on request.
            default = [None] if "://" in address else [flags.Speculation.off, flags.Speculation.auto]
            for mode in modes or default:
                options = Options(
                    model=settings["model"],
                    max_tokens=settings["max_tokens"],
                    temperature=settings["temperature"],
                    seed=settings["seed"],
                    speculation=mode.value if mode else None,
                )
                name = f"{label or address} {mode or ''}".strip()
                runs.append(Run(name, settings | {"speculation": mode}))
                variants.append(Variant(runs[-1], target, options))

        console, total, answered = Console(stderr=True), len(variants) * len(prompts), itertools.count(1)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        # Redrawn only between answers, so that drawing disturbs no timing.
        bar = Progress(*columns, console=console, auto_refresh=False, disable=not console.is_terminal)
        task = stack.enter_context(bar).add_task("Requests", total=total)

        def advance() -> None:
            done = next(answered)
            bar.update(task, completed=done, refresh=True)
            if bar.disable and done * 10 // total > (done - 1) * 10 // total:
                print(f"{done} of {total} requests done", file=sys.stderr)

        await drive(variants, prompts, settings["concurrency"], settings["rate"], advance)


def bench(
    targets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[[LABEL=]TARGET]...",
            help=f"A router's HOST:PORT, or an OpenAI-compatible URL. Default: {flags.ADDRESS}.",
        ),
    ] = None,
    prompts: Annotated[Path | None, typer.Option(help="A JSON Lines file. Default: a built-in set.")] = None,
    suite: Annotated[list[str] | None, typer.Option(help="Only this suite. Repeatable.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="The most prompts from each suite.")] = None,
    concurrency: Annotated[int | None, typer.Option(min=1, help="Requests at once. Default: 1.")] = None,
    rate: Annotated[
        float | None, typer.Option(help="Poisson arrivals a second, with no limit at once.")
    ] = None,
    speculation: Annotated[
        list[flags.Speculation] | None,
        typer.Option(help="Repeatable. Default: off and auto for HOST:PORT; not sent to a URL."),
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    seed: Annotated[int, typer.Option(help="Every request's seed.")] = 0,
    model: Annotated[str | None, typer.Option(help="The served name. Default: the server's first.")] = None,
    compare: Annotated[
        list[Path] | None,
        typer.Option(help="Earlier --json results to list first. Without a TARGET, nothing is sent."),
    ] = None,
    json_file: Annotated[
        Path | None, typer.Option("--json", help="Write every answer and figure here.")
    ] = None,
    chart: Annotated[Path | None, typer.Option(help="Write a .png, .svg or .pdf chart here.")] = None,
) -> None:
    """Measure servers side by side. Each run is compared with the first."""
    if rate is not None and (concurrency or not 0 < rate < float("inf")):
        raise SetupError("--rate must be a positive number, and cannot go with --concurrency")
    _check_outputs(json_file, chart)
    runs = [run for path in compare or () for run in read_runs(path)]
    interrupted = False
    if targets or not compare:
        settings = {
            "model": model,
            "max_tokens": max_tokens,
            "temperature": temperature,
            "seed": seed,
            "concurrency": concurrency or 1,
            "rate": rate,
        }
        chosen = read_prompts(prompts or BUILT_IN, suite or (), limit)
        if concurrency and concurrency > len(chosen):
            print(
                f"warning: each prompt is sent once, so at most {len(chosen)} requests run at once, not "
                f"{concurrency}; give more with --prompts",
                file=sys.stderr,
            )
        earlier = len(runs)
        try:
            asyncio.run(_measure(targets or [flags.ADDRESS], speculation or (), chosen, settings, runs))
        except KeyboardInterrupt:
            if not any(run.entries for run in runs[earlier:]):
                raise
            interrupted = True
    _name_apart(runs)
    summaries = summarize(runs)
    if not summaries:
        raise SetupError("the results hold no requests")
    report.show_table(summaries)
    if json_file:
        json_file.write_text(to_json(runs), encoding="utf-8")
    if chart:
        report.save_chart(summaries, chart)
    if interrupted:
        print("interrupted: the figures cover only the requests that had ended", file=sys.stderr)
        raise typer.Exit(_INTERRUPTED_STATUS)
    if errors := [entry.sample.error for run in runs for entry in run.entries if entry.sample.error]:
        raise SetupError(f"{len(errors)} requests failed; the first with: {errors[0]}")
