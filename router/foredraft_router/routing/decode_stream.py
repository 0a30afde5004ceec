"""The one stream on which a router runs all its sequences on a verifier."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import grpc

from foredraft.errors import ForedraftError, InvalidRequestError, UnavailableError
from foredraft.status import from_rpc_error
from foredraft_common.authentication import pod_metadata
from foredraft_proto.internal import verifier_pb2

if TYPE_CHECKING:
    from foredraft_proto.internal.verifier_pb2_grpc import VerifierServiceAsyncStub

# A message takes no further request once it has this size, so that it stays below gRPC's limit.
_MESSAGE_BYTES = 1 << 20
_MAX_REQUEST_BYTES = 16 << 20


class Listener(Protocol):
    def on_response(self, response: verifier_pb2.SequenceResponse) -> None: ...

    def on_stream_end(self, error: ForedraftError) -> None: ...


class DecodeStream:
    """Once it has `ended`, so have its sequences, and another must be opened."""

    def __init__(self, stub: "VerifierServiceAsyncStub") -> None:
        self.ended = self._owes_ack = False
        self._listeners: dict[int, Listener] = {}
        self._call_ids = itertools.count(1)
        self._commands: deque[verifier_pb2.SequenceRequest | verifier_pb2.SequenceUpdate | int] = deque()
        self._has_commands = asyncio.Event()
        open_call: Callable[..., Any] = stub.Decode
        self._reading = asyncio.create_task(self._read(open_call(metadata=pod_metadata())))

    def start(self, request: verifier_pb2.SequenceRequest, listener: Listener) -> int:
        """Returns the call id."""
        # gRPC would end the whole stream, and with it other requests' sequences.
        if request.ByteSize() > _MAX_REQUEST_BYTES:
            raise InvalidRequestError(
                f"the prompt and the grammar together exceed {_MAX_REQUEST_BYTES} bytes"
            )
        request.call_id = call_id = next(self._call_ids)
        self._listeners[call_id] = listener
        self._send(request)
        return call_id

    def update(self, update: verifier_pb2.SequenceUpdate) -> None:
        self._send(update)

    def close(self, call_id: int, *, abort: bool) -> None:
        """The listener hears no more. A sequence that the verifier has ended needs no `abort`."""
        if self._listeners.pop(call_id, None) and abort:
            self._send(call_id)

    def _send(self, command: verifier_pb2.SequenceRequest | verifier_pb2.SequenceUpdate | int) -> None:
        if not self.ended:
            self._commands.append(command)
            self._has_commands.set()

    def _next_message(self) -> verifier_pb2.DecodeRequest:
        message, size = verifier_pb2.DecodeRequest(ack=self._owes_ack), 0
        self._owes_ack = False
        while self._commands and size < _MESSAGE_BYTES:
            command = self._commands.popleft()
            if isinstance(command, int):
                message.aborted.append(command)
            elif isinstance(command, verifier_pb2.SequenceUpdate):
                message.updates.append(command)
            else:
                message.requests.append(command)
                size += command.ByteSize()
        return message

    async def _write(self, call: Any) -> None:
        # The reader reports why a stream broke.
        with suppress(grpc.RpcError, asyncio.InvalidStateError):
            await self._keep_writing(call)

    async def _keep_writing(self, call: Any) -> NoReturn:
        while True:
            await self._has_commands.wait()
            self._has_commands.clear()
            while self._commands or self._owes_ack:
                await call.write(self._next_message())

    async def _read(self, call: Any) -> None:
        writing = asyncio.create_task(self._write(call))
        error: ForedraftError = UnavailableError("it ended the stream")
        listeners = self._listeners
        try:
            while (outputs := await call.read()) is not grpc.aio.EOF:
                for response in outputs.responses:
                    if listener := listeners.get(response.call_id):
                        listener.on_response(response)
                if outputs.wants_ack:
                    # The writer runs after the requests that were just woken, so the verifier waits for them.
                    self._owes_ack = True
                    self._has_commands.set()
        except grpc.RpcError as failure:
            error = from_rpc_error(failure)
        finally:
            self.ended = True
            writing.cancel()
            call.cancel()
            self._commands.clear()
            for listener in list(listeners.values()):
                listener.on_stream_end(error)
