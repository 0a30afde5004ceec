"""What an operator tells the scaling policy."""

import math
from dataclasses import dataclass, fields

from foredraft.errors import SetupError

_SHARES = ("utilization", "kv_utilization", "max_undrafted_share")


@dataclass(frozen=True)
class Bounds:
    minimum: int
    maximum: int

    def clamp(self, replicas: int) -> int:
        return max(self.minimum, min(self.maximum, replicas))


@dataclass(frozen=True, kw_only=True)
class ScalingSettings:
    """Raises `SetupError` for a value that makes no sense.

    Attributes:
        verifiers: At least one.
        drafters: None if there is no such pool. A minimum of 0 lets it scale to zero.
        prefill: None if there is no such pool. Otherwise at least one.
        first_token_seconds: The target for the time to the first token.
        token_seconds: The target for the mean time of each later token.
        window_seconds: Load is averaged over this long.
        loading_seconds: How long a new pod takes to become ready.
        scale_down_seconds: A pool keeps the most that it needed within this long.
        drafter_retry_seconds: Drafters whose drafts were useless are tried again after this long.
        utilization: The share of a pod's compute, and of its batch slots, to plan for.
        kv_utilization: The share of a verifier's KV cache to plan for.
        min_draft_gain: Drafting pays if it could add this many tokens to a request's step.
        max_draft_wait: Drafters are short if verifiers wait for them longer than this times their own steps,
        max_undrafted_share: or if more than this share of the drafts that had room do not come.
    """

    verifiers: Bounds
    drafters: Bounds | None = None
    prefill: Bounds | None = None
    first_token_seconds: float = 5.0
    token_seconds: float = 0.1
    window_seconds: float = 30.0
    loading_seconds: float = 120.0
    scale_down_seconds: float = 600.0
    drafter_retry_seconds: float = 1800.0
    utilization: float = 0.7
    kv_utilization: float = 0.8
    min_draft_gain: float = 0.1
    max_draft_wait: float = 0.75
    max_undrafted_share: float = 0.5

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if isinstance(value, Bounds):
                least = 0 if name == "drafters" else 1
                if value.minimum < least:
                    raise SetupError(f"{name}: the minimum must be at least {least}, not {value.minimum}")
                if value.maximum < value.minimum:
                    raise SetupError(
                        f"{name}: the maximum {value.maximum} is below the minimum {value.minimum}"
                    )
            elif value is not None and not 0 < value < math.inf:
                raise SetupError(f"{name} must be a positive number, not {value}")
            elif name in _SHARES and value > 1:
                raise SetupError(f"{name} is a share, so it must be at most 1, not {value}")
