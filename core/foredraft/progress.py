"""What a client has received of a stream, and how to go on when the stream breaks. Internal."""

import random
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import grpc

from foredraft.channels import BROKEN_CONNECTION
from foredraft.chunks import join_chunks
from foredraft.credentials import Metadata
from foredraft.errors import DeadlineExceededError, ForedraftError, UnavailableError
from foredraft.results import (
    Chunk,
    Completion,
    SpeculationStats,
    Timing,
    Usage,
    read_choice,
    read_chunk,
    read_logprobs,
    read_message,
)
from foredraft.routers import Routers
from foredraft.status import from_rpc_error
from foredraft_proto.v1 import generation_pb2

_WORTH_RETRYING = (*BROKEN_CONNECTION, grpc.StatusCode.RESOURCE_EXHAUSTED)
_RETRY_SECONDS = 0.2
_Call = TypeVar("_Call")


def explain(failure: grpc.RpcError, address: str) -> ForedraftError:
    error = from_rpc_error(failure)
    # An error that the router sent has a reason of its own.
    if error.reason == "UNAVAILABLE":
        return UnavailableError(f"cannot reach a Foredraft router at {address}: {error}")
    if error.code == grpc.StatusCode.DEADLINE_EXCEEDED:
        return DeadlineExceededError(
            "the call outlasted the client's timeout, or the router's request timeout"
        )
    return error


def closed_early() -> NoReturn:
    raise ForedraftError("the stream was closed, or failed, before its end", reason="STREAM_CLOSED") from None


class Progress:
    def __init__(
        self,
        request: generation_pb2.GenerateRequest,
        routers: Routers,
        metadata: Metadata,
        timeout: float,
        resume_timeout: float,
    ) -> None:
        self.completion: Completion | None = None
        self.closed = False
        self._request = request
        self._routers = routers
        self._router = 0
        self._metadata = metadata
        self._resume_timeout = resume_timeout
        self._start: generation_pb2.StreamStart | None = None
        self._chunks: dict[int, list[generation_pb2.Chunk]] = {}
        self._prompt_logprobs = generation_pb2.PromptLogprobs()
        self._timeout = timeout
        self._call: Any = None
        self._called_at = self._first_token_at = self._last_token_at = 0.0
        self._broken_at: float | None = None

    @property
    def _seconds_left(self) -> float:
        return self._called_at + self._timeout - time.monotonic()

    def call(self, methods: Sequence[Callable[..., _Call]]) -> _Call:
        """Starts the stream, or resumes it. `methods` has one for each router."""
        if self.closed:
            closed_early()
        self._called_at = self._called_at or time.monotonic()
        self._router = self._routers.current
        self._call = call = methods[self._router](
            self._next_request(), timeout=self._seconds_left, metadata=self._metadata
        )
        if self.closed:
            self._call.cancel()
        return call

    def close(self) -> None:
        """Any thread may call it."""
        self.closed = True
        if self._call is not None:
            self._call.cancel()

    def _next_request(self) -> generation_pb2.GenerateRequest:
        request = self._request
        if self._start:
            request.sampling.seed = self._start.seed
            received = [
                generation_pb2.ReceivedChoice(index=index, token_ids=self._token_ids(index))
                for index in self._chunks
            ]
            request.resume.CopyFrom(
                generation_pb2.Resume(fingerprint=self._start.fingerprint, choices=received)
            )
        return request

    def take(self, event: generation_pb2.GenerateStreamResponse) -> Chunk | None:
        if event.HasField("start"):
            self._start = self._start or event.start
        elif event.HasField("prompt_logprobs"):
            self._prompt_logprobs = event.prompt_logprobs
        elif event.HasField("end"):
            self.completion = self._complete(event.end)
        elif event.HasField("chunk"):
            self._broken_at, self._last_token_at = None, time.monotonic()
            if not self._chunks:
                self._first_token_at = self._last_token_at
            chunks = self._chunks.setdefault(event.chunk.index, [])
            # With max_tokens 0, a resumed call cannot tell that a choice's one empty chunk has come.
            if chunks and chunks[-1].finish_reason:
                return None
            chunks.append(event.chunk)
            return read_chunk(event.chunk)
        return None

    def pause_before_resuming(self, failure: grpc.RpcError | None) -> float:
        """Takes a call that ended early, with or without a failure. Raises if there is no going on."""
        if self.closed:
            closed_early()
        addresses = self._routers.addresses
        error = (
            explain(failure, addresses[self._router])
            if failure
            else UnavailableError("the stream ended early")
        )
        broken = error.code in BROKEN_CONNECTION
        if broken:
            self._routers.leave(self._router)
        # Before the start, only another router is worth a try.
        hopeful = error.code in _WORTH_RETRYING if self._start else broken and len(addresses) > 1
        now = time.monotonic()
        self._broken_at = self._broken_at or now
        if not hopeful or now - self._broken_at >= self._resume_timeout:
            raise error from None
        pause = _RETRY_SECONDS * random.uniform(0.5, 1.5)
        if pause >= self._seconds_left:
            raise DeadlineExceededError(f"the time ran out while resuming: {error}") from None
        return pause

    def _token_ids(self, index: int) -> list[int]:
        return [token for chunk in self._chunks[index] for token in chunk.token_ids]

    def _complete(self, end: generation_pb2.StreamEnd) -> Completion:
        choices = [read_choice(join_chunks(index, chunks)) for index, chunks in sorted(self._chunks.items())]
        return read_message(
            Completion,
            self._start,
            choices=choices,
            prompt_logprobs=read_logprobs(self._prompt_logprobs.logprobs),
            usage=read_message(Usage, end.usage),
            speculation=read_message(SpeculationStats, end.speculation),
            timing=Timing(
                first_token_s=self._first_token_at - self._called_at,
                decode_s=self._last_token_at - self._first_token_at,
            ),
        )
