"""What simulated verifiers and drafters share: a prefix cache, and a router's real view of them."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence

from foredraft_cli.simulate.costs import PodCost
from foredraft_cli.simulate.timeline import Timeline
from foredraft_cli.simulate.trace import TRACE_BLOCK_TOKENS, Arrival
from foredraft_common.membership import Listing
from foredraft_common.switches import Switches
from foredraft_kv import blocks_for
from foredraft_kv.cache_groups import Group
from foredraft_proto.internal import member_pb2
from foredraft_proto.v1 import generation_pb2
from foredraft_router.routing.peer import Peer
from foredraft_router.routing.prefix_index import Prefix


class TracePrefix(Prefix):
    """A trace names its blocks, so there are no tokens to hash."""

    block_size = TRACE_BLOCK_TOKENS

    def __init__(self, arrival: Arrival) -> None:
        self.length = arrival.prompt_tokens
        self._blocks = list(arrival.blocks)

    def keys(self, fingerprint: str, group: Group) -> list[int]:
        return self._blocks


class Pod:
    role: generation_pb2.Role.ValueType

    def __init__(self, name: str, cost: PodCost, timeline: Timeline, switches: Switches) -> None:
        self.name, self.cost, self.timeline = name, cost, timeline
        self.peer = Peer(Listing(self.role, name, ""), "", switches, lambda: timeline.now)
        self.started_at = timeline.now
        self.ready = self.draining = False
        self.held_tokens = 0
        # The longest unused first.
        self._blocks: OrderedDict[int, None] = OrderedDict()
        self._changed: set[int] = set()
        self._reports = 0

    def cached_tokens(self, blocks: Sequence[int]) -> int:
        return TRACE_BLOCK_TOKENS * len(list(itertools.takewhile(self._blocks.__contains__, blocks)))

    def cache(self, blocks: Sequence[int], spare_tokens: int) -> None:
        """Keeps the blocks, and as many older ones as fit `spare_tokens`."""
        for key in reversed(blocks):
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        self._changed.update(blocks)
        while len(self._blocks) > len(blocks) + max(0, spare_tokens) // TRACE_BLOCK_TOKENS:
            self._changed.add(self._blocks.popitem(last=False)[0])

    def report(self) -> None:
        """Answers the router's Describe."""
        description = member_pb2.DescribeResponse(instance_id=self.name, draining=self.draining)
        member, news = description.member, description.prefixes
        member.problem = "it is draining" if self.draining else ""
        member.kv_blocks_total = blocks_for(self.cost.kv_tokens)
        member.kv_blocks_used = blocks_for(self.held_tokens)
        self.add_state(description)
        news.since, news.until = self._reports, self._reports + 1
        for key in self._changed:
            (news.added if key in self._blocks else news.removed).append(key)
        self._reports, self._changed = news.until, set()
        self.peer.take(description)

    def add_state(self, description: member_pb2.DescribeResponse) -> None:
        raise NotImplementedError
