"""Exports the counters that the autoscaler reads to Prometheus, so that other autoscalers can use them."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from foredraft_proto.internal import member_pb2


class LoadMetrics(Collector):
    OF_DRAFTER: ClassVar = {"work_seconds": "Busy time that adding pods would divide."}
    OF_VERIFIER: ClassVar = OF_DRAFTER | {
        "turns": "Decode steps, counted once for each sequence.",
        "draftable_turns": "Decode steps that had spare room for a draft token.",
        "drafted_turns": "Decode steps that got a draft from the draft model.",
        "draft_gain_tokens": "Accepted tokens that only the draft model proposed.",
    }

    def __init__(self, totals: member_pb2.LoadTotals, descriptions: Mapping[str, str]) -> None:
        self._totals = totals
        self._descriptions = descriptions

    def collect(self) -> Iterator[CounterMetricFamily]:
        for name, description in self._descriptions.items():
            yield CounterMetricFamily(f"foredraft_{name}", description, getattr(self._totals, name))
