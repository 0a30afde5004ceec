"""A verifier's metrics."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import get_args

import numpy as np
from numpy.typing import NDArray
from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from foredraft_common.telemetry import SECONDS_BUCKETS
from foredraft_engine import _batch
from foredraft_engine.load_metrics import LoadMetrics
from foredraft_verifier.load_meter import LoadMeter
from foredraft_verifier.scheduling.request import Interruption

# A node that nobody vouched for only carries the draft model's later guesses, so the rest count as "model".
_PROPOSERS = {_batch.GRAMMAR: "grammar", _batch.LOOKUP: "lookup", _batch.LOOKUP | _batch.MODEL: "both"}


class _DraftCounts(Collector):
    def __init__(self, counts: NDArray[np.int64]) -> None:
        self._counts = counts

    def collect(self) -> Iterator[CounterMetricFamily]:
        totals: defaultdict[tuple[str, str], NDArray[np.int64]] = defaultdict(lambda: np.zeros(2, np.int64))
        last_depth = self._counts.shape[1] - 1
        for sources, depth in np.argwhere(self._counts[..., 0]).tolist():
            position = f"{depth}+" if depth == last_depth else str(depth)
            totals[_PROPOSERS.get(sources, "model"), position] += self._counts[sources, depth]
        for column, (name, verb) in enumerate((("draft", "verified"), ("accepted", "accepted"))):
            family = CounterMetricFamily(
                f"foredraft_{name}_tokens", f"Draft tokens {verb}.", labels=("proposer", "position")
            )
            for labels, counts in totals.items():
                family.add_metric(labels, int(counts[column]))
            yield family


class _ExpertCache(Collector):
    _MEANINGS = (
        ("hits", "Experts that a step found in the cache."),
        ("misses", "Experts that a step had to wait for."),
        ("prefetch_hits", "Hits on experts that were fetched ahead."),
        ("loaded_bytes", "Bytes of experts moved into the cache."),
    )

    def __init__(self, read: Callable[[], Sequence[int]]) -> None:
        self._read = read

    def collect(self) -> Iterator[CounterMetricFamily]:
        for (name, meaning), count in zip(self._MEANINGS, self._read(), strict=True):
            yield CounterMetricFamily(f"foredraft_expert_cache_{name}", meaning, count)


class VerifierMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.load = LoadMeter()
        self.registry.register(LoadMetrics(self.load.totals, LoadMetrics.OF_VERIFIER))
        self.prefill_tokens = self._counter("prefill_tokens", "Prompt tokens computed.")
        self.generated_tokens = self._counter("generated_tokens", "Tokens generated.")
        self.recomputed_tokens = self._counter("recomputed_tokens", "Tokens computed again.", "cause")
        self.preemptions = self._counter("preemptions", "Requests that gave up their blocks.")
        self.compactions = self._counter("compactions", "Times that a request was cut back to the KV budget.")
        self.handovers = self._counter("handovers", "Sequences handed over or taken over.", "direction")
        self.late_drafts = self._counter("late_drafts", "Batches of drafts that missed their deadline.")
        self.step_seconds = self._histogram("step_seconds", "The model's time for a step.")
        self.draft_wait_seconds = self._histogram("draft_wait_seconds", "A step's wait for the draft model.")
        self.queue_seconds = self._histogram("queue_seconds", "The wait for a slot in the batch.")
        for cause in get_args(Interruption):
            self.recomputed_tokens.labels(cause)

    def report_drafts(self, counts: NDArray[np.int64]) -> None:
        """`counts` is `[proposers, depth, verified or accepted]`, and is read at every scrape."""
        self.registry.register(_DraftCounts(counts))

    def report_expert_cache(self, read: Callable[[], Sequence[int]]) -> None:
        """`read` returns `ExpertCounts`."""
        self.registry.register(_ExpertCache(read))

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"foredraft_{name}", meaning, labels, registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"foredraft_{name}", meaning, buckets=SECONDS_BUCKETS, registry=self.registry)
