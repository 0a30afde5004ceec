import asyncio
from types import SimpleNamespace

import pytest

from foredraft_common.membership import Listing
from foredraft_common.switches import Switches
from foredraft_proto.internal import member_pb2, member_pb2_grpc
from foredraft_proto.v1.generation_pb2 import ROLE_VERIFIER
from foredraft_router.routing.peer import Peer


@pytest.mark.parametrize(("before", "after", "others"), [(2, 2, 3), (2, 0, 3), (0, 2, 3), (5, 0, 0)])
def test_our_own_choices_are_not_taken_for_another_routers_when_a_poll_crosses_them(
    before, after, others, monkeypatch
):
    peer = Peer(Listing(ROLE_VERIFIER, "pod", ""), "", Switches())

    async def describe(question, **options):
        peer.assigned = after
        return member_pb2.DescribeResponse(member={"running": 5})

    monkeypatch.setattr(member_pb2_grpc, "MemberServiceStub", lambda _: SimpleNamespace(Describe=describe))
    peer._check, peer.assigned = lambda _: None, before
    asyncio.run(peer.refresh())
    assert peer.load == after + others
