"""The command's flags."""

import logging
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from foredraft.errors import SetupError

_CHART_SUFFIXES = (".png", ".svg", ".pdf")
_MOST_PODS = 1000
_MOST_REQUESTS = 5_000_000
_HPA_TARGETS = (1.0, 2.0, 4.0, 8.0)


def _check_outputs(json_file: Path | None, chart: Path | None) -> None:
    for path in filter(None, (json_file, chart)):
        if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise SetupError(f"cannot write {path}")
    if chart and chart.suffix.lower() not in _CHART_SUFFIXES:
        raise SetupError(f"--chart must end in one of {', '.join(_CHART_SUFFIXES)}")


def _pods(least: int, meaning: str) -> typer.models.OptionInfo:
    return typer.Option(min=least, max=_MOST_PODS, metavar="N", help=meaning)  # type: ignore[no-any-return]


def _seconds(meaning: str) -> typer.models.OptionInfo:
    return typer.Option(metavar="SECONDS", help=meaning)  # type: ignore[no-any-return]


def simulate(
    trace: Annotated[Path, typer.Argument(help="Mooncake's JSON lines, or Azure's CSV.")],
    costs: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A cost model. Default: Llama 70B on four H100s.")
    ] = None,
    min_verifiers: Annotated[int, _pods(1, "The fewest verifiers.")] = 1,
    max_verifiers: Annotated[int, _pods(1, "The most verifiers.")] = _MOST_PODS,
    min_drafters: Annotated[int, _pods(0, "The fewest drafters.")] = 0,
    max_drafters: Annotated[int, _pods(0, "The most drafters.")] = _MOST_PODS,
    start: Annotated[
        int | None, _pods(1, "Verifiers at the start. Default: those of the peak fleet.")
    ] = None,
    first_token_seconds: Annotated[float | None, _seconds("The target for the first token's delay.")] = None,
    token_seconds: Annotated[float | None, _seconds("The target for each later token.")] = None,
    scale_down_seconds: Annotated[float | None, _seconds("How long a pool keeps what it needed.")] = None,
    utilization: Annotated[float | None, typer.Option(help="The share of a pod to plan for.")] = None,
    copies: Annotated[int, typer.Option(min=1, help="Replay this many copies of the trace at once.")] = 1,
    duration: Annotated[float | None, _seconds("Replay only this much of the trace.")] = None,
    baselines: Annotated[bool, typer.Option(help="Replay the alternatives too.")] = True,
    hpa_requests: Annotated[
        list[float] | None,
        typer.Option(min=0.01, help="The HPA baseline's requests a pod, once for each. Default: 1, 2, 4, 8."),
    ] = None,
    explain: Annotated[bool, typer.Option("--explain", help="Print the reason for each change.")] = False,
    chart: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Chart load, replicas and latency.")
    ] = None,
    json_file: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Save the figures.")
    ] = None,
) -> None:
    """Replay a trace through the real routing and scaling code, with a cost model in place of the engine.

    Settings that are not given have the autoscaler's defaults.
    """
    # Imported late, so that other commands start fast.
    from foredraft_cli.simulate import report
    from foredraft_cli.simulate.comparison import AUTOSCALER, GOAL, PEAK_FLEET, Comparison
    from foredraft_cli.simulate.costs import BUILT_IN, read_costs
    from foredraft_cli.simulate.trace import multiply, read_trace
    from foredraft_router.scaling import Bounds, ScalingSettings

    _check_outputs(json_file, chart)
    model = read_costs(costs or BUILT_IN)
    given = {
        "first_token_seconds": first_token_seconds,
        "token_seconds": token_seconds,
        "scale_down_seconds": scale_down_seconds,
        "utilization": utilization,
        "loading_seconds": model.verifier.loading_seconds or None,
    }
    settings = ScalingSettings(
        verifiers=Bounds(min_verifiers, max_verifiers),
        drafters=Bounds(min_drafters, max_drafters),
        prefill=None,
        **{name: value for name, value in given.items() if value is not None},
    )
    if start is not None and start != settings.verifiers.clamp(start):
        raise SetupError(f"--start must be from {min_verifiers} to {max_verifiers}, not {start}")
    if duration is not None and not duration > 0:
        raise SetupError(f"--duration must be a positive number, not {duration}")
    if not all(target > 0 for target in hpa_requests or ()):
        raise SetupError("--hpa-requests must be a positive number")
    arrivals = [one for one in read_trace(trace) if duration is None or one.at < duration]
    if len(arrivals) * copies > _MOST_REQUESTS:
        raise SetupError(f"that is more than {_MOST_REQUESTS:,} requests: lower --copies or --duration")
    comparison = Comparison(multiply(arrivals, copies), model, settings)

    # The router's code would log each simulated pod that comes and goes.
    logging.getLogger("foredraft_router.routing.peer").setLevel(logging.ERROR)
    print(f"Simulating {len(arrivals) * copies:,} requests over {arrivals[-1].at:,.0f} s", file=sys.stderr)
    start = start or comparison.peak_verifiers()
    outcomes = {AUTOSCALER: comparison.autoscaled(start)}
    if baselines:
        outcomes |= comparison.baselines(start, hpa_requests or _HPA_TARGETS)
    if explain:
        report.show_decisions(outcomes[AUTOSCALER])
    report.show_table(outcomes, model, settings)
    if (peak := outcomes.get(PEAK_FLEET)) and min(peak.within_target, peak.within_target_at_peak) < GOAL:
        print(f"\nNo fixed fleet of up to {max_verifiers} verifiers keeps {GOAL:.0%} on target at the peak.")
    if json_file:
        json_file.write_text(report.to_json(outcomes, model, settings))
    if chart:
        report.save_chart(outcomes, settings, trace.name, chart)
