"""Drafts from drafters in other processes, over one stream for each."""

import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import grpc

from foredraft.status import from_rpc_error
from foredraft_common import rpc
from foredraft_common.authentication import pod_metadata
from foredraft_common.pod_channels import open_pod_channel
from foredraft_common.sampling_params_wire import pack_params
from foredraft_engine.draft_wire import pack_draft_budget, unpack_drafts
from foredraft_engine.hidden_state_wire import HIDDEN_STATE_MISMATCH
from foredraft_engine.member import usable_cores
from foredraft_engine.proposer import NO_HINT, DraftBudget, DraftRequest, Drafts
from foredraft_proto.internal import drafter_pb2, drafter_pb2_grpc
from foredraft_verifier.spec_decode.hidden_state_feed import HiddenStateFeed, HiddenStateSource
from foredraft_verifier.spec_decode.speculator import DraftsAhead

_log = logging.getLogger(__name__)
_RECONNECT_SECONDS = 0.25
# A drafter that has refused will refuse again, until it is replaced.
_REFUSED_SECONDS = 5.0
# The drafter gets the time of one plain step, and as much again for the round trip and its running step.
_WAIT_FACTOR = 2
# A late answer is waited for this share of a step.
_GRACE_SHARE = 0.02
# The weight of the latest answer in the running means of the shortest wait and its deviation.
_WAIT_WEIGHT = 0.1


def _session_start(request: DraftRequest) -> drafter_pb2.SessionStart:
    seq_data = request.seq_data
    return drafter_pb2.SessionStart(
        cache_scope=seq_data.cache_scope,
        params=pack_params(seq_data.params),
        prompt_length=seq_data.prompt_length,
        kv_source=request.kv_source,
        traceparent=request.traceparent,
    )


class _DrafterStream:
    """The stream to one drafter. Its sessions end with it, so a new stream starts from nothing."""

    def __init__(
        self,
        address: str,
        handshake: drafter_pb2.Handshake,
        source: HiddenStateSource | None,
        report_failure: bool,
    ) -> None:
        # Set once the stream has ended.
        self.retry_at: float | None = None
        self.connected = self.drafts_ahead = False
        self._source = source
        self._feed: HiddenStateFeed | None = None
        # The requests whose hidden states are to follow the next request for drafts.
        self._behind: list[DraftRequest] = []
        # Set by every response, and when the stream ends.
        self._responded = threading.Event()
        self._timed_out = False
        self._address = address
        self._report_failure = report_failure
        self._outbox: queue.SimpleQueue[drafter_pb2.DraftRequest | None] = queue.SimpleQueue()
        self._inbox: queue.SimpleQueue[drafter_pb2.DraftResponse | None] = queue.SimpleQueue()
        self._tokens_sent: dict[int, int] = {}
        self._batch_ids = itertools.count(1)
        self._pending_batch_id = 0
        # The batch asked for ahead: its id, its requests' ids and lengths, and then the answer.
        self._asked_ahead: tuple[int, list[int], list[int]] | None = None
        self._answer_ahead: drafter_pb2.DraftResponse | None = None
        self._asked_ahead_at = self._grace_seconds = self.shortest_wait = self._jitter = 0.0
        self._channel = open_pod_channel(address)
        self._outbox.put(drafter_pb2.DraftRequest(handshake=handshake))
        self._responses = drafter_pb2_grpc.DrafterServiceStub(self._channel).Draft(
            iter(self._outbox.get, None), metadata=pod_metadata()
        )
        threading.Thread(target=self._listen, name=f"drafter {address}", daemon=True).start()

    def _listen(self) -> None:
        pause = _RECONNECT_SECONDS
        try:
            for response in self._responses:
                self._on_response(response)
        except grpc.RpcError as error:
            refused = from_rpc_error(error).reason == HIDDEN_STATE_MISMATCH
            pause = _REFUSED_SECONDS if refused else pause
            missed = bool(self._tokens_sent) if self.connected else self._report_failure or refused
            if missed and error.code() != grpc.StatusCode.CANCELLED:
                _log.warning("decoding without the drafter at %s: %s", self._address, error.details())
        finally:
            self.retry_at = time.monotonic() + pause
            if self._feed:
                self._feed.close()
            self._responded.set()
            self._inbox.put(None)
            self._outbox.put(None)
            self._channel.close()

    def _on_response(self, response: drafter_pb2.DraftResponse) -> None:
        if not self.connected:
            if self._source and response.hidden_state_chunk_tokens:
                self._feed = HiddenStateFeed(self._source, response.hidden_state_chunk_tokens)
            self.connected, self.drafts_ahead = True, response.drafts_ahead
            _log.info("drafting with %s", self._address)
        if self._feed:
            self._feed.deliver(response.acks)
        if 0 < response.batch_id == self._pending_batch_id and self._inbox.empty():
            self._inbox.put(response)
        elif (asked := self._asked_ahead) and response.batch_id == asked[0]:
            wait = time.monotonic() - self._asked_ahead_at - response.further_seconds
            # Written so that NaN is left out, and capped, so that one stall or prefill counts for little.
            if wait > 0:
                mean = self.shortest_wait or wait
                error = min(wait - mean, mean / 2)
                self.shortest_wait = mean + _WAIT_WEIGHT * error
                self._jitter += _WAIT_WEIGHT * (abs(error) - self._jitter)
            self._answer_ahead = response
        self._timed_out = False
        self._responded.set()

    def close(self) -> None:
        self._responses.cancel()

    def is_free(self) -> bool:
        """A drafter with a response outstanding gets no new request, so a hung one costs a single wait."""
        if self._pending_batch_id:
            self.collect(0)
        return not self._pending_batch_id and self.retry_at is None

    def _message(
        self, requests: Sequence[DraftRequest], chunks: Sequence[drafter_pb2.HiddenStateChunk | None]
    ) -> drafter_pb2.DraftRequest:
        """Brings the drafter's sessions up to date."""
        message, counts, tokens = drafter_pb2.DraftRequest(), [], []
        for request, chunk in zip(requests, chunks, strict=True):
            known, sent = request.seq_data.tokens, self._tokens_sent.get(request.id, 0)
            self._tokens_sent[request.id] = len(known)
            counts.append(len(known) - sent)
            tokens += known[sent:]
            if chunk or request.hint.tokens or not sent:
                message.updates.add(
                    session_id=request.id,
                    start=None if sent else _session_start(request),
                    hint_token_ids=request.hint.tokens,
                    hint_probs=request.hint.confidences,
                    hidden_states=chunk,
                )
        message.session_ids.extend([request.id for request in requests])
        message.max_depths.extend([request.max_depth for request in requests])
        message.token_counts.extend(counts)
        message.token_ids.extend(tokens)
        return message

    def prefetch(self, requests: Sequence[DraftRequest]) -> None:
        chunks = self._feed.chunks_to_prefetch(requests) if self._feed else [None] * len(requests)
        news = [
            (one, chunk)
            for one, chunk in zip(requests, chunks, strict=True)
            if chunk or one.id not in self._tokens_sent
        ]
        if news:
            self._outbox.put(self._message(*zip(*news, strict=True)))

    def catch_up(self, requests: Sequence[DraftRequest]) -> list[DraftRequest]:
        """Returns the requests that can be drafted for, and arranges to send what the others lack."""
        self._responded.clear()
        if not self.connected:
            return []
        if not self._feed:
            return list(requests)
        ready, behind = self._feed.split(requests)
        self._behind = [replace(request, max_depth=0, hint=NO_HINT) for request in behind]
        if behind and not ready:
            self._feed_behind()
            ready, _ = self._feed.split(requests)
        return ready

    def _feed_behind(self) -> None:
        behind, self._behind = self._behind, []
        if behind:
            self.prefetch(behind)

    def wait_until_caught_up(self, requests: Sequence[DraftRequest], deadline: float) -> list[DraftRequest]:
        """Call it after a `catch_up` that returned none. An unresponsive drafter costs a single wait."""
        while self.retry_at is None and not self._timed_out:
            if self._feed and not any(map(self._feed.is_nearly_ready, requests)):
                break
            if not self._responded.wait(deadline - time.monotonic()):
                self._timed_out = True
            elif ready := self.catch_up(requests):
                return ready
        return self.catch_up(requests)

    def _ask(
        self, batch_id: int, requests: Sequence[DraftRequest], budget: DraftBudget, *, ahead: bool
    ) -> None:
        chunks = self._feed.chunks_for_draft(requests) if self._feed else [None] * len(requests)
        message = self._message(requests, chunks)
        message.batch_id, message.ahead = batch_id, ahead
        message.draft_budget.CopyFrom(pack_draft_budget(budget))
        self._outbox.put(message)

    def request_drafts(self, requests: Sequence[DraftRequest], draft_budget: DraftBudget) -> None:
        self._pending_batch_id = next(self._batch_ids)
        self._ask(self._pending_batch_id, requests, draft_budget, ahead=False)
        # The drafter stores these after it has answered, which is while the verifier runs its step.
        self._feed_behind()

    def collect(self, seconds: float) -> Drafts | None:
        try:
            response = self._inbox.get(timeout=max(0.0, seconds))
        except queue.Empty:
            return None
        if response is None or response.batch_id != self._pending_batch_id:
            return None
        self._pending_batch_id = 0
        return unpack_drafts(response.drafts)

    def start_ahead(self, requests: Sequence[DraftRequest], draft_budget: DraftBudget) -> None:
        """A drafter that still owes such an answer gets no new request."""
        if not self.drafts_ahead or (self._asked_ahead and self._answer_ahead is None):
            return
        batch_id, lengths = next(self._batch_ids), [len(one.seq_data.tokens) for one in requests]
        self._answer_ahead, self._asked_ahead = None, (batch_id, [one.id for one in requests], lengths)
        self._asked_ahead_at, self._grace_seconds = time.monotonic(), _GRACE_SHARE * draft_budget.seconds
        seconds = max(0.0, draft_budget.seconds - self.shortest_wait - self._jitter)
        self._ask(batch_id, requests, replace(draft_budget, seconds=seconds), ahead=True)

    def collect_ahead(self) -> DraftsAhead | None:
        if not self._asked_ahead:
            return None
        if self._answer_ahead is None:
            # It is often a moment away, or has arrived and only needs the GIL.
            self._responded.clear()
            if self._answer_ahead is None:
                self._responded.wait(self._grace_seconds)
        # A drafter that hangs costs a single wait.
        self._grace_seconds = 0.0
        if (answer := self._answer_ahead) is None:
            return None
        (_, request_ids, lengths), self._asked_ahead = self._asked_ahead, None
        return DraftsAhead(request_ids, lengths, unpack_drafts(answer.drafts))

    def release(self, request_id: int) -> None:
        if self._feed:
            self._feed.release(request_id)
        if self._tokens_sent.pop(request_id, None):
            self._outbox.put(drafter_pb2.DraftRequest(released=[request_id]))


def _in_order(requests: Sequence[DraftRequest], answers: list[tuple[list[DraftRequest], Drafts]]) -> Drafts:
    if len(answers) == 1 and len(answers[0][0]) == len(requests):
        return answers[0][1]
    by_id = {one.id: draft for group, drafts in answers for one, draft in zip(group, drafts, strict=False)}
    return Drafts.of(by_id.get(request.id, NO_HINT) for request in requests)


class RemoteProposer:
    def __init__(
        self,
        tokenizer_hash: str,
        on_late: Callable[[], None] = lambda: None,
        source: HiddenStateSource | None = None,
        gpus: Sequence[str] = (),
    ) -> None:
        """With a `source`, the requests come with hidden states, for the drafters that read them."""
        self._source = source
        self._on_late = on_late
        self._gpus = [gpu for gpu in gpus if gpu]
        self._tokenizer_hash = tokenizer_hash
        self._links: dict[str, _DrafterStream] = {}

    @property
    def drafts_ahead(self) -> bool:
        return any(link.drafts_ahead and link.retry_at is None for link in self._links.values())

    @property
    def shortest_wait(self) -> float:
        return max((link.shortest_wait for link in self._links.values()), default=0.0)

    def close(self) -> None:
        for link in self._links.values():
            link.close()

    def prefetch(self, requests: Sequence[DraftRequest]) -> None:
        if not requests:
            return
        for link, group in self._by_free_stream(requests).items():
            link.prefetch(group)

    def propose(self, requests: Sequence[DraftRequest], draft_budget: DraftBudget) -> Drafts:
        return self.start_proposing(requests, draft_budget)()

    def start_proposing(
        self, requests: Sequence[DraftRequest], draft_budget: DraftBudget
    ) -> Callable[[], Drafts]:
        groups = self._by_free_stream(requests)
        if self._source:
            groups = self._caught_up(groups, draft_budget)
        deadline = time.monotonic() + draft_budget.seconds * _WAIT_FACTOR
        for link, group in groups.items():
            link.request_drafts(group, draft_budget)
        # gRPC's thread needs the GIL to send them, and the caller may have work that would keep it.
        time.sleep(0)
        return partial(self._collect, requests, groups, deadline)

    def _collect(
        self,
        requests: Sequence[DraftRequest],
        groups: dict[_DrafterStream, list[DraftRequest]],
        deadline: float,
    ) -> Drafts:
        answers = []
        for link, group in groups.items():
            if (drafts := link.collect(deadline - time.monotonic())) is None:
                self._on_late()
            else:
                answers.append((group, drafts))
        return _in_order(requests, answers)

    def start_ahead(self, requests: Sequence[DraftRequest], draft_budget: DraftBudget) -> None:
        for link, group in self._by_free_stream(requests).items():
            link.start_ahead(group, draft_budget)
        # gRPC's thread needs the GIL to send them, and the caller has work that would keep it.
        time.sleep(0)

    def collect_ahead(self) -> Iterable[DraftsAhead]:
        return [answer for link in self._links.values() if (answer := link.collect_ahead())]

    def release(self, request_id: int) -> None:
        for link in self._links.values():
            link.release(request_id)

    def _caught_up(
        self, groups: dict[_DrafterStream, list[DraftRequest]], draft_budget: DraftBudget
    ) -> dict[_DrafterStream, list[DraftRequest]]:
        ready = {link: link.catch_up(group) for link, group in groups.items()}
        # Hidden states in flight are waited for only if that delays no other request's draft.
        deadline = time.monotonic() + draft_budget.seconds
        for link, group in groups.items():
            if not any(ready.values()):
                ready[link] = link.wait_until_caught_up(group, deadline)
        return {link: group for link, group in ready.items() if group}

    def _handshake(self) -> drafter_pb2.Handshake:
        return drafter_pb2.Handshake(
            versions=rpc.VERSIONS,
            tokenizer_hash=self._tokenizer_hash,
            cores=usable_cores(),
            gpus=self._gpus,
            hidden_states=self._source.state_format if self._source else None,
            transfer_buffer_address=self._source.transfer_buffers.address if self._source else "",
        )

    def _by_free_stream(self, requests: Sequence[DraftRequest]) -> dict[_DrafterStream, list[DraftRequest]]:
        groups: dict[str, list[DraftRequest]] = {}
        for request in requests:
            if request.drafter:
                groups.setdefault(request.drafter, []).append(request)
        now = time.monotonic()
        ended = {address for address, link in self._links.items() if link.retry_at and link.retry_at < now}
        self._links = {address: link for address, link in self._links.items() if address not in ended}
        for address in groups.keys() - self._links.keys():
            self._links[address] = _DrafterStream(
                address, self._handshake(), self._source, report_failure=address not in ended
            )
        return {
            self._links[address]: group for address, group in groups.items() if self._links[address].is_free()
        }
