"""Batches the draft requests of all verifiers that a drafter serves."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram

from foredraft.errors import ForedraftError, InvalidRequestError
from foredraft_common.telemetry import SECONDS_BUCKETS, gauge
from foredraft_drafter.draft_model.proposer import Batch
from foredraft_drafter.serving.streams import VerifierStream, read_draft_budget
from foredraft_engine.draft_wire import pack_drafts
from foredraft_engine.load_metrics import LoadMetrics
from foredraft_engine.proposer import DraftRequest, Drafts
from foredraft_proto.internal import drafter_pb2, member_pb2

# A batch of this many requests counts as full load. A smaller one could serve more in the same time.
_FULL_BATCH = 64


class DraftScheduler(ABC):
    """Collects the verifiers' requests and drafts for them together. Only the worker thread calls it."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._waiting: dict[VerifierStream, tuple[int, Batch]] = {}
        self.streams: set[VerifierStream] = set()
        self.totals = member_pb2.LoadTotals()
        registry.register(LoadMetrics(self.totals, LoadMetrics.OF_DRAFTER))
        self._proposed = Counter("foredraft_proposed_tokens", "Draft tokens sent.", registry=registry)
        self._seconds = Histogram(
            "foredraft_draft_seconds",
            "The time to draft for a batch.",
            buckets=SECONDS_BUCKETS,
            registry=registry,
        )
        gauge(registry, "foredraft_sessions", "Sequences being drafted for.", self.count_sessions)
        gauge(registry, "foredraft_verifiers_served", "Verifiers' open streams.", lambda: len(self.streams))

    def answer_handshake(
        self, stream: VerifierStream, handshake: drafter_pb2.Handshake
    ) -> drafter_pb2.DraftResponse:
        """Answers a handshake, or raises `SetupError`. The event loop calls it, before any other call."""
        return drafter_pb2.DraftResponse()

    @abstractmethod
    def _read(self, stream: VerifierStream, message: drafter_pb2.DraftRequest) -> list[DraftRequest]:
        """Applies a message's updates, and returns the requests that the proposer is to get now."""

    @abstractmethod
    def _prefetch(self, stream: VerifierStream, requests: Sequence[DraftRequest]) -> None: ...

    @abstractmethod
    def _propose(self, batches: Sequence[Batch]) -> list[Drafts]: ...

    @abstractmethod
    def _release_request(self, request_id: int) -> None: ...

    def _reply(self, stream: VerifierStream, response: drafter_pb2.DraftResponse) -> None:
        stream.reply(response)

    def _take_ahead(self, stream: VerifierStream, batch_id: int, batch: Batch) -> None:
        raise InvalidRequestError("this drafter cannot draft ahead", field="ahead")

    def interrupt(self) -> None:  # noqa: B027
        """The event loop calls it after posting a request that a verifier waits for."""

    def count_sessions(self) -> int:
        """Any thread may call it."""
        return sum(len(stream.sessions) for stream in self.streams.copy())

    def receive(self, stream: VerifierStream, message: drafter_pb2.DraftRequest) -> None:
        if stream in self._waiting:
            # The verifier stopped waiting for its batch. Draft it before its sessions change.
            self._draft_waiting()
        self.streams.add(stream)
        self._release(stream, list(message.released))
        try:
            requests = self._read(stream, message)
            if message.batch_id:
                batch = Batch(requests, read_draft_budget(message.draft_budget))
                if message.ahead:
                    self._take_ahead(stream, message.batch_id, batch)
                else:
                    self._waiting[stream] = message.batch_id, batch
            elif requests:
                started = time.monotonic()
                self._prefetch(stream, requests)
                self.totals.work_seconds += time.monotonic() - started
        except ForedraftError as error:
            stream.reply(error)

    def close(self, stream: VerifierStream) -> None:
        self._waiting.pop(stream, None)
        self.streams.discard(stream)
        self._release(stream, list(stream.sessions))

    def step(self) -> bool:
        if not self._waiting:
            return False
        self._draft_waiting()
        return True

    def _release(self, stream: VerifierStream, session_ids: list[int]) -> None:
        for session_id in session_ids:
            if session := stream.sessions.pop(session_id, None):
                self._release_request(session.id)
                stream.spans.pop(session_id).end(tokens=session.seq_data.output_length)

    def _count_work(self, seconds: float, drafts: int) -> None:
        self.totals.work_seconds += seconds * min(1, drafts / _FULL_BATCH)

    def _draft_waiting(self) -> None:
        waiting, self._waiting = self._waiting, {}
        started = time.monotonic()
        results = self._propose([batch for _, batch in waiting.values()])
        seconds = time.monotonic() - started
        self._seconds.observe(seconds)
        self._count_work(seconds, sum(map(len, results)))
        for (stream, (batch_id, _)), drafts in zip(waiting.items(), results, strict=True):
            self._send_drafts(stream, batch_id, drafts)

    def _send_drafts(
        self, stream: VerifierStream, batch_id: int, drafts: Drafts, further_seconds: float = 0.0
    ) -> None:
        packed = pack_drafts(drafts)
        self._reply(
            stream,
            drafter_pb2.DraftResponse(batch_id=batch_id, drafts=packed, further_seconds=further_seconds),
        )
        self._proposed.inc(len(drafts.tokens))
