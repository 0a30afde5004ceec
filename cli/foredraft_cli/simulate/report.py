"""A simulation's table, JSON and chart. Each says that it is simulated."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from foredraft_cli.display import print_table
from foredraft_cli.simulate.comparison import AUTOSCALER, PEAK_FLEET
from foredraft_cli.simulate.costs import CostModel
from foredraft_cli.simulate.outcome import Outcome, percentile
from foredraft_router.scaling import ScalingSettings

_FORMAT_VERSION = 1
_CHART_BINS = 240
_HEADINGS = (
    "SIMULATED",
    "WITHIN TARGET",
    "GPU-HOURS",
    "OF DRAFTERS",
    "VS PEAK",
    "VERIFIERS",
    "DELAY s p50/99",
    "PER TOKEN ms p50/99",
    "CACHED",
)


def _figures(outcome: Outcome) -> dict[str, Any]:
    verifiers = [counts.verifiers for counts in outcome.record.replica_counts]
    return {
        "requests": len(outcome.delays),
        "within_target": outcome.within_target,
        "gpu_hours": outcome.gpu_hours,
        "drafter_gpu_hours": outcome.drafter_gpu_hours,
        "fewest_verifiers": min(verifiers),
        "most_verifiers": max(verifiers),
        "delay_s": {f"p{rank}": percentile(outcome.delays, rank / 100) for rank in (50, 99)},
        "per_token_s": {f"p{rank}": percentile(outcome.token_seconds, rank / 100) for rank in (50, 99)},
        "cached_share": outcome.cached_share,
    }


def show_table(outcomes: Mapping[str, Outcome], costs: CostModel, settings: ScalingSettings) -> None:
    print(f"Simulated, not measured. Cost model: {costs.description}")
    print(
        f"Targets: the first token within {settings.first_token_seconds:g} s of when an idle verifier would "
        f"give it, then {settings.token_seconds * 1000:g} ms a token.\n"
    )
    peak, rows = outcomes.get(PEAK_FLEET), []
    for name, outcome in outcomes.items():
        one = _figures(outcome)
        rows.append(
            (
                name,
                # Rounded down, so that a goal that was missed never looks met.
                f"{math.floor(outcome.within_target * 1000 + 1e-9) / 10:.1f}%",
                f"{outcome.gpu_hours:.1f}",
                f"{outcome.drafter_gpu_hours:.1f}",
                f"{outcome.gpu_hours / peak.gpu_hours - 1:+.0%}" if peak else "-",
                "-".join(map(str, sorted({one["fewest_verifiers"], one["most_verifiers"]}))),
                "/".join(f"{value:.1f}" for value in one["delay_s"].values()),
                "/".join(f"{value * 1000:.0f}" for value in one["per_token_s"].values()),
                f"{outcome.cached_share:.0%}",
            )
        )
    print_table([_HEADINGS, *rows])


def show_decisions(outcome: Outcome) -> None:
    for at, pool, reason in outcome.record.decisions:
        print(f"{at:7.0f} s  {pool:8}  {reason}")
    print()


def to_json(outcomes: Mapping[str, Outcome], costs: CostModel, settings: ScalingSettings) -> str:
    runs = [
        {"name": name, **_figures(outcome), "replicas": _changes(outcome)}
        for name, outcome in outcomes.items()
    ]
    about = {"version": _FORMAT_VERSION, "simulated": True, "costs": costs.model_dump()}
    return json.dumps(about | {"settings": asdict(settings), "runs": runs}, indent=1)


def _changes(outcome: Outcome) -> list[dict[str, float]]:
    replica_counts = outcome.record.replica_counts
    changed = [now for before, now in itertools.pairwise(replica_counts) if before[1:] != now[1:]]
    return [counts._asdict() for counts in (replica_counts[0], *changed)]


def _by_bin(outcome: Outcome, values: Iterable[float], width: float) -> dict[float, list[float]]:
    """Groups a value of each request by the minute at which its bin starts."""
    bins = defaultdict(list)
    for request, value in zip(outcome.record.requests, values, strict=True):
        bins[request.arrival.at // width * width / 60].append(value)
    return bins


def save_chart(outcomes: Mapping[str, Outcome], settings: ScalingSettings, title: str, path: Path) -> None:
    # Imported late, because it is slow.
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    outcome = outcomes[AUTOSCALER]
    requests, replica_counts = outcome.record.requests, outcome.record.replica_counts
    width = max(1, math.ceil(requests[-1].arrival.at / _CHART_BINS))
    with rc_context({"text.parse_math": False, "svg.fonttype": "none", "font.size": 9}):
        figure = Figure(figsize=(9, 7.5), layout="constrained")
        figure.suptitle(f"Simulated, not measured: {title}")
        load, replicas, delay, token = panels = figure.subplots(4, sharex=True)

        tokens = _by_bin(
            outcome, (one.arrival.prompt_tokens + one.arrival.output_tokens for one in requests), width
        )
        load.bar(list(tokens), [sum(one) / width / 1000 for one in tokens.values()], width / 60, align="edge")
        load.set_ylabel("Load, 1,000 tokens/s")

        minutes = [counts.at / 60 for counts in replica_counts]
        replicas.step(minutes, [one.verifiers for one in replica_counts], where="post", label="verifiers")
        replicas.step(minutes, [one.drafters for one in replica_counts], where="post", label="drafters")
        if peak := outcomes.get(PEAK_FLEET):
            replicas.axhline(
                peak.record.replica_counts[0].verifiers,
                color="grey",
                linestyle=":",
                label="peak fleet's verifiers",
            )
        replicas.set_ylabel("Replicas")

        for axes, values, target, unit, label in (
            (delay, outcome.delays, settings.first_token_seconds, 1, "First-token delay, s"),
            (token, outcome.token_seconds, settings.token_seconds, 1000, "Time per token, ms"),
        ):
            bins = _by_bin(outcome, values, width)
            for rank in (50, 99):
                heights = [unit * percentile(one, rank / 100) for one in bins.values()]
                axes.plot(list(bins), heights, ".", markersize=4, label=f"p{rank}")
            axes.axhline(unit * target, color="red", linestyle="--", linewidth=1, label="target")
            axes.set_ylabel(label)
        token.set_xlabel("Minutes")
        for axes in panels:
            axes.set_ylim(bottom=0)
            axes.spines[["top", "right"]].set_visible(False)
        for axes in panels[1:]:
            axes.legend(loc="lower right", bbox_to_anchor=(1, 0.95), ncols=3, frameon=False)
        figure.savefig(path, dpi=100)
