"""A verifier's metrics."""

import functools
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram

from foredraft_common.telemetry import SECONDS_BUCKETS
from foredraft_engine.load_metrics import LoadMetrics
from foredraft_verifier.load_meter import LoadMeter
from foredraft_verifier.scheduling.request import Interruption
from foredraft_verifier.spec_decode.candidates import Source

# Deeper positions share one label.
_LAST_POSITION = 16
_PROPOSERS = {
    Source.GRAMMAR: "grammar",
    Source.LOOKUP: "lookup",
    Source.MODEL: "model",
    Source.LOOKUP | Source.MODEL: "both",
}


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
        self._verified = self._counter("draft_tokens", "Draft tokens verified.", "proposer", "position")
        self._accepted = self._counter("accepted_tokens", "Draft tokens accepted.", "proposer", "position")
        self._draft_counters = functools.cache(self._find_draft_counters)
        for cause in get_args(Interruption):
            self.recomputed_tokens.labels(cause)

    def count_draft(self, proposed_by: Source, depth: int, accepted: bool) -> None:
        verified_count, accepted_count = self._draft_counters(proposed_by, depth)
        verified_count.inc()
        if accepted:
            accepted_count.inc()

    def _find_draft_counters(self, proposed_by: Source, depth: int) -> tuple[Counter, Counter]:
        # A node that nobody vouched for only carries the draft model's later guesses.
        proposer = _PROPOSERS.get(proposed_by, "model")
        position = str(depth) if depth < _LAST_POSITION else f"{_LAST_POSITION}+"
        return self._verified.labels(proposer, position), self._accepted.labels(proposer, position)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"foredraft_{name}", meaning, labels, registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"foredraft_{name}", meaning, buckets=SECONDS_BUCKETS, registry=self.registry)
