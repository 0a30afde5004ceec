"""Receives one verifier's hidden states: validates them, and pulls those in transfer buffers."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from foredraft.errors import ForedraftError, InvalidRequestError
from foredraft_engine.hidden_state_wire import MAX_BYTES_UNDER_WAY, MAX_RUN_BYTES, from_bytes, row_bytes
from foredraft_kv.transfer.link import DEADLINE_SECONDS
from foredraft_kv.transfer.receiver import Receiver
from foredraft_proto.internal.drafter_pb2 import HiddenStateRun, HiddenStateTerms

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


class HiddenStateIntake:
    """The worker thread calls it. Pulls use a separate thread, so that no draft waits for one."""

    def __init__(
        self,
        terms: HiddenStateTerms,
        run_tokens: int,
        receiver: Receiver | None,
        post: Callable[[Callable[[], None]], None],
    ) -> None:
        self._width, self._row_bytes = terms.width, row_bytes(terms)
        self._run_tokens = min(run_tokens, MAX_RUN_BYTES // self._row_bytes)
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

    def check(self, run: HiddenStateRun, tokens: int) -> None:
        """`tokens` is the length of the sequence that the chunk belongs to."""
        size = run.count * self._row_bytes
        if run.count > self._run_tokens or run.start + run.count > tokens:
            cause = (
                f"{run.count} features from token {run.start} of {tokens}; the limit is {self._run_tokens}"
            )
        elif len(run.data) != (0 if run.transfer_buffer else size):
            cause = f"{len(run.data)} bytes for {run.count} features of {self._row_bytes}"
        elif run.transfer_buffer and self._bytes_in_flight + size > MAX_BYTES_UNDER_WAY:
            cause = f"transfer buffers of more than {MAX_BYTES_UNDER_WAY} bytes at once"
        else:
            return
        raise InvalidRequestError(f"the verifier sent {cause}", field="features")

    def unpack(self, run: HiddenStateRun) -> torch.Tensor:
        return from_bytes(run.data, self._width) if run.count else self._no_rows

    def pull(self, run: HiddenStateRun, callback: Callable[[torch.Tensor | None], None]) -> None:
        """Has the worker thread call `callback` with the hidden states, or with None if the pull failed."""
        size = run.count * self._row_bytes
        self._bytes_in_flight += size

        def finish(rows: torch.Tensor | None) -> None:
            self._bytes_in_flight -= size
            callback(rows)

        def fetch() -> None:
            rows = self._fetch(run.transfer_buffer, run.count)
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
