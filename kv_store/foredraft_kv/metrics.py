"""The metrics of the prefix cache and of KV transfer."""

from prometheus_client import CollectorRegistry, Counter, Histogram

from foredraft_common.telemetry import SECONDS_BUCKETS


class KvMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.prefix_tokens = Counter(
            "foredraft_prefix_tokens",
            "Reusable tokens, by where they were found.",
            ["tier"],
            registry=registry,
        )
        self.fetch_seconds = Histogram(
            "foredraft_kv_fetch_seconds",
            "The time to fetch a prefix.",
            ["tier"],
            buckets=SECONDS_BUCKETS,
            registry=registry,
        )
        self.declined = Counter(
            "foredraft_kv_fetches_declined",
            "Fetches left out or cut short because recomputing was quicker.",
            ["tier"],
            registry=registry,
        )
        self.transfers = Counter(
            "foredraft_kv_transfers", "Pieces between pods.", ["direction", "outcome"], registry=registry
        )
        self._bytes = Counter(
            "foredraft_kv_bytes", "KV bytes moved.", ["tier", "direction"], registry=registry
        )
        for tier in ("local", "peer", "redis", "miss"):
            self.prefix_tokens.labels(tier)

    def moved(self, tier: str, direction: str, size: int) -> None:
        self._bytes.labels(tier, direction).inc(size)
