"""A simulated cluster: one router with the real `RoutingPolicy`, and two pools that a scaler sizes."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from foredraft_cli.simulate.costs import CostModel
from foredraft_cli.simulate.drafter import Drafter
from foredraft_cli.simulate.pod import Pod, TracePrefix
from foredraft_cli.simulate.request import Request
from foredraft_cli.simulate.timeline import Timeline
from foredraft_cli.simulate.trace import Arrival
from foredraft_cli.simulate.verifier import Verifier
from foredraft_router.routing.members import Members
from foredraft_router.routing.placement import RoutingPolicy
from foredraft_router.scaling import Decision, Pool, PoolState

# As often as a router asks its pods, and as the autoscaler does.
_REPORT_SECONDS = 0.5
_DECISION_SECONDS = 3.0

Scaler = Callable[[float, Mapping[Pool, PoolState]], Mapping[Pool, Decision]]


@dataclass(frozen=True)
class Setup:
    """The pods that are ready at the start, and how the cluster runs. Without a scaler they stay."""

    verifiers: int
    drafters: int
    scaler: Scaler | None = None
    round_robin: bool = False
    colocated: bool = False


class ReplicaCounts(NamedTuple):
    """The pods that hold GPUs, loading and draining ones included."""

    at: float
    verifiers: int
    drafters: int


@dataclass
class Record:
    requests: list[Request] = field(default_factory=list)
    replica_counts: list[ReplicaCounts] = field(default_factory=list)
    decisions: list[tuple[float, Pool, str]] = field(default_factory=list)


class Cluster:
    def __init__(self, costs: CostModel, setup: Setup) -> None:
        self._costs, self._setup = costs, setup
        self._timeline, self._record = Timeline(), Record()
        self._members = Members([], "")
        self._placement = RoutingPolicy(self._members, seed=0)
        self._verifiers: dict[str, Verifier] = {}
        self._drafters: dict[str, Drafter] = {}
        self._pools: dict[Pool, Mapping[str, Pod]] = {
            Pool.VERIFIER: self._verifiers,
            Pool.DRAFTER: self._drafters,
        }
        self._under_way: dict[Request, None] = {}
        self._drafters_changed = False
        self._names, self._round_robin = itertools.count(1), itertools.count()

    def replay(self, trace: Sequence[Arrival]) -> Record:
        """Runs until the last answer has ended. Every request must fit a verifier's KV cache."""
        for pool, count in ((Pool.VERIFIER, self._setup.verifiers), (Pool.DRAFTER, self._setup.drafters)):
            for _ in range(count):
                self._make_ready(self._start(pool))
        for arrival in trace:
            self._timeline.at(arrival.at, partial(self._route, arrival))
        for tick in itertools.count():
            self._timeline.advance(now := tick * _REPORT_SECONDS)
            self._poll()
            if now % _DECISION_SECONDS == 0:
                self._scale()
                self._record.replica_counts.append(
                    ReplicaCounts(now, len(self._verifiers), len(self._drafters))
                )
                if now >= trace[-1].at and not self._under_way:
                    break
        return self._record

    def _route(self, arrival: Arrival) -> None:
        placement, prefix = self._placement, TracePrefix(arrival)
        ready = [peer for peer in self._members.verifiers if not peer.problem]
        if self._setup.round_robin:
            turn, drafters = (
                next(self._round_robin),
                [peer for peer in self._members.drafters if not peer.problem],
            )
            verifier, drafter = ready[turn % len(ready)], drafters[turn % len(drafters)] if drafters else None
        else:
            verifier, drafter = placement.best(ready, prefix), placement.drafter(prefix)
        source = placement.kv_source(verifier, prefix) if arrival.blocks else ""
        request = Request(arrival, arrival.prompt_tokens)
        if drafter:
            request.assign(self._drafters[drafter.address])
            drafter.expect(prefix)
        verifier.expect(prefix)
        self._under_way[request] = None
        self._record.requests.append(request)
        fetchable = self._verifiers[source].cached_tokens(arrival.blocks) if source else 0
        self._verifiers[verifier.address].receive(request, fetchable)

    def _end(self, request: Request) -> None:
        request.assign(None)
        del self._under_way[request]

    def _poll(self) -> None:
        if self._drafters_changed:
            self._drafters_changed = False
            for request in self._under_way:
                current = request.drafter
                if better := self._placement.better_drafter(current.peer if current else None):
                    request.assign(self._drafters[better.address])
                    self._drafters_changed = True
                elif current and current.draining:
                    request.assign(None)
        for pod in [*self._verifiers.values(), *self._drafters.values()]:
            peer = pod.peer
            if pod.draining and not peer.assigned:
                self._remove(pod)
            # An idle verifier that has said so has no news.
            elif pod.ready and (
                peer.assigned or peer.description.member.running or pod.name in self._drafters
            ):
                pod.report()

    def _scale(self) -> None:
        if not self._setup.scaler:
            return
        staying = {
            pool: [pod for pod in pods.values() if not pod.draining] for pool, pods in self._pools.items()
        }
        states = {}
        for pool, pods in staying.items():
            answers = {pod.name: pod.peer.description for pod in self._pools[pool].values() if pod.ready}
            ready = sum(pod.ready for pod in pods)
            states[pool] = PoolState(desired=len(pods), ready=ready, loading=len(pods) - ready, pods=answers)
        for pool, decision in self._setup.scaler(self._timeline.now, states).items():
            if decision.replicas != len(staying[pool]):
                self._record.decisions.append((self._timeline.now, pool, decision.reason))
                self._resize(pool, staying[pool], decision)

    def _resize(self, pool: Pool, pods: list[Pod], decision: Decision) -> None:
        for _ in range(decision.replicas - len(pods)):
            pod = self._start(pool)
            self._timeline.at(self._timeline.now + pod.cost.loading_seconds, partial(self._make_ready, pod))
        # The order of a ReplicaSet: those not ready, then the cheapest, then the youngest.
        pods.sort(key=lambda pod: (pod.ready, decision.removal_costs.get(pod.name, 0), -pod.started_at))
        for pod in pods[: max(0, len(pods) - decision.replicas)]:
            pod.draining = True
            if pod.ready:
                pod.report()
                self._drafters_changed |= pool == Pool.DRAFTER

    def _start(self, pool: Pool) -> Pod:
        name, switches = f"{pool}-{next(self._names)}", self._members.switches
        if pool == Pool.DRAFTER:
            self._drafters[name] = Drafter(name, self._costs.drafter, self._timeline, switches)
        else:
            self._verifiers[name] = Verifier(
                name, self._costs, self._timeline, switches, self._setup.colocated, self._end
            )
        return self._pools[pool][name]

    def _make_ready(self, pod: Pod) -> None:
        if not pod.draining:
            pod.ready = True
            self._members.add(pod.peer)
            pod.report()
            self._drafters_changed |= pod.name in self._drafters

    def _remove(self, pod: Pod) -> None:
        del (self._drafters if pod.name in self._drafters else self._verifiers)[pod.name]
        if pod.ready:
            self._members.remove(pod.peer)
