"""The hidden states that one verifier sends: the checks on them, and the pulling of its transfer buffers."""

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
    """Implements `HiddenStates` with one run. A proposer that lacks what comes before it is offered nothing."""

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
    """The worker thread calls it. Transfer buffers are pulled on a thread of its own, so that nobody waits for one."""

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
        self._puller = ThreadPoolExecutor(1, "feature pull")
        self._bytes_under_way = 0
        self._rests_until = 0.0
        self._no_rows = torch.empty(0, self._width, dtype=torch.bfloat16)
        # Opens the link while the verifier reads its first prompt.
        self._puller.submit(self._fetch, b"", 0)

    def close(self) -> None:
        self._puller.shutdown(wait=False, cancel_futures=True)
        receiver, self._receiver = self._receiver, None
        if receiver:
            receiver.close()

    def check(self, run: HiddenStateRun, tokens: int) -> None:
        """`tokens` is the length of the run's session."""
        size = run.count * self._row_bytes
        if run.count > self._run_tokens or run.start + run.count > tokens:
            cause = (
                f"{run.count} features from token {run.start} of {tokens}; the limit is {self._run_tokens}"
            )
        elif len(run.data) != (0 if run.transfer_buffer else size):
            cause = f"{len(run.data)} bytes for {run.count} features of {self._row_bytes}"
        elif run.transfer_buffer and self._bytes_under_way + size > MAX_BYTES_UNDER_WAY:
            cause = f"parcels of more than {MAX_BYTES_UNDER_WAY} bytes at once"
        else:
            return
        raise InvalidRequestError(f"the verifier sent {cause}", field="features")

    def unpack(self, run: HiddenStateRun) -> torch.Tensor:
        return from_bytes(run.data, self._width) if run.count else self._no_rows

    def pull(self, run: HiddenStateRun, then: Callable[[torch.Tensor | None], None]) -> None:
        """Has the worker thread call `then` with the transfer buffer's hidden states, or with None if they did not come."""
        size = run.count * self._row_bytes
        self._bytes_under_way += size

        def finish(rows: torch.Tensor | None) -> None:
            self._bytes_under_way -= size
            then(rows)

        def fetch() -> None:
            rows = self._fetch(run.transfer_buffer, run.count)
            self._post(lambda: finish(rows))

        self._puller.submit(fetch)

    def _fetch(self, key: bytes, count: int) -> torch.Tensor | None:
        if not (receiver := self._receiver) or time.monotonic() < self._rests_until:
            return None
        try:
            rows = receiver.pull_transfer_buffer(key, count)
        except ForedraftError as error:
            # The transfer buffers queued behind this one would each wait as long.
            self._rests_until = time.monotonic() + DEADLINE_SECONDS
            if self._receiver:
                _log.warning("could not pull features, so the verifier will send them over gRPC: %s", error)
            return None
        return rows.view(torch.bfloat16) if 0 < count == len(rows) else None
