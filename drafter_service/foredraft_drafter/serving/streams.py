"""The sessions that one verifier has opened, and the checks on what it sends."""

import itertools
import math
from collections.abc import Callable

from foredraft.errors import ForedraftError, InvalidRequestError
from foredraft_common.sampling_params_wire import unpack_params
from foredraft_common.tracing import Span
from foredraft_engine.draft_wire import unpack_draft_budget
from foredraft_engine.proposer import MAX_DRAFT_NODES, NO_HINT, Draft, DraftBudget, DraftRequest
from foredraft_engine.sampling import SequenceData
from foredraft_proto.internal import drafter_pb2

_request_ids = itertools.count()

Reply = Callable[[drafter_pb2.DraftResponse | ForedraftError], object]


class VerifierStream:
    def __init__(self, overlap: bool, reply: Reply) -> None:
        self.reply = reply
        # Whether it is worth drafting during this verifier's steps.
        self.overlap = overlap
        # Session ids are the verifier's. Request ids are unique across verifiers.
        self.sessions: dict[int, tuple[int, SequenceData]] = {}
        self.spans: dict[int, Span] = {}

    def request_id(self, session_id: int) -> int | None:
        session = self.sessions.get(session_id)
        return session[0] if session else None

    def apply(self, update: drafter_pb2.SessionUpdate) -> DraftRequest:
        new_tokens, hint = list(update.new_token_ids), NO_HINT
        if update.hint_token_ids:
            hint = Draft.chain(update.hint_token_ids, update.hint_probs)
        if (hint and not hint.is_well_formed()) or min(new_tokens, default=0) < 0:
            raise InvalidRequestError(
                f"session {update.session_id} has a malformed hint or a negative token id"
            )
        if update.session_id not in self.sessions:
            start = update.start
            if not update.HasField("start") or not 0 < start.prompt_length <= len(update.new_token_ids):
                raise InvalidRequestError(f"session {update.session_id} has not been started with a prompt")
            seq_data = SequenceData([], start.prompt_length, unpack_params(start.params), start.cache_scope)
            self.sessions[update.session_id] = next(_request_ids), seq_data
            self.spans[update.session_id] = Span("draft", start.traceparent)
        request_id, seq_data = self.sessions[update.session_id]
        seq_data.tokens += new_tokens
        return DraftRequest(request_id, seq_data, min(update.max_depth, MAX_DRAFT_NODES), "", hint)


def read_draft_budget(message: drafter_pb2.DraftBudget) -> DraftBudget:
    draft_budget = unpack_draft_budget(message)
    curves = (draft_budget.top1_accept_probs, draft_budget.runner_up_accept_probs)
    amounts = (draft_budget.seconds, draft_budget.tokens_per_second, *draft_budget.min_accept_probs)
    if not (
        all(len(curve) >= 2 for curve in curves)
        and all(0 <= prob <= 1 for prob in itertools.chain([draft_budget.hit_rate], *curves))
        and min(amounts) >= 0
        and math.isfinite(sum(amounts))
    ):
        raise InvalidRequestError("the budget holds a number out of range", field="draft_budget")
    return draft_budget
