"""Drafts and draft budgets, to and from their messages."""

from foredraft_engine.proposer import Draft, DraftBudget
from foredraft_proto.internal import drafter_pb2


def pack_draft(draft: Draft) -> drafter_pb2.DraftTree:
    return drafter_pb2.DraftTree(token_ids=draft.tokens, parents=draft.parents, confidences=draft.confidences)


def unpack_draft(message: drafter_pb2.DraftTree) -> Draft:
    return Draft(list(message.token_ids), list(message.parents), list(message.confidences))


def pack_draft_budget(draft_budget: DraftBudget) -> drafter_pb2.DraftBudget:
    return drafter_pb2.DraftBudget(
        **{name: getattr(draft_budget, name) for name in draft_budget.__dataclass_fields__}
    )


def unpack_draft_budget(message: drafter_pb2.DraftBudget) -> DraftBudget:
    return DraftBudget(
        message.seconds,
        message.tokens_per_second,
        list(message.min_accept_probs),
        list(message.top1_accept_probs),
        list(message.runner_up_accept_probs),
        message.hit_rate,
        message.background_prefill,
    )
