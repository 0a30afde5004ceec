"""How a process joins a cluster."""

from dataclasses import dataclass, field

from foredraft_common.secret import ClusterSecret


@dataclass(frozen=True)
class RedisSettings:
    url: str = field(repr=False)
    secret: ClusterSecret
    # If set, pods announce themselves under this name, and routers look for them there.
    deployment: str = ""


@dataclass(frozen=True)
class PodSettings:
    """For a verifier or a drafter.

    Attributes:
        advertise: The host that peers should call. Empty derives it from the one listened on.
        http_port: Where metrics are served.
        stall_seconds: A step that takes longer fails the liveness check.
    """

    redis: RedisSettings | None = None
    advertise: str = ""
    http_port: int = 0
    stall_seconds: float = 300
