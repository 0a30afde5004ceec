"""Sampling rules, to and from their message."""

from dataclasses import fields

from foredraft_common.sampling_params import SamplingParams
from foredraft_proto.internal import member_pb2

_SCALARS = [one.name for one in fields(SamplingParams) if one.name not in ("logit_bias", "end_token_ids")]


def pack_params(params: SamplingParams) -> member_pb2.SamplingParams:
    return member_pb2.SamplingParams(
        **{name: getattr(params, name) for name in _SCALARS},
        logit_bias=params.logit_bias,
        end_token_ids=sorted(params.end_token_ids),
    )


def unpack_params(message: member_pb2.SamplingParams) -> SamplingParams:
    return SamplingParams(
        **{name: getattr(message, name) for name in _SCALARS},
        logit_bias=dict(message.logit_bias),
        end_token_ids=frozenset(message.end_token_ids),
    )
