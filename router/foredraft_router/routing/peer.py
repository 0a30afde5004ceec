"""One verifier or drafter, as a router knows it."""

import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import grpc

from foredraft.errors import SetupError
from foredraft.results import role_name
from foredraft_common import rpc
from foredraft_common.adapter_changes import AdapterChanges
from foredraft_common.authentication import pod_metadata
from foredraft_common.membership import Listing
from foredraft_common.pod_channels import open_pod_channel, pod_pem
from foredraft_common.switches import Switches
from foredraft_common.tls import Pem
from foredraft_kv.cache_groups import StateGroup
from foredraft_kv.cache_groups_wire import unpack_groups
from foredraft_proto.internal import member_pb2, member_pb2_grpc, verifier_pb2_grpc
from foredraft_proto.v1 import generation_pb2
from foredraft_router.routing.decode_stream import DecodeStream
from foredraft_router.routing.prefix_index import Prefix, PrefixIndex

if TYPE_CHECKING:
    from foredraft_proto.internal.verifier_pb2_grpc import VerifierServiceAsyncStub

_log = logging.getLogger(__name__)
_DESCRIBE_SECONDS = 3.0
_NOT_ASKED = "it has not answered yet"


class Peer:
    """It connects on first use, so a simulation can feed it descriptions instead."""

    def __init__(
        self,
        listing: Listing,
        tokenizer_hash: str,
        switches: Switches,
        clock: Callable[[], float] = time.monotonic,
        adapter_changes: AdapterChanges | None = None,
    ) -> None:
        self.role, self.address, self._deployment = listing
        self.description = member_pb2.DescribeResponse()
        self.problem = _NOT_ASKED
        # Whether its last description was of a pod of this cluster, and whether the last poll timed out.
        self.answers = self.frozen = False
        # The sequences that this router has under way there.
        self.assigned = 0
        # Copied from the description, whose fields are slow to read for each pod and request.
        self.cache_fingerprint = ""
        self._cache_groups = unpack_groups(())
        self._of_other_routers = self._backlog = 0
        # The adapters that it holds: as last reported, and those of the requests sent since.
        self.adapter_digests: set[str] = set()
        self._clock = clock
        self._channel: grpc.aio.Channel | None = None
        self._pem: Pem | None = None
        self._decode_stream: DecodeStream | None = None
        self._prefixes = PrefixIndex(clock)
        self._tokenizer_hash = tokenizer_hash
        self._switches = switches
        self._adapter_changes = adapter_changes or AdapterChanges()

    @property
    def channel(self) -> grpc.aio.Channel:
        if not self._channel:
            self._pem = pod_pem()
            self._channel = open_pod_channel(self.address, aio=True)
        return self._channel

    @property
    def verifier_stub(self) -> "VerifierServiceAsyncStub":
        return verifier_pb2_grpc.VerifierServiceStub(self.channel)

    @property
    def decode_stream(self) -> DecodeStream:
        if not self._decode_stream or self._decode_stream.ended:
            self._decode_stream = DecodeStream(self.verifier_stub)
        return self._decode_stream

    def __str__(self) -> str:
        return f"the {role_name(self.role)} at {self.address}"

    @property
    def fingerprint(self) -> str:
        return self.description.member.fingerprint

    @property
    def has_state(self) -> bool:
        """Whether its model has recurrent layers."""
        return isinstance(self._cache_groups[-1], StateGroup)

    @property
    def is_draining(self) -> bool:
        return self.answers and self.description.draining and not self.description.failed

    @property
    def is_stuck(self) -> bool:
        """Whether its calls may hang. Those to a process that died end by themselves."""
        return self.frozen or self.description.failed

    @property
    def load(self) -> int:
        """This router's sequences there, and those of other routers as last reported."""
        return self.assigned + self._of_other_routers

    @property
    def backlog(self) -> int:
        """Tokens that await computation: as last reported, and those sent since, unless all has ended."""
        return self._backlog if self.assigned or self._of_other_routers else 0

    def cached_tokens(self, prefix: Prefix) -> int:
        return (
            self._prefixes.longest_hit(prefix, self.cache_fingerprint, self._cache_groups) * prefix.block_size
        )

    def expect(self, prefix: Prefix) -> None:
        self._backlog = self.backlog + prefix.length - self.cached_tokens(prefix)
        limit = self.description.compacts_after
        for group in self._cache_groups:
            keys = prefix.keys(self.cache_fingerprint, group)
            self._prefixes.expect(keys[: (limit - 1) // prefix.block_size] if limit else keys)

    async def refresh(self) -> None:
        request = member_pb2.DescribeRequest(
            switches=self._switches.known,
            instance_id=self.description.instance_id or "unknown",
            prefix_cursor=self._prefixes.cursor,
            adapter_changes_summary=self._adapter_changes.summary,
            adapter_changes=self._adapter_changes.news_for(self.description.adapter_changes_summary),
        )
        assigned, stub = self.assigned, member_pb2_grpc.MemberServiceStub(self.channel)
        try:
            description = await stub.Describe(request, timeout=_DESCRIBE_SECONDS, metadata=pod_metadata())
            self._check(description)
        except grpc.RpcError as error:
            cause = "the TLS handshake failed" if "handshake" in str(error.details()).lower() else ""
            self._forget(f"it does not answer ({cause or error.code().name})")
            self.frozen = error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                await self._renew_channel()
        except SetupError as error:
            self._forget(str(error))
        else:
            self.take(description, assigned)

    def set_problem(self, problem: str) -> None:
        if problem and problem != self.problem:
            _log.warning("%s is not ready: %s", self, problem)
        elif not problem and self.problem:
            _log.info("%s is ready", self)
        self.problem = problem

    def to_member(self) -> generation_pb2.Member:
        member = generation_pb2.Member()
        member.CopyFrom(self.description.member)
        member.role, member.address = self.role, self.address
        member.ready, member.problem = not self.problem, self.problem
        return member

    def take(self, description: member_pb2.DescribeResponse, assigned_when_asked: int = 0) -> None:
        if description.instance_id != self.description.instance_id:
            self._prefixes = PrefixIndex(self._clock)
        self._prefixes.take(description.prefixes)
        description.ClearField("prefixes")
        self._switches.merge(description.switches)
        self._adapter_changes.merge(description.adapter_changes)
        self._describe_as(description, assigned_when_asked)
        self.answers, self.frozen = True, False
        self.set_problem(description.member.problem)

    def _describe_as(self, description: member_pb2.DescribeResponse, assigned_when_asked: int = 0) -> None:
        self.description = description
        self._backlog, self.cache_fingerprint = description.load.backlog_tokens, description.cache_fingerprint
        self._cache_groups = unpack_groups(description.cache_groups)
        self.adapter_digests = set(description.adapter_digests)
        # The pod may have counted sequences of ours that ended while its answer was on the way.
        self._of_other_routers = max(0, description.member.running - max(assigned_when_asked, self.assigned))

    async def _renew_channel(self) -> None:
        """Takes up a new certificate. A connection that works keeps the old one, and so its streams."""
        if self._channel and pod_pem() is not self._pem:
            old, self._channel = self._channel, None
            # Other polls get to fail by themselves, since closing would cancel their tasks.
            await old.close(grace=2 * _DESCRIBE_SECONDS)

    def _forget(self, problem: str) -> None:
        self._describe_as(member_pb2.DescribeResponse())
        self._prefixes = PrefixIndex(self._clock)
        self.answers = self.frozen = False
        self.set_problem(problem)

    def _check(self, description: member_pb2.DescribeResponse) -> None:
        rpc.check_versions(description.versions)
        if description.member.role != self.role:
            raise SetupError(f"it is a {role_name(description.member.role)}")
        if self._deployment not in ("", description.deployment):
            raise SetupError("it belongs to another deployment")
        if description.tokenizer_hash != self._tokenizer_hash:
            raise SetupError("its tokenizer differs from the router's")
