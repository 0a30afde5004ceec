"""Cache groups as a pod describes them to routers."""

from collections.abc import Iterable

from foredraft_kv.cache_groups import FULL, Group, WindowGroup
from foredraft_proto.internal.member_pb2 import CacheGroup


def pack_groups(groups: Iterable[Group]) -> list[CacheGroup]:
    return [
        CacheGroup(span=one.span if isinstance(one, WindowGroup) else 0, parts=one.parts) for one in groups
    ]


def unpack_groups(messages: Iterable[CacheGroup]) -> tuple[Group, ...]:
    """A pod that has not answered yet counts as having the full group."""
    return tuple(WindowGroup(one.span, one.parts) if one.span else FULL for one in messages) or (FULL,)
