"""One Decode call: the part of a choice that one verifier runs."""

import asyncio
import uuid
from collections.abc import AsyncGenerator
from contextlib import suppress

import grpc

from foredraft import rpc
from foredraft.credentials import pod_metadata
from foredraft.errors import UnavailableError
from foredraft.status import from_rpc_error
from foredraft_proto.internal import verifier_pb2
from foredraft_router.routing.peer import Peer

_UPDATE_SECONDS = 3.0
# A connection that is reset in the middle of a message gives the last two.
_LOST = (*rpc.BROKEN_CONNECTION, grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN)
_REFUSALS = ("DRAINING", "VERIFIER_FAILED")


class DecodeCall:
    """Call `close` whatever happens."""

    def __init__(self, verifier: Peer, request: verifier_pb2.DecodeRequest, seconds: float) -> None:
        request.call_id = self._call_id = uuid.uuid4().hex
        self.verifier = verifier
        self.instance_id = verifier.description.instance_id
        self.admitted = False
        self.handover: verifier_pb2.Handover | None = None
        # The drafter that the verifier is known to have been given.
        self.drafter_address = request.drafter_address
        self._call = verifier.verifier_stub.Decode(request, timeout=seconds, metadata=pod_metadata())
        self._updating: asyncio.Task[None] | None = None
        self._closed = False
        verifier.assigned += 1

    async def responses(self) -> AsyncGenerator[verifier_pb2.DecodeResponse]:
        """Ends after a hand-over. Otherwise it raises at the end: stop reading when the answer is whole."""
        try:
            async for response in self._call:
                self.admitted = True
                if response.HasField("handover"):
                    self.handover = response.handover
                    return
                yield response
            cause = "it stopped before the answer's end"
        except asyncio.CancelledError:
            # gRPC raises this for a cancelled call too, when nobody has cancelled the task.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            cause = self.verifier.problem
        except grpc.RpcError as failure:
            error = from_rpc_error(failure)
            if error.code not in _LOST or error.reason in _REFUSALS:
                raise error from None
            self.verifier.set_problem("a call to it broke")
            cause = str(error)
        raise UnavailableError(f"lost {self.verifier}: {cause}", reason="VERIFIER_LOST")

    def update(self, drafter_address: str, hand_over: bool) -> None:
        """Tells the verifier in the background, if there is news. Call it again, since that can fail."""
        busy = self._updating and not self._updating.done()
        if self.admitted and not busy and (hand_over or drafter_address != self.drafter_address):
            self._updating = asyncio.create_task(self._send_update(drafter_address, hand_over))

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.verifier.assigned -= 1
            self._call.cancel()
            if self._updating:
                self._updating.cancel()

    async def _send_update(self, drafter_address: str, hand_over: bool) -> None:
        request = verifier_pb2.UpdateDecodeRequest(
            call_id=self._call_id, drafter_address=drafter_address, hand_over=hand_over
        )
        with suppress(grpc.RpcError):
            await self.verifier.verifier_stub.UpdateDecode(
                request, timeout=_UPDATE_SECONDS, metadata=pod_metadata()
            )
            self.drafter_address = drafter_address
