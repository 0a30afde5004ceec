"""Drafts and draft budgets, to and from their messages."""

from array import array

import numpy as np

from foredraft_engine.proposer import DraftBudget, Drafts
from foredraft_proto.internal import drafter_pb2


def pack_drafts(drafts: Drafts) -> drafter_pb2.Drafts:
    tokens, parents, confidences, offsets = (one.tobytes() for one in drafts.arrays)
    return drafter_pb2.Drafts(token_ids=tokens, parents=parents, confidences=confidences, offsets=offsets)


def unpack_drafts(message: drafter_pb2.Drafts) -> Drafts:
    """It checks nothing: the verifier drops what is malformed when it merges a draft."""
    tokens, parents, confidences, offsets = (
        np.frombuffer(data, np.int32, len(data) // 4)
        for data in (message.token_ids, message.parents, message.confidences, message.offsets)
    )
    return Drafts(tokens, parents, confidences.view(np.float32), offsets)


def pack_draft_budget(draft_budget: DraftBudget) -> drafter_pb2.DraftBudget:
    values = {name: getattr(draft_budget, name) for name in draft_budget.__dataclass_fields__}
    values["min_accept_probs"] = array("d", draft_budget.min_accept_probs).tobytes()
    return drafter_pb2.DraftBudget(**values)


def unpack_draft_budget(message: drafter_pb2.DraftBudget) -> DraftBudget:
    return DraftBudget(
        message.seconds,
        message.tokens_per_second,
        array("d", message.min_accept_probs[: len(message.min_accept_probs) // 8 * 8]),
        list(message.top1_accept_probs),
        list(message.runner_up_accept_probs),
        message.hit_rate,
        message.background_prefill,
    )
