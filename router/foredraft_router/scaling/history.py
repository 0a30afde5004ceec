"""Turns a pool's Describe answers into its load over the latest window."""

from collections import deque
from dataclasses import dataclass, field

from foredraft_proto.internal import member_pb2
from foredraft_router.scaling.state import PoolState

_TOTALS = tuple(member_pb2.LoadTotals.DESCRIPTOR.fields_by_name)


@dataclass(frozen=True)
class Sample:
    """The whole pool, between two observations. `added` is what its totals grew by; levels are the last."""

    seconds: float
    added: member_pb2.LoadTotals = field(default_factory=member_pb2.LoadTotals)
    requests: float = 0.0
    backlog_tokens: float = 0.0
    # In pods' worth.
    batch_slots_wanted: float = 0.0
    kv_wanted: float = 0.0


class History:
    def __init__(self, window_seconds: float) -> None:
        self.samples: deque[Sample] = deque()
        self._window_seconds = window_seconds
        self._last: dict[str, member_pb2.LoadTotals] = {}
        self._last_time = 0.0

    @property
    def seconds(self) -> float:
        return sum(sample.seconds for sample in self.samples)

    def total(self, name: str) -> float:
        """How much one of the totals grew within the window."""
        return float(sum(getattr(sample.added, name) for sample in self.samples))

    def ratio(self, name: str, per: str) -> float:
        whole = self.total(per)
        return self.total(name) / whole if whole else 0.0

    def mean(self, name: str) -> float:
        """The mean of one of the samples' levels."""
        return float(sum(getattr(sample, name) * sample.seconds for sample in self.samples) / self.seconds)

    def observe(self, now: float, state: PoolState) -> bool:
        """Returns False, and forgets the window, if too few pods report to judge the pool by."""
        reports = {pod.instance_id: pod for pod in state.pods.values() if pod.HasField("load")}
        last, seconds = self._last, now - self._last_time
        if last and seconds <= 0:
            return bool(self.samples)
        self._last, self._last_time = {}, now
        for instance, pod in reports.items():
            self._last[instance] = member_pb2.LoadTotals()
            self._last[instance].CopyFrom(pod.load.totals)
        serving = sum(not pod.draining for pod in reports.values())
        followed = [
            (pod.load.totals, last[instance]) for instance, pod in reports.items() if instance in last
        ]
        if not followed or not serving or 2 * serving < state.ready:
            self.samples.clear()
            return False

        # Silent pods are taken to be like the others.
        scale, pods = max(1.0, state.ready / serving), reports.values()
        added = {
            name: scale * sum(max(0.0, getattr(new, name) - getattr(old, name)) for new, old in followed)
            for name in _TOTALS
        }
        self.samples.append(
            Sample(
                seconds,
                member_pb2.LoadTotals(**added),
                scale * sum(pod.member.running for pod in pods),
                scale * sum(pod.load.backlog_tokens for pod in pods),
                scale
                * sum(pod.member.running / pod.load.batch_slots for pod in pods if pod.load.batch_slots),
                scale * sum(pod.load.kv_blocks_wanted / max(1, pod.member.kv_blocks_total) for pod in pods),
            )
        )
        while self.seconds - self.samples[0].seconds >= self._window_seconds:
            self.samples.popleft()
        return True
