"""uvicorn's fast HTTP parser, with the limit on a request's head that it lacks."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MAX_HEAD_BYTES = 64 << 10


class BoundedHeadProtocol(HttpToolsProtocol):
    """Without it, a caller without a key could fill the memory with one endless header."""

    # The bytes of the head that is being read, or None while a body is.
    _head_bytes: int | None = 0
    _heads = 0

    def data_received(self, data: bytes) -> None:
        was_in_head, heads = self._head_bytes is not None, self._heads
        super().data_received(data)
        if was_in_head and self._head_bytes is not None and heads == self._heads:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response("The request's headers are too large.")

    def on_headers_complete(self) -> None:
        self._head_bytes, self._heads = None, self._heads + 1
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()
