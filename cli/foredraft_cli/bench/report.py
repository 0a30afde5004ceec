"""A benchmark's table and chart."""

from collections.abc import Sequence
from pathlib import Path

from foredraft_cli.bench.runs import Summary
from foredraft_cli.display import print_table

_HEADINGS = (
    "SUITE",
    "RUN",
    "ANSWERED",
    "DECODE tok/s",
    "SPEED-UP",
    "TOTAL tok/s",
    "tok/STEP",
    "FIRST TOKEN ms p50/90/99",
    "PER TOKEN ms p50/90/99",
    "SAME TEXT",
)


def _number(value: float | None, pattern: str) -> str:
    return "-" if value is None else pattern.format(value)


def _milliseconds(percentiles: dict[str, float], decimals: int) -> str:
    return "/".join(f"{1000 * value:.{decimals}f}" for value in percentiles.values()) or "-"


def show_table(summaries: Sequence[Summary]) -> None:
    rows = [
        (
            one.suite,
            one.label,
            f"{one.requests - one.failed}/{one.requests}",
            _number(one.decode_tokens_per_s, "{:.1f}"),
            _number(one.speedup, "{:.2f}x"),
            _number(one.throughput_tokens_per_s, "{:.1f}"),
            _number(one.tokens_per_step, "{:.2f}"),
            _milliseconds(one.first_token_s, 0),
            _milliseconds(one.per_token_s, 1),
            f"{one.same_text}/{one.compared}" if one.compared else "-",
        )
        for one in summaries
    ]
    print_table([_HEADINGS, *rows])


def save_chart(summaries: Sequence[Summary], path: Path) -> None:
    # Imported late, because it is slow.
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    suites = list(dict.fromkeys(one.suite for one in summaries))
    labels = list(dict.fromkeys(one.label for one in summaries))
    width = 0.85 / len(labels)
    with rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        figure = Figure(figsize=(max(6.0, 0.33 * len(suites) * len(labels) + 1), 4), layout="constrained")
        axes = figure.subplots()
        for place, label in enumerate(labels):
            own = [one for one in summaries if one.label == label]
            middles = [suites.index(one.suite) + (place - (len(labels) - 1) / 2) * width for one in own]
            bars = axes.bar(middles, [one.decode_tokens_per_s or 0 for one in own], width, label=label)
            axes.bar_label(bars, fmt="%.0f", fontsize=8)
        axes.set_xticks(range(len(suites)), suites)
        axes.set_ylabel("Decode speed of a request, tokens/s")
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside upper center", ncols=min(3, len(labels)), frameon=False)
        figure.savefig(path, dpi=120)
