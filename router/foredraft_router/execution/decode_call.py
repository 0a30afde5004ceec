"""The part of a sequence that one verifier runs."""

import asyncio
import copy
from collections.abc import Callable

import grpc

from foredraft.channels import BROKEN_CONNECTION
from foredraft.errors import DeadlineExceededError, ForedraftError, UnavailableError
from foredraft.status import unpack_error
from foredraft_proto.internal import verifier_pb2
from foredraft_router.routing.peer import Peer

# A connection that is reset in the middle of a message gives the last two.
_LOST = (*BROKEN_CONNECTION, grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN)


class DecodeCall:
    """Await `ended`, and call `close` whatever happens.

    `take` gets each response as it arrives, with no task in between, and returns whether the sequence is
    finished. The call also ends with a hand-over.
    """

    def __init__(
        self,
        verifier: Peer,
        request: verifier_pb2.SequenceRequest,
        seconds: float,
        take: Callable[[verifier_pb2.SequenceResponse], bool],
    ) -> None:
        loop = asyncio.get_running_loop()
        self.verifier = verifier
        self.instance_id = verifier.description.instance_id
        self.admitted = False
        self.handover: verifier_pb2.Handover | None = None
        self._ended: asyncio.Future[Exception | None] = loop.create_future()
        self._take = take
        self._drafter_address = request.drafter_address
        self._stream = verifier.decode_stream
        self._call_id = self._stream.start(request, self)
        self._timer = loop.call_later(seconds, self._time_out)
        self._needs_abort = self._is_open = True
        verifier.assigned += 1

    async def ended(self) -> None:
        if error := await self._ended:
            raise error

    def on_response(self, response: verifier_pb2.SequenceResponse) -> None:
        if self._ended.done():
            return
        if not response.token_ids and self._ends_early(response):
            return
        self.admitted = True
        try:
            if self._take(response):
                self._needs_abort = not response.finish_reason
                self._end(None)
        except Exception as error:  # It must not reach the stream, which other requests share.
            self._end(error)

    def on_stream_end(self, error: ForedraftError) -> None:
        if self._ended.done():
            return
        if error.code in _LOST:
            self.verifier.set_problem("a call to it broke")
            self._lose(str(error))
        else:
            self._end(copy.copy(error))

    def update(self, drafter_address: str, hand_over: bool) -> None:
        """Tells the verifier, if there is news."""
        if self.admitted and (hand_over or drafter_address != self._drafter_address):
            self._drafter_address = drafter_address
            self._stream.update(
                verifier_pb2.SequenceUpdate(
                    call_id=self._call_id, drafter_address=drafter_address, hand_over=hand_over
                )
            )

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self.verifier.assigned -= 1
            self._timer.cancel()
            self._stream.close(self._call_id, abort=self._needs_abort)
            if not self._ended.done():
                self._lose(self.verifier.problem)

    def _ends_early(self, response: verifier_pb2.SequenceResponse) -> bool:
        if response.error:
            self._needs_abort = False
            self._end(unpack_error(response.error))
        elif response.HasField("handover"):
            self.admitted, self.handover = True, copy.copy(response.handover)
            self._end(None)
        return self._ended.done()

    def _time_out(self) -> None:
        self._end(DeadlineExceededError("the request ran out of time"))

    def _lose(self, cause: str) -> None:
        self._end(UnavailableError(f"lost {self.verifier}: {cause}", reason="VERIFIER_LOST"))

    def _end(self, error: Exception | None) -> None:
        if not self._ended.done():
            self._ended.set_result(error)
