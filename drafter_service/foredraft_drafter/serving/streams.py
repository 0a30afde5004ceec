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
        self.sessions: dict[int, DraftRequest] = {}
        self.spans: dict[int, Span] = {}

    def request_id(self, session_id: int) -> int | None:
        session = self.sessions.get(session_id)
        return session.id if session else None

    def apply(self, message: drafter_pb2.DraftRequest) -> list[DraftRequest]:
        """Returns the message's sessions, each as one object that later messages change."""
        ids, counts, tokens = list(message.session_ids), list(message.token_counts), list(message.token_ids)
        count_of, depths = dict(zip(ids, counts, strict=False)), list(message.max_depths)
        if not len(ids) == len(count_of) == len(counts) == len(depths) or sum(counts) != len(tokens):
            raise InvalidRequestError("the message names a session twice, or its lists do not fit together")
        if min(counts + tokens, default=0) < 0:
            raise InvalidRequestError("the message holds a negative count or token id")
        hints, started = {}, {}
        for update in message.updates:
            hint = hints[update.session_id] = Draft.chain(update.hint_token_ids, update.hint_probs)
            if update.session_id not in count_of or not hint.is_well_formed():
                raise InvalidRequestError(
                    f"session {update.session_id} is not named, or has a malformed hint"
                )
            if (
                update.session_id not in self.sessions
                and 0 < update.start.prompt_length <= count_of[update.session_id]
            ):
                start = update.start
                seq_data = SequenceData(
                    [], start.prompt_length, unpack_params(start.params), start.cache_scope
                )
                started[update.session_id] = DraftRequest(
                    next(_request_ids), seq_data, kv_source=start.kv_source, traceparent=start.traceparent
                )
        if unknown := count_of.keys() - self.sessions.keys() - started.keys():
            raise InvalidRequestError(f"session {min(unknown)} has not been started with a prompt")
        # Nothing has changed until here, so a refused message leaves no session without its tokens.
        self.sessions |= started
        self.spans |= {session_id: Span("draft", one.traceparent) for session_id, one in started.items()}
        requests, end = [self.sessions[session_id] for session_id in ids], 0
        for session_id, request, count, depth in zip(ids, requests, counts, depths, strict=True):
            request.seq_data.tokens += tokens[end : (end := end + count)]
            request.max_depth = depth if 0 <= depth < MAX_DRAFT_NODES else MAX_DRAFT_NODES
            request.hint = hints.get(session_id, NO_HINT)
        return requests


def read_draft_budget(message: drafter_pb2.DraftBudget) -> DraftBudget:
    draft_budget = unpack_draft_budget(message)
    curves = (draft_budget.top1_accept_probs, draft_budget.runner_up_accept_probs)
    probs = [draft_budget.hit_rate, *curves[0], *curves[1]]
    amounts = [draft_budget.seconds, draft_budget.tokens_per_second, *draft_budget.min_accept_probs, *probs]
    # The sum is there for NaN, which the others can miss.
    if min(map(len, curves)) < 2 or not (
        math.isfinite(sum(amounts)) and min(amounts) >= 0 and max(probs) <= 1
    ):
        raise InvalidRequestError("the budget holds a number out of range", field="draft_budget")
    return draft_budget
