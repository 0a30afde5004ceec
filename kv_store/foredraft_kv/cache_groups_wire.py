"""Cache groups as a pod describes them to routers."""

from collections.abc import Iterable

from foredraft_kv.cache_groups import FULL, Group, StateGroup, WindowGroup
from foredraft_proto.internal.member_pb2 import CacheGroup


def pack_groups(groups: Iterable[Group]) -> list[CacheGroup]:
    return [
        CacheGroup(
            span=one.span if isinstance(one, WindowGroup) else 0,
            parts=one.parts,
            state=isinstance(one, StateGroup),
        )
        for one in groups
    ]


def _unpack_group(message: CacheGroup) -> Group:
    if message.state:
        return StateGroup(message.parts)
    return WindowGroup(message.span, message.parts) if message.span else FULL


def unpack_groups(messages: Iterable[CacheGroup]) -> tuple[Group, ...]:
    """A pod that has not answered yet counts as having the full group."""
    return tuple(map(_unpack_group, messages)) or (FULL,)
