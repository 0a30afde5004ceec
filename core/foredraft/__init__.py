"""Client for Foredraft clusters. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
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

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Imports on first use, so that the engine can take `foredraft.errors` without protobuf."""
        if name in __all__:
            for module in ("errors", "results", "requests", "client", "async_client"):
                if found := vars(importlib.import_module(f"{__name__}.{module}")).get(name):
                    globals()[name] = found
                    return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
