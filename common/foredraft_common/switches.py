"""Features that an operator can switch off in a running cluster.

Routers and pods swap what they know at every poll, so a process that starts later catches up, and the
state lasts for as long as any process does.
"""

import logging
import time
from collections.abc import Mapping

from foredraft.errors import InvalidRequestError
from foredraft_proto.internal import member_pb2

_log = logging.getLogger(__name__)
SPECULATION, REDIS, TRANSFER = FEATURES = ("speculation", "redis", "transfer")


class Switches:
    """One thread changes them, and any may read them."""

    def __init__(self) -> None:
        self.known = {feature: member_pb2.Switch(on=True) for feature in FEATURES}

    def is_on(self, feature: str) -> bool:
        return self.known[feature].on

    def set(self, feature: str, on: bool) -> None:
        if feature not in FEATURES:
            raise InvalidRequestError(f"the features are {', '.join(FEATURES)}", field="feature")
        # Above the last word even if that came from a clock that runs ahead.
        stamp = max(time.time_ns(), self.known[feature].stamp + 1)
        self.merge({feature: member_pb2.Switch(on=on, stamp=stamp)})

    def merge(self, theirs: Mapping[str, member_pb2.Switch]) -> None:
        for feature, switch in theirs.items():
            if feature in FEATURES and switch.stamp > self.known[feature].stamp:
                if switch.on != self.is_on(feature):
                    _log.warning("%s is switched %s", feature, "on" if switch.on else "off")
                self.known[feature] = member_pb2.Switch(on=switch.on, stamp=switch.stamp)
