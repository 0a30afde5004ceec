"""Receives one verifier's hidden states: validates them, and pulls those in transfer buffers."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from foredraft.errors import ForedraftError, InvalidRequestError
from foredraft_engine.hidden_state_wire import MAX_BYTES_IN_FLIGHT, MAX_CHUNK_BYTES, from_bytes, row_bytes
from foredraft_kv.transfer.link import DEADLINE_SECONDS
from foredraft_kv.transfer.receiver import Receiver
from foredraft_proto.internal.drafter_pb2 import HiddenStateChunk, HiddenStateFormat

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ReceivedHiddenStates:
    """Implements `HiddenStates` with one received chunk.

    It offers nothing if the proposer lacks the tokens before the chunk.
    """

    start: int
    rows: torch.Tensor
    # Asked each time, since a proposer may drop one request's context to make room for another's.
    covered: Callable[[], int]

    @property
    def count(self) -> int:
        covered = self.covered()
        return max(covered, self.start + len(self.rows)) if covered >= self.start else covered

    def read(self, start: int, stop: int) -> torch.Tensor:
        return self.rows[start - self.start : stop - self.start]


class HiddenStateReceiver:
    """The worker thread calls it. Pulls use a separate thread, so that no draft waits for one."""

    def __init__(
        self,
        state_format: HiddenStateFormat,
        chunk_tokens: int,
        receiver: Receiver | None,
        post: Callable[[Callable[[], None]], None],
    ) -> None:
        self._width, self._row_bytes = state_format.width, row_bytes(state_format)
        self._chunk_tokens = min(chunk_tokens, MAX_CHUNK_BYTES // self._row_bytes)
        self._receiver = receiver
        self._post = post
        self._puller = ThreadPoolExecutor(1, "hidden state pull")
        self._bytes_in_flight = 0
        self._retry_at = 0.0
        self._no_rows = torch.empty(0, self._width, dtype=torch.bfloat16)
        # Opens the link while the verifier prefills its first prompt.
        self._puller.submit(self._fetch, b"", 0)

    def close(self) -> None:
        self._puller.shutdown(wait=False, cancel_futures=True)
        receiver, self._receiver = self._receiver, None
        if receiver:
            receiver.close()

    def check(self, chunk: HiddenStateChunk, tokens: int) -> None:
        """`tokens` is the length of the sequence that the chunk belongs to."""
        size = chunk.count * self._row_bytes
        if chunk.count > self._chunk_tokens or chunk.start + chunk.count > tokens:
            cause = f"{chunk.count} hidden states from token {chunk.start} of {tokens}"
            cause += f"; the limit is {self._chunk_tokens}"
        elif len(chunk.data) != (0 if chunk.transfer_buffer else size):
            cause = f"{len(chunk.data)} bytes for {chunk.count} hidden states of {self._row_bytes}"
        elif chunk.transfer_buffer and self._bytes_in_flight + size > MAX_BYTES_IN_FLIGHT:
            cause = f"transfer buffers of more than {MAX_BYTES_IN_FLIGHT} bytes at once"
        else:
            return
        raise InvalidRequestError(f"the verifier sent {cause}", field="features")

    def unpack(self, chunk: HiddenStateChunk) -> torch.Tensor:
        return from_bytes(chunk.data, self._width) if chunk.count else self._no_rows

    def pull(self, chunk: HiddenStateChunk, callback: Callable[[torch.Tensor | None], None]) -> None:
        """Has the worker thread call `callback` with the hidden states, or with None if the pull failed."""
        size = chunk.count * self._row_bytes
        self._bytes_in_flight += size

        def finish(rows: torch.Tensor | None) -> None:
            self._bytes_in_flight -= size
            callback(rows)

        def fetch() -> None:
            rows = self._fetch(chunk.transfer_buffer, chunk.count)
            self._post(lambda: finish(rows))

        self._puller.submit(fetch)

    def _fetch(self, key: bytes, count: int) -> torch.Tensor | None:
        if not (receiver := self._receiver) or time.monotonic() < self._retry_at:
            return None
        try:
            rows = receiver.pull_transfer_buffer(key, count)
        except ForedraftError as error:
            # Back off, or every queued pull would wait for the same timeout.
            self._retry_at = time.monotonic() + DEADLINE_SECONDS
            if self._receiver:
                _log.warning("could not pull hidden states; the verifier will send them over gRPC: %s", error)
            return None
        return rows.view(torch.bfloat16) if 0 < count == len(rows) else None
