"""Placement in pools too large to start."""

from collections import Counter

from foredraft_common.membership import Listing
from foredraft_proto.internal import member_pb2
from foredraft_proto.v1.generation_pb2 import ROLE_DRAFTER, ROLE_VERIFIER
from foredraft_router.routing.members import Members
from foredraft_router.routing.peer import Peer
from foredraft_router.routing.placement import RoutingPolicy
from foredraft_router.routing.prefix_index import Prefix


def pool(role, *descriptions):
    members = Members([], "")
    for number, description in enumerate(descriptions):
        members.add(peer := Peer(Listing(role, str(number), ""), "", members.switches))
        peer.take(member_pb2.DescribeResponse(**description))
    return RoutingPolicy(members, seed=0), members.peers


def test_a_long_backlog_outweighs_a_few_more_requests():
    reading = {"member": {"running": 1}, "load": {"backlog_tokens": 20_000}}
    placement, peers = pool(ROLE_VERIFIER, reading, {"member": {"running": 5}})
    assert placement.best(peers, Prefix([1] * 100, b"")) is peers[1]


def test_prompts_sent_since_the_last_report_count_until_their_requests_end():
    _, (peer,) = pool(ROLE_VERIFIER, {})
    for token in (1, 2):
        peer.expect(Prefix([token] * 100, b""))
        peer.assigned += 1
    assert peer.backlog == 200
    peer.assigned = 0
    assert peer.backlog == 0


def test_nothing_after_the_first_compaction_is_expected_in_a_cache():
    _, (peer,) = pool(ROLE_VERIFIER, {"compacts_after": 160})
    peer.expect(prefix := Prefix([1] * 1000, b""))
    assert peer.cached_tokens(prefix) == 144


def test_a_prefill_verifier_gets_only_prompts_that_it_can_pass_on():
    decoding = {"compacts_after": 320, "context_length": 999}
    placement, (decoder, reader) = pool(ROLE_VERIFIER, decoding, decoding | {"prefill_only": True})
    chosen = [placement.prefill_verifier(decoder, Prefix([1] * length, b""), 999) for length in (320, 321)]
    assert chosen == [reader, None]


def test_running_requests_spread_over_many_drafters():
    placement, peers = pool(ROLE_DRAFTER, *[{}] * 50)
    requests, peers[0].assigned = [peers[0]] * 200, 200
    for _ in range(20):
        for index, current in enumerate(requests):
            if better := placement.better_drafter(current):
                current.assigned, better.assigned = current.assigned - 1, better.assigned + 1
                requests[index] = better
    shares = Counter(requests)
    assert len(shares) == 50 and max(shares.values()) <= 6
