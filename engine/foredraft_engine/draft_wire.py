"""Drafts and efforts, to and from their messages."""

from foredraft_engine.proposer import Draft, Effort
from foredraft_proto.internal.drafter_pb2 import DraftEffort, DraftTree


def pack_draft(draft: Draft) -> DraftTree:
    return DraftTree(token_ids=draft.tokens, parents=draft.parents, confidences=draft.confidences)


def unpack_draft(message: DraftTree) -> Draft:
    return Draft(list(message.token_ids), list(message.parents), list(message.confidences))


def pack_effort(effort: Effort) -> DraftEffort:
    return DraftEffort(**{name: getattr(effort, name) for name in effort.__dataclass_fields__})


def unpack_effort(message: DraftEffort) -> Effort:
    return Effort(
        message.seconds,
        message.tokens_per_second,
        list(message.row_prices),
        list(message.first_guess_chances),
        list(message.later_guess_chances),
        message.hit_rate,
        message.worth_reading,
    )
