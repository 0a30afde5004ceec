"""Decides which hidden states one remote drafter is sent, when, and by which way."""

import io
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from foredraft_engine.hidden_state_wire import MAX_BYTES_UNDER_WAY, MAX_RUN_BYTES, row_bytes, to_bytes
from foredraft_engine.proposer import DraftRequest, read_together
from foredraft_kv.transfer.buffers import TransferBuffers
from foredraft_proto.internal.drafter_pb2 import HiddenStateReceipt, HiddenStateRun, HiddenStateTerms
from foredraft_verifier.spec_decode.controller import MAX_DEPTH

# What one step can add to a request. So few go on the stream itself, since a pull costs more round trips.
_STEP_TOKENS = MAX_DEPTH + 1
_LINK_REST_SECONDS = 60.0
# A drafter without room for a context drops it again and again. The pause before resending doubles.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 30.0


@dataclass(frozen=True)
class HiddenStateOffer:
    terms: HiddenStateTerms
    transfer_buffers: TransferBuffers


@dataclass(slots=True)
class _Progress:
    # How many hidden states the drafter has, or will have if the run under way arrives.
    sent: int = 0
    resumes_at: float = 0.0
    next_pause: float = 0.0


@dataclass(frozen=True, slots=True)
class _Run:
    start: int
    # What it takes of `MAX_BYTES_UNDER_WAY`.
    size: int
    transfer_buffer: bytes


class HiddenStateFeed:
    """A request has one run under way at most. The stream's listener calls `deliver` and `close`."""

    def __init__(self, offer: HiddenStateOffer, run_tokens: int) -> None:
        self._transfer_buffers = offer.transfer_buffers
        self._row_bytes = row_bytes(offer.terms)
        self._run_tokens = min(run_tokens, MAX_RUN_BYTES // self._row_bytes)
        self._step_tokens = min(_STEP_TOKENS, self._run_tokens)
        self._progress: dict[int, _Progress] = {}
        self._under_way: dict[int, _Run] = {}
        self._bytes_under_way = 0
        self._receipts: deque[HiddenStateReceipt] = deque()
        self._link_rests_until = 0.0
        self._closed = False

    def deliver(self, receipts: Iterable[HiddenStateReceipt]) -> None:
        self._receipts.extend(receipts)

    def close(self) -> None:
        self._closed = True
        for run in self._under_way.copy().values():
            self._transfer_buffers.discard(run.transfer_buffer)

    def release(self, request_id: int) -> None:
        self._progress.pop(request_id, None)

    def split(self, requests: Sequence[DraftRequest]) -> tuple[list[DraftRequest], list[DraftRequest]]:
        """Returns the requests whose missing hidden states can go with the question, and the others."""
        self._read_receipts()
        ready, behind, room = [], [], MAX_RUN_BYTES // self._row_bytes
        for request in requests:
            lacking, run = self._lacking(request), self._under_way.get(request.id)
            # What is on the stream arrives before the question does. A transfer buffer may not.
            arrives = run is None or not (run.transfer_buffer or lacking)
            if arrives and lacking <= min(self._step_tokens, room) and not self._is_paused(request):
                ready.append(request)
                room -= lacking
            else:
                behind.append(request)
        return ready, behind

    def is_nearly_ready(self, request: DraftRequest) -> bool:
        """Whether a run is under way, and one more would be the last."""
        return request.id in self._under_way and self._lacking(request) <= self._run_tokens

    def with_asking(self, requests: Sequence[DraftRequest]) -> list[HiddenStateRun | None]:
        """Takes requests that `split` has just found ready."""
        counts = zip(requests, map(self._lacking, requests), strict=True)
        runs = [self._send(request, count, 0, by_link=False) if count else None for request, count in counts]
        return self._filled(requests, runs)

    def ahead_of_asking(self, requests: Sequence[DraftRequest]) -> list[HiddenStateRun | None]:
        self._read_receipts()
        return self._filled(requests, [self._run_ahead(request) for request in requests])

    def _filled(
        self, requests: Sequence[DraftRequest], runs: list[HiddenStateRun | None]
    ) -> list[HiddenStateRun | None]:
        """Gives the runs that go on the stream their data. A read waits for the device, so there is one."""
        inline = [
            (run, request.hidden_states)
            for request, run in zip(requests, runs, strict=True)
            if run and not run.transfer_buffer and request.hidden_states
        ]
        if inline:
            spans = [(hidden_states, run.start, run.start + run.count) for run, hidden_states in inline]
            data = io.BytesIO(to_bytes(read_together(spans, torch.device("cpu"))))
            for run, _ in inline:
                run.data = data.read(run.count * self._row_bytes)
        return runs

    def _run_ahead(self, request: DraftRequest) -> HiddenStateRun | None:
        if request.id in self._under_way or self._is_paused(request):
            return None
        count = min(self._lacking(request), self._run_tokens)
        size = count * self._row_bytes
        if not count or self._bytes_under_way + size > MAX_BYTES_UNDER_WAY:
            return None
        has_link = bool(self._transfer_buffers.address) and time.monotonic() >= self._link_rests_until
        return self._send(request, count, size, by_link=has_link and count > self._step_tokens)

    def _lacking(self, request: DraftRequest) -> int:
        assert request.hidden_states, "a verifier that offers features gives them with each request"
        if request.id not in self._progress:
            self._progress[request.id] = _Progress()
        # After a preemption the drafter has more than the verifier.
        return max(0, request.hidden_states.count - self._progress[request.id].sent)

    def _is_paused(self, request: DraftRequest) -> bool:
        progress = self._progress.get(request.id)
        return progress is not None and time.monotonic() < progress.resumes_at

    def _send(self, request: DraftRequest, count: int, size: int, *, by_link: bool) -> HiddenStateRun:
        assert request.hidden_states
        progress = self._progress[request.id]
        run = HiddenStateRun(start=progress.sent, count=count)
        if by_link:
            # A copy, so the blocks may go at any time.
            rows = request.hidden_states.read(progress.sent, progress.sent + count)
            run.transfer_buffer = self._transfer_buffers.add(rows.view(torch.uint8))
        progress.sent += count
        self._under_way[request.id] = _Run(run.start, size, run.transfer_buffer)
        self._bytes_under_way += size
        if self._closed:
            self._transfer_buffers.discard(run.transfer_buffer)
        return run

    def _read_receipts(self) -> None:
        while self._receipts:
            receipt = self._receipts.popleft()
            if run := self._under_way.pop(receipt.session_id, None):
                self._settle(run, receipt)

    def _settle(self, run: _Run, receipt: HiddenStateReceipt) -> None:
        self._bytes_under_way -= run.size
        self._transfer_buffers.discard(run.transfer_buffer)
        if receipt.link_failed:
            self._link_rests_until = time.monotonic() + _LINK_REST_SECONDS
        if progress := self._progress.get(receipt.session_id):
            progress.sent = receipt.covered
            if receipt.covered <= run.start and not receipt.link_failed:
                progress.resumes_at = time.monotonic() + progress.next_pause
                doubled = max(_FIRST_PAUSE_SECONDS, 2 * progress.next_pause)
                progress.next_pause = min(doubled, _LONGEST_PAUSE_SECONDS)
