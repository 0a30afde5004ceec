"""Client for Foredraft clusters. Only the names in `__all__` are public."""

from foredraft.async_client import AsyncClient, AsyncStream
from foredraft.client import Client, Stream
from foredraft.errors import (
    DeadlineExceededError,
    FingerprintMismatchError,
    ForedraftError,
    InvalidRequestError,
    ModelNotFoundError,
    OverloadedError,
    UnauthenticatedError,
    UnavailableError,
)
from foredraft.requests import Options, Prompt
from foredraft.results import (
    Choice,
    Chunk,
    ClusterStatus,
    Completion,
    Logprob,
    Member,
    ModelInfo,
    SpeculationStats,
    Timing,
    TokenLogprobs,
    ToolCall,
    ToolCallDelta,
    Usage,
)

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "Choice",
    "Chunk",
    "Client",
    "ClusterStatus",
    "Completion",
    "DeadlineExceededError",
    "FingerprintMismatchError",
    "ForedraftError",
    "InvalidRequestError",
    "Logprob",
    "Member",
    "ModelInfo",
    "ModelNotFoundError",
    "Options",
    "OverloadedError",
    "Prompt",
    "SpeculationStats",
    "Stream",
    "Timing",
    "TokenLogprobs",
    "ToolCall",
    "ToolCallDelta",
    "UnauthenticatedError",
    "UnavailableError",
    "Usage",
]
