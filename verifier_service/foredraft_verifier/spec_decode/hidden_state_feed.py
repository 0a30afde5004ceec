"""Decides which hidden states to send to one remote drafter, when, and over which transport."""

import io
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from foredraft_engine.hidden_state_wire import MAX_BYTES_IN_FLIGHT, MAX_CHUNK_BYTES, row_bytes, to_bytes
from foredraft_engine.proposer import DraftRequest, HiddenStates, read_together
from foredraft_kv.transfer.buffers import TransferBuffers
from foredraft_proto.internal.drafter_pb2 import HiddenStateAck, HiddenStateChunk, HiddenStateFormat
from foredraft_verifier.spec_decode.controller import MAX_DEPTH

# The most tokens that one step adds to a request. These go inline on the stream, since a pull costs more
# round trips.
_STEP_TOKENS = MAX_DEPTH + 1
_LINK_BACKOFF_SECONDS = 60.0
# A drafter that is out of KV space keeps dropping a request, so resending backs off exponentially.
_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.1, 30.0

# A chunk, and where its hidden states are.
_Source = tuple[HiddenStateChunk, HiddenStates]


@dataclass(frozen=True)
class HiddenStateSource:
    state_format: HiddenStateFormat
    transfer_buffers: TransferBuffers


@dataclass(slots=True)
class _Progress:
    # How many hidden states the drafter has, or will have if the chunk in flight arrives.
    sent: int = 0
    resumes_at: float = 0.0
    next_backoff: float = 0.0


@dataclass(frozen=True, slots=True)
class _InFlightChunk:
    start: int
    # Its share of `MAX_BYTES_IN_FLIGHT`.
    size: int
    transfer_buffer: bytes


class HiddenStateFeed:
    """A request has at most one chunk in flight. The stream's listener calls `deliver` and `close`."""

    def __init__(self, offer: HiddenStateSource, chunk_tokens: int) -> None:
        self._transfer_buffers = offer.transfer_buffers
        self._row_bytes = row_bytes(offer.state_format)
        self._chunk_tokens = min(chunk_tokens, MAX_CHUNK_BYTES // self._row_bytes)
        self._step_tokens = min(_STEP_TOKENS, self._chunk_tokens)
        self._progress: dict[int, _Progress] = {}
        self._in_flight: dict[int, _InFlightChunk] = {}
        self._bytes_in_flight = 0
        self._acks: deque[HiddenStateAck] = deque()
        self._link_retry_at = 0.0
        self._closed = False

    def deliver(self, acks: Iterable[HiddenStateAck]) -> None:
        self._acks.extend(acks)

    def close(self) -> None:
        self._closed = True
        for chunk in self._in_flight.copy().values():
            self._transfer_buffers.discard(chunk.transfer_buffer)

    def release(self, request_id: int) -> None:
        self._progress.pop(request_id, None)

    def split(self, requests: Sequence[DraftRequest]) -> tuple[list[DraftRequest], list[DraftRequest]]:
        """Returns the requests whose missing hidden states fit in the draft request, and the others."""
        self._read_acks()
        ready, behind, room = [], [], MAX_CHUNK_BYTES // self._row_bytes
        for request in requests:
            missing, chunk = self._count_missing(request), self._in_flight.get(request.id)
            # Inline data arrives before the draft request does. A transfer buffer may not.
            arrives = chunk is None or not (chunk.transfer_buffer or missing)
            if arrives and missing <= min(self._step_tokens, room) and not self._is_paused(request):
                ready.append(request)
                room -= missing
            else:
                behind.append(request)
        return ready, behind

    def is_nearly_ready(self, request: DraftRequest) -> bool:
        """Whether a chunk is in flight, and one more would be the last."""
        return request.id in self._in_flight and self._count_missing(request) <= self._chunk_tokens

    def chunks_for_draft(self, requests: Sequence[DraftRequest]) -> list[HiddenStateChunk | None]:
        """Takes requests that `split` has just found ready."""
        return self._send(requests, [*map(self._count_missing, requests)], prefetched=False)

    def chunks_to_prefetch(self, requests: Sequence[DraftRequest]) -> list[HiddenStateChunk | None]:
        self._read_acks()
        counts, room = [], (MAX_BYTES_IN_FLIGHT - self._bytes_in_flight) // self._row_bytes
        for request in requests:
            waits = request.id in self._in_flight or self._is_paused(request)
            count = 0 if waits else min(self._count_missing(request), self._chunk_tokens)
            counts.append(count if count <= room else 0)
            room -= counts[-1]
        return self._send(requests, counts, prefetched=True)

    def _count_missing(self, request: DraftRequest) -> int:
        assert request.hidden_states, "a verifier that offers hidden states gives them with each request"
        if request.id not in self._progress:
            self._progress[request.id] = _Progress()
        # After a preemption the drafter has more than the verifier.
        return max(0, request.hidden_states.count - self._progress[request.id].sent)

    def _is_paused(self, request: DraftRequest) -> bool:
        progress = self._progress.get(request.id)
        return progress is not None and time.monotonic() < progress.resumes_at

    def _send(
        self, requests: Sequence[DraftRequest], counts: list[int], *, prefetched: bool
    ) -> list[HiddenStateChunk | None]:
        has_link = prefetched and self._transfer_buffers.address and time.monotonic() >= self._link_retry_at
        chunks: list[HiddenStateChunk | None] = []
        inline: list[_Source] = []
        linked: list[_Source] = []
        for request, count in zip(requests, counts, strict=True):
            chunk = HiddenStateChunk(start=self._progress[request.id].sent, count=count) if count else None
            chunks.append(chunk)
            if chunk and request.hidden_states:
                (linked if has_link and count > self._step_tokens else inline).append(
                    (chunk, request.hidden_states)
                )
        self._fill(inline, linked)
        for request, chunk in zip(requests, chunks, strict=True):
            if chunk:
                size = chunk.count * self._row_bytes if prefetched else 0
                self._progress[request.id].sent += chunk.count
                self._in_flight[request.id] = _InFlightChunk(chunk.start, size, chunk.transfer_buffer)
                self._bytes_in_flight += size
        if self._closed:
            self.close()
        return chunks

    def _fill(self, inline: list[_Source], linked: list[_Source]) -> None:
        """Gathers for all chunks at once. It is a copy, so the blocks may be freed at any time."""
        if not (sources := inline + linked):
            return
        rows = read_together([(states, chunk.start, chunk.start + chunk.count) for chunk, states in sources])
        counts = [sum(chunk.count for chunk, _ in inline), *(chunk.count for chunk, _ in linked)]
        inline_rows, *buffers = torch.split(rows, counts) if linked else (rows,)
        for (chunk, _), buffer in zip(linked, buffers, strict=True):
            chunk.transfer_buffer = self._transfer_buffers.add(buffer.view(torch.uint8))
        if inline:
            # Only this waits for the device.
            data = io.BytesIO(to_bytes(inline_rows))
            for chunk, _ in inline:
                chunk.data = data.read(chunk.count * self._row_bytes)

    def _read_acks(self) -> None:
        while self._acks:
            ack = self._acks.popleft()
            if chunk := self._in_flight.pop(ack.session_id, None):
                self._acknowledge(chunk, ack)

    def _acknowledge(self, chunk: _InFlightChunk, ack: HiddenStateAck) -> None:
        self._bytes_in_flight -= chunk.size
        self._transfer_buffers.discard(chunk.transfer_buffer)
        if ack.link_failed:
            self._link_retry_at = time.monotonic() + _LINK_BACKOFF_SECONDS
        if progress := self._progress.get(ack.session_id):
            progress.sent = ack.covered
            if ack.covered <= chunk.start and not ack.link_failed:
                progress.resumes_at = time.monotonic() + progress.next_backoff
                doubled = max(_MIN_BACKOFF_SECONDS, 2 * progress.next_backoff)
                progress.next_backoff = min(doubled, _MAX_BACKOFF_SECONDS)
