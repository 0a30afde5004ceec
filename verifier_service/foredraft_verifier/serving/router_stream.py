"""One router's stream: its sequences, and the outputs that wait to be sent to it."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from foredraft.errors import ForedraftError
from foredraft_common.status import pack_error
from foredraft_common.tracing import Span
from foredraft_proto.internal import verifier_pb2
from foredraft_verifier.scheduling.request import Request, StepOutput
from foredraft_verifier.serving.messages import add_response

# Responses and log probabilities in one message. It stays far below gRPC's limit, and is quick to build.
_ENTRIES_AT_ONCE = 10_000
# After a message with this many responses, outputs wait here until the router has dealt with it. It then
# gets them together and sends each client one chunk, instead of falling further behind.
_ACKNOWLEDGED_RESPONSES = 8

Output = StepOutput | ForedraftError | verifier_pb2.SequenceResponse


@dataclass(eq=False)
class ActiveSequence:
    """A sequence, from its admission until its last output is sent or its router aborts it."""

    id: int
    stream: "RouterStream"
    request: Request
    span: Span
    # What prepares it for the scheduler, or keeps it after a hand-over.
    task: asyncio.Task[None] | None = None


class RouterStream:
    def __init__(self, on_output: Callable[[ActiveSequence, Output], None]) -> None:
        """`on_output` is told of each output just before it is sent."""
        self.calls: dict[int, ActiveSequence] = {}
        self._on_output = on_output
        self._loop = asyncio.get_running_loop()
        # Bounded by the sequences' lengths, so a slow router holds up nobody.
        self._outbox: deque[tuple[int, Output]] = deque()
        self._has_output = asyncio.Event()
        self.acknowledged = asyncio.Event()

    def put(self, call_id: int, output: Output) -> None:
        """Any thread may call it. Nothing is sent before `flush`, so that a step's outputs go together."""
        self._outbox.append((call_id, output))

    def flush(self) -> None:
        """Any thread may call it."""
        if self._outbox:
            self._loop.call_soon_threadsafe(self._has_output.set)

    def send(self, call_id: int, output: Output) -> None:
        """From the event loop."""
        self.put(call_id, output)
        self._has_output.set()

    async def write_to(self, context: Any) -> NoReturn:
        while True:
            await self._has_output.wait()
            self._has_output.clear()
            while self._outbox:
                message = self._next_message()
                message.wants_ack = len(message.responses) >= _ACKNOWLEDGED_RESPONSES
                self.acknowledged.clear()
                await context.write(message)
                if message.wants_ack:
                    # Keepalive pings end the stream of a router that never answers.
                    await self.acknowledged.wait()

    def _next_message(self) -> verifier_pb2.DecodeResponse:
        message, entries = verifier_pb2.DecodeResponse(), 0
        while self._outbox and entries < _ENTRIES_AT_ONCE:
            call_id, output = self._outbox.popleft()
            call, entries = self.calls.get(call_id), entries + 1
            if isinstance(output, StepOutput):
                if call:
                    entries += add_response(message, call_id, output)
            elif isinstance(output, ForedraftError):
                message.responses.add(call_id=call_id, error=pack_error(output))
            else:
                message.responses.add(call_id=call_id).MergeFrom(output)
            if call:
                self._on_output(call, output)
        return message
