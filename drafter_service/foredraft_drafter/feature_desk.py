"""The desk of a drafter that reads the target's features: DFlash or EAGLE-3."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from prometheus_client import CollectorRegistry

from foredraft.errors import InvalidRequestError
from foredraft_drafter.desk import Desk
from foredraft_drafter.draft_model import Batch
from foredraft_drafter.feature_intake import FeatureIntake, ReceivedFeatures
from foredraft_drafter.features.proposer import FeatureProposer
from foredraft_drafter.streams import VerifierStream
from foredraft_engine.feature_wire import check_terms, row_bytes
from foredraft_engine.proposer import Draft, DraftRequest
from foredraft_kv.transfer.connector import Connector
from foredraft_kv.transfer.receiver import Receiver
from foredraft_proto.internal import drafter_pb2

# A verifier that asks for a draft has to wait while a run is taken in.
_RUN_TOKENS, _GPU_RUN_TOKENS = 512, 2048


class FeatureDesk(Desk):
    def __init__(
        self,
        proposer: FeatureProposer,
        terms: drafter_pb2.FeatureTerms,
        connector: Connector,
        post: Callable[[Callable[[], None]], None],
        registry: CollectorRegistry,
    ) -> None:
        super().__init__(registry)
        self._proposer = proposer
        self._terms = terms
        self._connector = connector
        self._post = post
        self._run_tokens = _GPU_RUN_TOKENS if proposer.device.type == "cuda" else _RUN_TOKENS
        self._intakes: dict[VerifierStream, FeatureIntake] = {}
        # The sessions whose runs came on the stream, and have had no receipt.
        self._owed: dict[VerifierStream, list[int]] = {}
        # Requests that sit their verifier's step out, and drafts made for such, with the lengths they follow.
        self._resting: dict[int, tuple[VerifierStream, DraftRequest]] = {}
        self._drafted: dict[int, tuple[int, Draft]] = {}

    def welcome(self, stream: VerifierStream, greeting: drafter_pb2.Greeting) -> drafter_pb2.DraftResponse:
        check_terms(self._terms, greeting.features)
        receiver = None
        if address := greeting.parcel_address:
            receiver = Receiver(address, row_bytes(self._terms), self._connector, parcels=True)
        self._intakes[stream] = FeatureIntake(self._terms, self._run_tokens, receiver, self._post)
        response = super().welcome(stream, greeting)
        response.feature_run_tokens = self._run_tokens
        return response

    def close(self, stream: VerifierStream) -> None:
        super().close(stream)
        self._owed.pop(stream, None)
        self._intakes.pop(stream).close()

    def _read(self, stream: VerifierStream, message: drafter_pb2.DraftRequest) -> list[DraftRequest]:
        intake, requests = self._intakes[stream], []
        for update in message.updates:
            request, run = stream.apply(update), update.features
            intake.check(run, len(request.transcript.tokens))
            if not run.parcel:
                requests.append(self._with_features(request, run.start, intake.unpack(run)))
                if update.HasField("features"):
                    self._owed.setdefault(stream, []).append(update.session_id)
            elif message.batch_id:
                raise InvalidRequestError("a draft cannot wait for a parcel", field="features")
            else:
                intake.pull(run, partial(self._take_parcel, stream, update.session_id, request, run.start))
        return requests

    def _with_features(self, request: DraftRequest, start: int, rows: torch.Tensor) -> DraftRequest:
        covered = partial(self._proposer.covered, request.id)
        return replace(request, features=ReceivedFeatures(start, rows, covered))

    def _take_parcel(
        self,
        stream: VerifierStream,
        session_id: int,
        request: DraftRequest,
        start: int,
        rows: torch.Tensor | None,
    ) -> None:
        if rows is not None and stream.request_id(session_id) == request.id:
            started = time.monotonic()
            self._proposer.read_ahead([self._with_features(request, start, rows)])
            self.totals.work_seconds += time.monotonic() - started
        receipt = self._receipt(stream, session_id)
        receipt.link_failed = rows is None
        stream.reply(drafter_pb2.DraftResponse(receipts=[receipt]))

    def _receipt(self, stream: VerifierStream, session_id: int) -> drafter_pb2.FeatureReceipt:
        request_id = stream.request_id(session_id)
        covered = 0 if request_id is None else self._proposer.covered(request_id)
        return drafter_pb2.FeatureReceipt(session_id=session_id, covered=covered)

    def _reply(self, stream: VerifierStream, response: drafter_pb2.DraftResponse) -> None:
        response.receipts.extend(self._receipt(stream, one) for one in self._owed.pop(stream, ()))
        stream.reply(response)

    def _read_ahead(self, stream: VerifierStream, requests: Sequence[DraftRequest]) -> None:
        self._proposer.read_ahead(requests)
        if stream in self._owed:
            self._reply(stream, drafter_pb2.DraftResponse())
        self._resting |= {one.id: (stream, one) for one in requests if one.max_depth > 0}

    def _propose(self, batches: Sequence[Batch]) -> list[list[Draft]]:
        drafts = {}
        for request in (request for batch in batches for request in batch.requests):
            self._resting.pop(request.id, None)
            length, draft = self._drafted.pop(request.id, (0, None))
            if draft and length == len(request.transcript.tokens):
                drafts[request.id] = draft
        drafts |= self._draft(
            [
                Batch([one for one in batch.requests if one.id not in drafts], batch.effort)
                for batch in batches
            ]
        )
        return [[drafts[request.id] for request in batch.requests] for batch in batches]

    def _draft(self, batches: Sequence[Batch]) -> dict[int, Draft]:
        batches = [batch for batch in batches if batch.requests]
        answers = self._proposer.propose_batches(batches) if batches else []
        return {
            request.id: draft
            for batch, drafts in zip(batches, answers, strict=True)
            for request, draft in zip(batch.requests, drafts, strict=True)
        }

    def _use_free_time(self) -> bool:
        """A draft needs the features of the step before it, so only a resting request's can be made early."""
        resting, self._resting = self._resting.values(), {}
        batches = [
            Batch([request for owner, request in resting if owner is stream], stream.ahead.effort)
            for stream in {stream for stream, _ in resting}
            if stream.ahead
        ]
        started = time.monotonic()
        drafts = self._draft(batches)
        for _, request in resting:
            if request.id in drafts:
                self._drafted[request.id] = len(request.transcript.tokens), drafts[request.id]
        self._count_work(time.monotonic() - started, len(drafts))
        return bool(drafts)

    def _forget(self, request_id: int) -> None:
        self._resting.pop(request_id, None)
        self._drafted.pop(request_id, None)
        self._proposer.release(request_id)
