"""What the scaling policy is told, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from foredraft_proto.internal import member_pb2


class Pool(StrEnum):
    VERIFIER = "verifier"
    PREFILL = "prefill"
    DRAFTER = "drafter"


@dataclass(frozen=True, kw_only=True)
class PoolState:
    """One pool at one moment. Pods that are being removed are in none of the counts.

    Attributes:
        desired: The replica count that is set now.
        ready: Pods that can take work.
        loading: Pods that have a node, and are not ready yet.
        pending: Pods that no node has room for.
        pods: The latest Describe answer of each pod that gave one, by any name that stays the same.
    """

    desired: int
    ready: int
    loading: int = 0
    pending: int = 0
    pods: Mapping[str, member_pb2.DescribeResponse] = field(default_factory=dict)


@dataclass(frozen=True)
class Decision:
    """What one pool should be.

    Attributes:
        replicas: The count to set. It equals `desired` when nothing should change.
        reason: One sentence, with the numbers behind the count.
        removal_costs: For each of `pods`: the cheapest should go first. An idle pod costs 0. All fit 32 bits.
    """

    replicas: int
    reason: str
    removal_costs: Mapping[str, int]


@dataclass(frozen=True, order=True)
class Need:
    """How many pods one signal asks for, and why, as a clause."""

    pods: float
    why: str
