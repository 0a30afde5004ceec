"""The scheduler of a drafter that reads the target's hidden states: DFlash or EAGLE-3."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from prometheus_client import CollectorRegistry

from foredraft.errors import InvalidRequestError
from foredraft_drafter.draft_model.proposer import Batch
from foredraft_drafter.hidden_states.proposer import HiddenStateProposer
from foredraft_drafter.serving.hidden_state_intake import HiddenStateReceiver, ReceivedHiddenStates
from foredraft_drafter.serving.scheduler import DraftScheduler
from foredraft_drafter.serving.streams import VerifierStream
from foredraft_engine.hidden_state_wire import check_hidden_state_format, row_bytes
from foredraft_engine.proposer import DraftRequest, Drafts
from foredraft_kv.transfer.connector import Connector
from foredraft_kv.transfer.receiver import Receiver
from foredraft_proto.internal import drafter_pb2

# Bounds a chunk of hidden states, because a draft request has to wait while one is prefilled.
_CHUNK_TOKENS, _GPU_CHUNK_TOKENS = 512, 2048


class HiddenStateDraftScheduler(DraftScheduler):
    def __init__(
        self,
        proposer: HiddenStateProposer,
        state_format: drafter_pb2.HiddenStateFormat,
        connector: Connector,
        post: Callable[[Callable[[], None]], None],
        registry: CollectorRegistry,
    ) -> None:
        super().__init__(registry)
        self._proposer = proposer
        self._state_format = state_format
        self._connector = connector
        self._post = post
        self._chunk_tokens = _GPU_CHUNK_TOKENS if proposer.device.type == "cuda" else _CHUNK_TOKENS
        self._intakes: dict[VerifierStream, HiddenStateReceiver] = {}
        # The sessions whose hidden states came inline on the stream and are not yet acknowledged.
        self._unacknowledged: dict[VerifierStream, list[int]] = {}

    def answer_handshake(
        self, stream: VerifierStream, handshake: drafter_pb2.Handshake
    ) -> drafter_pb2.DraftResponse:
        check_hidden_state_format(self._state_format, handshake.hidden_states)
        receiver = None
        if address := handshake.transfer_buffer_address:
            receiver = Receiver(
                address, row_bytes(self._state_format), self._connector, transfer_buffers=True
            )
        self._intakes[stream] = HiddenStateReceiver(
            self._state_format, self._chunk_tokens, receiver, self._post
        )
        response = super().answer_handshake(stream, handshake)
        response.hidden_state_chunk_tokens = self._chunk_tokens
        return response

    def close(self, stream: VerifierStream) -> None:
        super().close(stream)
        self._unacknowledged.pop(stream, None)
        self._intakes.pop(stream).close()

    def _read(self, stream: VerifierStream, message: drafter_pb2.DraftRequest) -> list[DraftRequest]:
        intake, requests = self._intakes[stream], []
        updates = {update.session_id: update for update in message.updates}
        for session_id, request in zip(message.session_ids, stream.apply(message), strict=True):
            update = updates.get(session_id) or drafter_pb2.SessionUpdate()
            chunk = update.hidden_states
            intake.check(chunk, len(request.seq_data.tokens))
            if not chunk.transfer_buffer:
                requests.append(self._with_hidden_states(request, chunk.start, intake.unpack(chunk)))
                if update.HasField("hidden_states"):
                    self._unacknowledged.setdefault(stream, []).append(session_id)
            elif message.batch_id:
                raise InvalidRequestError("a draft cannot wait for a transfer", field="hidden_states")
            else:
                intake.pull(
                    chunk,
                    partial(self._take_transfer_buffer, stream, session_id, request, chunk.start),
                )
        return requests

    def _with_hidden_states(self, request: DraftRequest, start: int, rows: torch.Tensor) -> DraftRequest:
        covered = partial(self._proposer.covered, request.id)
        return replace(request, hidden_states=ReceivedHiddenStates(start, rows, covered))

    def _take_transfer_buffer(
        self,
        stream: VerifierStream,
        session_id: int,
        request: DraftRequest,
        start: int,
        rows: torch.Tensor | None,
    ) -> None:
        if rows is not None and stream.request_id(session_id) == request.id:
            started = time.monotonic()
            self._proposer.prefetch([self._with_hidden_states(request, start, rows)])
            self.totals.work_seconds += time.monotonic() - started
        ack = self._ack(stream, session_id)
        ack.link_failed = rows is None
        stream.reply(drafter_pb2.DraftResponse(acks=[ack]))

    def _ack(self, stream: VerifierStream, session_id: int) -> drafter_pb2.HiddenStateAck:
        request_id = stream.request_id(session_id)
        covered = 0 if request_id is None else self._proposer.covered(request_id)
        return drafter_pb2.HiddenStateAck(session_id=session_id, covered=covered)

    def _reply(self, stream: VerifierStream, response: drafter_pb2.DraftResponse) -> None:
        response.acks.extend(self._ack(stream, one) for one in self._unacknowledged.pop(stream, ()))
        stream.reply(response)

    def _prefetch(self, stream: VerifierStream, requests: Sequence[DraftRequest]) -> None:
        self._proposer.prefetch(requests)
        if stream in self._unacknowledged:
            self._reply(stream, drafter_pb2.DraftResponse())

    def _propose(self, batches: Sequence[Batch]) -> list[Drafts]:
        return self._proposer.propose_batches(batches)

    def _release_request(self, request_id: int) -> None:
        self._proposer.release(request_id)
