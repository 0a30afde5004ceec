"""A simulated drafter: a shared server that slows down as it fills."""

import math

from foredraft_cli.simulate.costs import PodCost
from foredraft_cli.simulate.pod import Pod
from foredraft_cli.simulate.timeline import Timeline
from foredraft_cli.simulate.trace import Arrival
from foredraft_common.switches import Switches
from foredraft_proto.internal import member_pb2
from foredraft_proto.v1 import generation_pb2

_MOST_CROWDING = 0.9
_CROWDING_SECONDS = 1.0


class Drafter(Pod):
    role = generation_pb2.ROLE_DRAFTER

    def __init__(self, name: str, cost: PodCost, timeline: Timeline, switches: Switches) -> None:
        super().__init__(name, cost, timeline, switches)
        # The share of its recent time that went into drafts' rows.
        self.crowding = 0.0
        self._row_seconds = self._work_seconds = self._reading_until = 0.0
        self._reported_at = timeline.now

    def read_prompt(self, arrival: Arrival) -> float:
        """Returns when it can draft for the request. Prompts take turns, in the time that drafts leave."""
        cached = self.cached_tokens(arrival.blocks)
        seconds = self.cost.read_seconds(cached, arrival.prompt_tokens - cached)
        self.cache(arrival.blocks, self.cost.kv_tokens - arrival.prompt_tokens)
        self._reading_until = max(self._reading_until, self.timeline.now) + seconds / (1 - self.crowding)
        return self._reading_until

    def count_drafts(self, row_seconds: float, answer_seconds: float, requests: int) -> None:
        self._row_seconds += row_seconds
        self._work_seconds += answer_seconds * min(1, requests / self.cost.step_tokens)

    def add_state(self, description: member_pb2.DescribeResponse) -> None:
        if seconds := self.timeline.now - self._reported_at:
            reading = min(seconds, max(0.0, self._reading_until - self._reported_at))
            self._work_seconds += reading * (1 - self.crowding)
            latest = min(_MOST_CROWDING, self._row_seconds / seconds)
            self.crowding = latest + (self.crowding - latest) * math.exp(-seconds / _CROWDING_SECONDS)
            self._row_seconds, self._reported_at = 0.0, self.timeline.now
        if not self.peer.assigned:
            self._reading_until = 0.0
        description.member.running = self.peer.assigned
        description.load.totals.work_seconds = self._work_seconds
