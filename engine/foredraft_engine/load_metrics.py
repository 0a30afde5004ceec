"""Shows Prometheus the sums that the autoscaler reads, so that others can scale by them too."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from foredraft_proto.internal import member_pb2


class LoadMetrics(Collector):
    OF_DRAFTER: ClassVar = {"work_seconds": "Time that more pods would share."}
    OF_VERIFIER: ClassVar = OF_DRAFTER | {
        "turns": "One for each decoding choice in each step.",
        "draftable_turns": "Turns with a cheap row for a draft model's guess.",
        "drafted_turns": "Turns that got a draft from the draft model.",
        "draft_gain_tokens": "Accepted tokens that only the draft model foresaw.",
    }

    def __init__(self, totals: member_pb2.LoadTotals, meanings: Mapping[str, str]) -> None:
        self._totals = totals
        self._meanings = meanings

    def collect(self) -> Iterator[CounterMetricFamily]:
        for name, meaning in self._meanings.items():
            yield CounterMetricFamily(f"foredraft_{name}", meaning, getattr(self._totals, name))
