"""Sampling rules, to and from their message. Internal."""

from dataclasses import fields

from foredraft.rules import SamplingRules
from foredraft_proto.internal import member_pb2

_SCALARS = [one.name for one in fields(SamplingRules) if one.name not in ("logit_bias", "end_token_ids")]


def pack_rules(rules: SamplingRules) -> member_pb2.SamplingRules:
    return member_pb2.SamplingRules(
        **{name: getattr(rules, name) for name in _SCALARS},
        logit_bias=rules.logit_bias,
        end_token_ids=sorted(rules.end_token_ids),
    )


def unpack_rules(message: member_pb2.SamplingRules) -> SamplingRules:
    return SamplingRules(
        **{name: getattr(message, name) for name in _SCALARS},
        logit_bias=dict(message.logit_bias),
        end_token_ids=frozenset(message.end_token_ids),
    )
