"""The LoRA adapters that admins have loaded and unloaded in a running cluster.

Routers and pods swap them at polls, as they do switches, so a process that starts later catches up, and they
last for as long as any process does. Pods only carry them.
"""

import hashlib
import json
import time
from collections.abc import Mapping

from foredraft_proto.internal import member_pb2


def _order(change: member_pb2.AdapterChange) -> tuple[int, str]:
    return change.stamp, change.digest


class AdapterChanges:
    """For one thread.

    Attributes:
        known: The last change to each name.
        summary: Equal in two processes that know the same, which then send each other nothing.
    """

    def __init__(self) -> None:
        self.known: dict[str, member_pb2.AdapterChange] = {}
        self.summary = b""

    def record(self, name: str, change: member_pb2.AdapterChange) -> None:
        # Above the last word even if that came from a clock that runs ahead.
        change.stamp = max(time.time_ns(), self.known[name].stamp + 1 if name in self.known else 0)
        self.merge({name: change})

    def merge(self, theirs: Mapping[str, member_pb2.AdapterChange]) -> None:
        newer = {
            # A copy, so that it does not keep the whole message alive.
            name: member_pb2.AdapterChange.FromString(change.SerializeToString())
            for name, change in theirs.items()
            if name not in self.known or _order(change) > _order(self.known[name])
        }
        if newer:
            self.known |= newer
            listed = sorted((name, *_order(change)) for name, change in self.known.items())
            self.summary = hashlib.sha256(json.dumps(listed).encode()).digest()[:16]

    def news_for(self, their_summary: bytes) -> Mapping[str, member_pb2.AdapterChange]:
        return {} if their_summary == self.summary else self.known
