"""The answers of one server in one mode, their summary, and their file format."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from foredraft.errors import SetupError
from foredraft_cli.bench.prompts import Prompt
from foredraft_cli.bench.targets import Sample

FORMAT_VERSION = 1
ALL = "all"
_PERCENTILES = (50, 90, 99)


@dataclass(frozen=True)
class Entry:
    suite: str
    # Equal for two entries that asked for the same text.
    question: str
    sample: Sample


@dataclass
class Run:
    label: str
    settings: dict[str, Any]
    # The time for which the server had this run's requests.
    seconds: float = 0.0
    entries: list[Entry] = field(default_factory=list)

    def add(self, prompt: Prompt, sample: Sample) -> None:
        asked = [prompt.content, *(self.settings[name] for name in ("max_tokens", "temperature", "seed"))]
        self.entries.append(
            Entry(prompt.suite, hashlib.sha256(json.dumps(asked).encode()).hexdigest(), sample)
        )


@dataclass(frozen=True)
class Summary:
    """One suite of one run. `speedup` and `same_text` compare it with the first run, on shared prompts."""

    label: str
    suite: str
    requests: int
    failed: int
    tokens: int
    decode_tokens_per_s: float | None
    throughput_tokens_per_s: float | None
    tokens_per_step: float | None
    first_token_s: dict[str, float]
    per_token_s: dict[str, float]
    speedup: float | None
    compared: int
    same_text: int


def _ratio(over: float | None, under: float | None) -> float | None:
    return over / under if over is not None and under else None


def _decode_speed(samples: Sequence[Sample]) -> float | None:
    return _ratio(sum(one.tokens - 1 for one in samples), sum(one.decode_s for one in samples))


def _percentiles(values: Sequence[float]) -> dict[str, float]:
    """By nearest rank."""
    ranked = sorted(values)
    return {f"p{share}": ranked[-(-share * len(ranked) // 100) - 1] for share in _PERCENTILES if ranked}


def _summarize(run: Run, suite: str | None, baseline: Run) -> Summary:
    entries = [entry for entry in run.entries if suite in (None, entry.suite)]
    answered = [entry for entry in entries if entry.sample.error is None]
    samples = [entry.sample for entry in answered]
    questions = set() if run is baseline else {entry.question for entry in answered}
    theirs = [one for one in baseline.entries if one.question in questions and one.sample.error is None]
    their_texts = {entry.question: entry.sample.text for entry in theirs}
    ours = [entry for entry in answered if entry.question in their_texts]
    tokens = sum(sample.tokens for sample in samples)
    # Each request's first step is its prefill.
    steps = [sample.steps - 1 for sample in samples if sample.steps is not None]
    return Summary(
        label=run.label,
        suite=ALL if suite is None else suite,
        requests=len(entries),
        failed=len(entries) - len(answered),
        tokens=tokens,
        decode_tokens_per_s=_decode_speed(samples),
        throughput_tokens_per_s=_ratio(tokens, run.seconds) if suite is None else None,
        tokens_per_step=_ratio(tokens - len(samples), sum(steps)),
        first_token_s=_percentiles([sample.first_token_s for sample in samples]),
        per_token_s=_percentiles([one.decode_s / (one.tokens - 1) for one in samples if one.tokens > 1]),
        speedup=_ratio(*(_decode_speed([entry.sample for entry in side]) for side in (ours, theirs))),
        compared=len(ours),
        same_text=sum(entry.sample.text == their_texts[entry.question] for entry in ours),
    )


def summarize(runs: Sequence[Run]) -> list[Summary]:
    suites: list[str | None] = list(dict.fromkeys(entry.suite for run in runs for entry in run.entries))
    wanted = [*suites, None] if len(suites) > 1 else [None]
    summaries = [_summarize(run, suite, runs[0]) for suite in wanted for run in runs]
    return [summary for summary in summaries if summary.requests]


def to_json(runs: Sequence[Run]) -> str:
    summaries = [asdict(summary) for summary in summarize(runs)]
    return json.dumps({"version": FORMAT_VERSION, "summary": summaries, "runs": list(map(asdict, runs))})


def read_runs(path: Path) -> list[Run]:
    try:
        report = json.loads(path.read_bytes())
        if report["version"] != FORMAT_VERSION:
            raise SetupError(
                f"{path} has format version {report['version']}; this release reads {FORMAT_VERSION}"
            )
        runs = []
        for run in report["runs"]:
            entries = [
                Entry(one["suite"], one["question"], Sample(**one["sample"])) for one in run["entries"]
            ]
            runs.append(Run(run["label"], run["settings"], run["seconds"], entries))
        summarize(runs)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise SetupError(f"cannot read {path} as a benchmark's results: {error!r}") from None
    return runs
