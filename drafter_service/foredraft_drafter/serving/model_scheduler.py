"""The scheduler of an ordinary draft model, which needs only tokens and shares KV with its peers."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from prometheus_client import CollectorRegistry

from foredraft_drafter.draft_model.proposer import Batch, DraftModelProposer
from foredraft_drafter.serving.scheduler import DraftScheduler
from foredraft_drafter.serving.streams import VerifierStream
from foredraft_engine.proposer import DraftRequest, Drafts
from foredraft_kv.fetcher import Fetch
from foredraft_kv.keys import chain_keys, reusable_length, root_key
from foredraft_proto.internal import drafter_pb2


@dataclass(slots=True)
class _Ahead:
    """A batch that is drafted for while its verifier runs a step."""

    batch_id: int
    batch: Batch
    first_step_ended: float | None = None

    def seconds_left(self, now: float) -> float:
        return self.batch.draft_budget.seconds - (now - (self.first_step_ended or now))


class ModelDraftScheduler(DraftScheduler):
    def __init__(
        self,
        proposer: DraftModelProposer,
        fetch: Callable[..., Fetch | None],
        post: Callable[[Callable[[], None]], None],
        registry: CollectorRegistry,
    ) -> None:
        super().__init__(registry)
        self._proposer = proposer
        self._fetch = fetch
        self._post = post
        # When to stop waiting for each request's prefix.
        self._fetch_deadlines: dict[int, float] = {}
        self._ahead: dict[VerifierStream, _Ahead] = {}

    def answer_handshake(
        self, stream: VerifierStream, handshake: drafter_pb2.Handshake
    ) -> drafter_pb2.DraftResponse:
        return drafter_pb2.DraftResponse(drafts_ahead=stream.overlap)

    def step(self) -> bool:
        now = time.monotonic()
        for request_id in [one for one, deadline in self._fetch_deadlines.items() if deadline < now]:
            self._resume(request_id)
        return super().step() or self._draft_ahead() or self._prefill()

    def interrupt(self) -> None:
        self._proposer.interrupt_guard.request_interrupt()

    def close(self, stream: VerifierStream) -> None:
        self._ahead.pop(stream, None)
        super().close(stream)

    def _read(self, stream: VerifierStream, message: drafter_pb2.DraftRequest) -> list[DraftRequest]:
        if stream in self._ahead and (message.session_ids or message.batch_id):
            self._answer_ahead(stream)
        new = [one.session_id for one in message.updates if one.session_id not in stream.sessions]
        requests = stream.apply(message)
        for session_id in dict.fromkeys(new):
            self._fetch_prefix(stream.sessions[session_id])
        return requests

    def _prefetch(self, stream: VerifierStream, requests: Sequence[DraftRequest]) -> None:
        self._proposer.prefetch(requests)

    def _propose(self, batches: Sequence[Batch]) -> list[Drafts]:
        return self._proposer.propose_batches(batches)

    def _take_ahead(self, stream: VerifierStream, batch_id: int, batch: Batch) -> None:
        self._ahead[stream] = _Ahead(batch_id, batch)
        self._proposer.begin_ahead(batch)

    def _draft_ahead(self) -> bool:
        """Runs one step for all such batches, and answers those that have no time for another."""
        if not self._ahead:
            return False
        started, batches = time.monotonic(), [one.batch for one in self._ahead.values()]
        worked = self._proposer.draft_ahead(
            batches, min(one.seconds_left(started) for one in self._ahead.values())
        )
        ended = time.monotonic()
        self._count_work(ended - started, sum(len(batch.requests) for batch in batches))
        next_seconds = min(ended - started, 2 * self._proposer.least_step_seconds)
        for stream, ahead in self._ahead.copy().items():
            ahead.first_step_ended = ahead.first_step_ended or ended
            if not worked or ahead.seconds_left(ended) < next_seconds:
                self._answer_ahead(stream)
        return True

    def _answer_ahead(self, stream: VerifierStream) -> None:
        ahead, now = self._ahead.pop(stream), time.monotonic()
        drafts = self._proposer.end_ahead(ahead.batch)
        self._send_drafts(stream, ahead.batch_id, drafts, now - (ahead.first_step_ended or now))

    def _prefill(self) -> bool:
        started = time.monotonic()
        worked = self._proposer.prefill_chunk()
        self.totals.work_seconds += worked * (time.monotonic() - started)
        return worked

    def _release_request(self, request_id: int) -> None:
        self._proposer.release(request_id)

    def _fetch_prefix(self, request: DraftRequest) -> None:
        tokens, runner = request.seq_data.tokens, self._proposer.runner
        if len(tokens) > runner.context_length:
            return
        root = root_key(runner.fingerprint, request.seq_data.cache_scope)
        keys = chain_keys(root, tokens[: reusable_length(len(tokens))])
        if fetch := self._fetch(keys, request.kv_source, tokens=tokens[:]):
            self._proposer.await_prefix(request)
            self._fetch_deadlines[request.id] = fetch.deadline
            fetch.done.add_done_callback(lambda _: self._post(partial(self._resume, request.id)))

    def _resume(self, request_id: int) -> None:
        if self._fetch_deadlines.pop(request_id, None):
            self._proposer.resume(request_id)
