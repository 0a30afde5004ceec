"""Where a drafter's verifiers queue."""

import time
from collections.abc import Callable
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Histogram

from foredraft.errors import ForedraftError
from foredraft.telemetry import SECONDS_BUCKETS, gauge
from foredraft_drafter.draft_model import Batch, DraftModelProposer
from foredraft_drafter.streams import VerifierStream, read_effort
from foredraft_engine.load_metrics import LoadMetrics
from foredraft_engine.proposer import DraftRequest
from foredraft_kv.fetcher import Fetch
from foredraft_kv.keys import chain_keys, reusable_length, root_key
from foredraft_proto.internal import drafter_pb2, member_pb2

# The share of a verifier's step spent working ahead. Later steps find little, take memory bandwidth from
# the verifier, and may still be running when it asks.
_AHEAD_SHARE = 0.7
# An answer for this many requests counts wholly as work. One for fewer has room for more, in the same time.
_FULL_ANSWER = 64

Reply = Callable[[drafter_pb2.DraftResponse | ForedraftError], object]


class Desk:
    """Gathers the verifiers' messages and answers them together. Only the worker thread calls it."""

    def __init__(
        self,
        proposer: DraftModelProposer,
        fetch: Callable[[list[bytes], str], Fetch | None],
        post: Callable[[Callable[[], None]], None],
        registry: CollectorRegistry,
    ) -> None:
        self._fetch = fetch
        self._post = post
        # When to stop waiting for each request's prefix.
        self._fetch_deadlines: dict[int, float] = {}
        self._proposer = proposer
        self._waiting: dict[VerifierStream, tuple[int, Batch, Reply]] = {}
        self.streams: set[VerifierStream] = set()
        self.totals = member_pb2.LoadTotals()
        registry.register(LoadMetrics(self.totals, LoadMetrics.OF_DRAFTER))
        self._proposed = Counter("foredraft_proposed_tokens", "Draft tokens sent.", registry=registry)
        self._seconds = Histogram(
            "foredraft_draft_seconds",
            "The time to answer a batch.",
            buckets=SECONDS_BUCKETS,
            registry=registry,
        )
        gauge(registry, "foredraft_sessions", "Choices being drafted for.", self.count_sessions)
        gauge(registry, "foredraft_verifiers_served", "Verifiers' open streams.", lambda: len(self.streams))

    def count_sessions(self) -> int:
        """Any thread may ask."""
        return sum(len(stream.sessions) for stream in self.streams.copy())

    def receive(self, stream: VerifierStream, message: drafter_pb2.DraftRequest, reply: Reply) -> None:
        if stream in self._waiting:
            # The verifier gave up on its batch. Answer it before its sessions change.
            self._answer()
        self.streams.add(stream)
        self._release(stream, list(message.released))
        try:
            requests = [stream.apply(update) for update in message.updates]
            for update, request in zip(message.updates, requests, strict=True):
                if update.HasField("start"):
                    self._fetch_prefix(request)
            if message.batch_id:
                self._waiting[stream] = message.batch_id, Batch(requests, read_effort(message.effort)), reply
            elif requests:
                started = time.monotonic()
                self._proposer.read_ahead(requests)
                if not any(request.max_depth for request in requests):
                    self.totals.work_seconds += time.monotonic() - started
                if stream.ahead and (next_up := [one for one in requests if one.max_depth > 0]):
                    stream.ahead = Batch(next_up, stream.ahead.effort)
        except ForedraftError as error:
            reply(error)

    def close(self, stream: VerifierStream) -> None:
        self._waiting.pop(stream, None)
        self.streams.discard(stream)
        self._release(stream, list(stream.sessions))

    def step(self) -> bool:
        now = time.monotonic()
        for request_id in [one for one, deadline in self._fetch_deadlines.items() if deadline < now]:
            self._resume(request_id)
        if self._waiting:
            self._answer()
            return True
        if self._proposer.catch_up():
            self.totals.work_seconds += time.monotonic() - now
            return True
        # Working ahead fills time that is free, so it is no load.
        ahead = [stream.ahead for stream in self.streams if stream.ahead and now < stream.ahead_until]
        return self._proposer.work_ahead(ahead)

    def _fetch_prefix(self, request: DraftRequest) -> None:
        tokens, runner = request.transcript.tokens, self._proposer.runner
        if len(tokens) > runner.context_length:
            return
        root = root_key(runner.fingerprint, request.transcript.cache_scope)
        if fetch := self._fetch(chain_keys(root, tokens[: reusable_length(len(tokens))]), request.kv_source):
            self._proposer.await_prefix(request)
            self._fetch_deadlines[request.id] = fetch.deadline
            fetch.done.add_done_callback(lambda _: self._post(partial(self._resume, request.id)))

    def _resume(self, request_id: int) -> None:
        if self._fetch_deadlines.pop(request_id, None):
            self._proposer.resume(request_id)

    def _release(self, stream: VerifierStream, session_ids: list[int]) -> None:
        for session_id in session_ids:
            if session := stream.sessions.pop(session_id, None):
                self._proposer.release(session[0])
                stream.spans.pop(session_id).end(tokens=session[1].output_length)

    def _answer(self) -> None:
        waiting, self._waiting = self._waiting, {}
        started = time.monotonic()
        answers = self._proposer.propose_batches([batch for _, batch, _ in waiting.values()])
        seconds = time.monotonic() - started
        self._seconds.observe(seconds)
        self.totals.work_seconds += seconds * min(1, sum(map(len, answers)) / _FULL_ANSWER)
        self._proposed.inc(sum(len(draft) for drafts in answers for draft in drafts))
        for (stream, (batch_id, batch, reply)), drafts in zip(waiting.items(), answers, strict=True):
            reply(drafter_pb2.DraftResponse(batch_id=batch_id, trees=[draft.to_proto() for draft in drafts]))
            stream.ahead = batch if stream.overlap else None
            stream.ahead_until = time.monotonic() + _AHEAD_SHARE * batch.effort.seconds
