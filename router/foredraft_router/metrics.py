"""A router's metrics."""

import bisect
import collections
import itertools
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from foredraft_common.telemetry import SECONDS_BUCKETS
from foredraft_router.admission.tenants import Tenant, Tenants


class _LoopHistogram(Collector):
    """A histogram for one thread. It takes no lock, which would cost more than a token's other work."""

    def __init__(self, name: str, meaning: str) -> None:
        self._name, self._meaning = name, meaning
        self._counts = [0] * (len(SECONDS_BUCKETS) + 1)
        self._sum = 0.0

    def observe(self, seconds: float, times: int) -> None:
        self._counts[bisect.bisect_left(SECONDS_BUCKETS, seconds)] += times
        self._sum += seconds * times

    def collect(self) -> Iterator[HistogramMetricFamily]:
        bounds = [*(str(float(bound)) for bound in SECONDS_BUCKETS), "+Inf"]
        buckets = list(zip(bounds, itertools.accumulate(self._counts), strict=True))
        yield HistogramMetricFamily(self._name, self._meaning, buckets, self._sum)


class _Family(Collector):
    def __init__(self, family: CounterMetricFamily) -> None:
        self._family = family

    def collect(self) -> Iterator[CounterMetricFamily]:
        yield self._family


class RouterMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("foredraft_requests", "Requests that ended.", ["outcome"], registry=registry)
        self.moves = Counter(
            "foredraft_moves", "Sequences that went on at another pod.", ["cause"], registry=registry
        )
        self._tokens = {
            named: Counter("foredraft_tenant_tokens", "Tokens used.", ["tenant", "kind"], registry=None)
            for named in (False, True)
        }
        # With the adapter's limit at the time, which so outlasts its entry in the file of keys.
        self._adapter_requests = collections.Counter[tuple[str, frozenset[str] | None]]()
        self.members = Gauge("foredraft_members", "Known pods.", ["role", "state"], registry=registry)
        self.first_token_seconds = self._histogram("first_token_seconds", "The time to the first token.")
        self.token_seconds = self._histogram("token_seconds", "A request's mean time for each later token.")
        self.request_seconds = self._histogram("request_seconds", "The time to a whole answer.")
        self.inter_token_seconds = _LoopHistogram("foredraft_inter_token_seconds", "The time between tokens.")
        registry.register(self.inter_token_seconds)
        for cause in ("failover", "drain", "prefill", "drafter"):
            self.moves.labels(cause)

    def count_tokens(self, tenant: str, kind: str, tokens: int) -> None:
        self._tokens[True].labels(tenant, kind).inc(tokens)
        self._tokens[False].labels("", kind).inc(tokens)

    def count_adapter_request(self, adapter: str, limit: frozenset[str] | None) -> None:
        self._adapter_requests[adapter, limit] += 1

    def render(self, reader: Tenant | None, tenants: Tenants) -> bytes:
        """Names that the reader may not see are summed under an empty one. A None reader has no key."""
        counts = collections.Counter[str]()
        for (adapter, limit), count in self._adapter_requests.items():
            limits = [one for one in (limit, tenants.limit_of(adapter)) if one is not None]
            shown = not limits or (reader and (reader.admin or all(map(reader.is_within, limits))))
            counts[adapter if shown else ""] += count
        requests = CounterMetricFamily("foredraft_adapter_requests", "Requests started.", labels=["adapter"])
        for adapter, count in counts.items():
            requests.add_metric([adapter], count)
        parts: list[Collector] = [self.registry, self._tokens[bool(reader)], _Family(requests)]
        return b"".join(map(generate_latest, parts))

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"foredraft_{name}", meaning, buckets=SECONDS_BUCKETS, registry=self.registry)
