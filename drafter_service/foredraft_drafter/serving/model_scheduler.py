"""The scheduler of an ordinary draft model, which needs only tokens and shares KV with its peers."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from prometheus_client import CollectorRegistry

from foredraft_drafter.draft_model.proposer import Batch, DraftModelProposer
from foredraft_drafter.serving.scheduler import DraftScheduler
from foredraft_drafter.serving.streams import VerifierStream
from foredraft_engine.proposer import Draft, DraftRequest
from foredraft_kv.fetcher import Fetch
from foredraft_kv.keys import chain_keys, reusable_length, root_key
from foredraft_proto.internal import drafter_pb2

# Drafting ahead that cannot be interrupted should end within this share of the verifier's step.
_AHEAD_SHARE = 0.9
# The assumed depth of a request's first draft, until the verifier asks for it.
_FIRST_DEPTH = 16


class ModelDraftScheduler(DraftScheduler):
    def __init__(
        self,
        proposer: DraftModelProposer,
        fetch: Callable[[list[bytes], str], Fetch | None],
        post: Callable[[Callable[[], None]], None],
        registry: CollectorRegistry,
    ) -> None:
        super().__init__(registry)
        self._proposer = proposer
        self._fetch = fetch
        self._post = post
        # When to stop waiting for each request's prefix.
        self._fetch_deadlines: dict[int, float] = {}

    def step(self) -> bool:
        now = time.monotonic()
        for request_id in [one for one, deadline in self._fetch_deadlines.items() if deadline < now]:
            self._resume(request_id)
        return super().step()

    def interrupt(self) -> None:
        self._proposer.interrupt_guard.request_interrupt()

    def _read(self, stream: VerifierStream, message: drafter_pb2.DraftRequest) -> list[DraftRequest]:
        requests = [stream.apply(update) for update in message.updates]
        for update, request in zip(message.updates, requests, strict=True):
            if update.HasField("start"):
                self._fetch_prefix(request)
        return requests

    def _prefetch(self, stream: VerifierStream, requests: Sequence[DraftRequest]) -> None:
        self._proposer.prefetch(requests)
        prompts = [replace(one, max_depth=_FIRST_DEPTH) for one in requests if not one.max_depth]
        # The verifier's prefill time is unknown, so draft ahead until its next request interrupts.
        if prompts and stream.ahead and self._proposer.interrupt_guard.possible:
            live = {request_id for request_id, _ in stream.sessions.values()}
            by_id = {one.id: one for one in (*stream.ahead.requests, *prompts) if one.id in live}
            stream.ahead = Batch(list(by_id.values()), stream.ahead.draft_budget)
            stream.ahead_until = math.inf

    def _propose(self, batches: Sequence[Batch]) -> list[list[Draft]]:
        return self._proposer.propose_batches(batches)

    def _plan_ahead(self, stream: VerifierStream, drafted: Batch) -> None:
        super()._plan_ahead(stream, drafted)
        if self._proposer.interrupt_guard.possible:
            stream.ahead_until = math.inf
        else:
            stream.ahead_until = time.monotonic() + _AHEAD_SHARE * self._proposer.seconds_to_verify(drafted)

    def _run_when_idle(self) -> bool:
        now = time.monotonic()
        if self._proposer.prefill_chunk():
            self.totals.work_seconds += time.monotonic() - now
            return True
        # Drafting ahead uses idle time, so it does not count as load.
        busy = [
            (one.ahead, one.ahead_until - now) for one in self.streams if one.ahead and now < one.ahead_until
        ]
        seconds_left = min((seconds for _, seconds in busy), default=0.0)
        return self._proposer.draft_ahead([batch for batch, _ in busy], seconds_left)

    def _release_request(self, request_id: int) -> None:
        self._proposer.release(request_id)

    def _fetch_prefix(self, request: DraftRequest) -> None:
        tokens, runner = request.seq_data.tokens, self._proposer.runner
        if len(tokens) > runner.context_length:
            return
        root = root_key(runner.fingerprint, request.seq_data.cache_scope)
        if fetch := self._fetch(chain_keys(root, tokens[: reusable_length(len(tokens))]), request.kv_source):
            self._proposer.await_prefix(request)
            self._fetch_deadlines[request.id] = fetch.deadline
            fetch.done.add_done_callback(lambda _: self._post(partial(self._resume, request.id)))

    def _resume(self, request_id: int) -> None:
        if self._fetch_deadlines.pop(request_id, None):
            self._proposer.resume(request_id)
