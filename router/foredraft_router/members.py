"""The verifiers and drafters that a router knows, and which of them a request gets."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager

import grpc

from foredraft import rpc
from foredraft.errors import FingerprintMismatchError, SetupError, UnavailableError
from foredraft_proto.internal import member_pb2, member_pb2_grpc
from foredraft_proto.v1 import generation_pb2

_log = logging.getLogger(__name__)
_DESCRIBE_SECONDS = 3.0
_POLL_SECONDS = 1.0
_POLL_SECONDS_WHILE_DOWN = 0.2
_NOT_ASKED = "it has not answered yet"


class Peer:
    def __init__(self, role: generation_pb2.Role.ValueType, address: str, tokenizer_hash: str) -> None:
        self.role = role
        self.address = address
        self.channel = grpc.aio.insecure_channel(address, options=rpc.CHANNEL_OPTIONS)
        self.description = member_pb2.DescribeResponse()
        self.problem = _NOT_ASKED
        # The choices that this router has under way there.
        self.assigned = 0
        self._tokenizer_hash = tokenizer_hash
        self._stub = member_pb2_grpc.MemberServiceStub(self.channel)

    def __str__(self) -> str:
        return f"the {rpc.role_name(self.role)} at {self.address}"

    @property
    def load(self) -> tuple[int, int]:
        return self.assigned, self.description.member.running

    async def refresh(self) -> None:
        try:
            self.description = await self._stub.Describe(
                member_pb2.DescribeRequest(), timeout=_DESCRIBE_SECONDS
            )
            self._check()
        except grpc.RpcError as error:
            self.description = member_pb2.DescribeResponse()
            self.set_problem(f"it does not answer ({error.code().name})")
        except SetupError as error:
            self.set_problem(str(error))
        else:
            self.set_problem("")

    def set_problem(self, problem: str) -> None:
        if problem and problem != self.problem:
            _log.warning("%s is not ready: %s", self, problem)
        elif not problem and self.problem not in ("", _NOT_ASKED):
            _log.info("%s is ready", self)
        self.problem = problem

    def _check(self) -> None:
        rpc.check_versions(self.description.versions)
        if self.description.member.role != self.role:
            raise SetupError(f"it is a {rpc.role_name(self.description.member.role)}")
        if self.description.tokenizer_hash != self._tokenizer_hash:
            raise SetupError("its tokenizer differs from the router's")

    def to_member(self) -> generation_pb2.Member:
        member = generation_pb2.Member()
        member.CopyFrom(self.description.member)
        member.role, member.address = self.role, self.address
        member.ready, member.problem = not self.problem, self.problem
        return member


class Members:
    def __init__(self, verifiers: Sequence[str], drafters: Sequence[str], tokenizer_hash: str) -> None:
        self._verifiers = [Peer(generation_pb2.ROLE_VERIFIER, at, tokenizer_hash) for at in verifiers]
        self._drafters = [Peer(generation_pb2.ROLE_DRAFTER, at, tokenizer_hash) for at in drafters]
        self.peers = self._verifiers + self._drafters

    @property
    def ready(self) -> bool:
        return any(not peer.problem for peer in self._verifiers)

    def ready_verifiers(self) -> list[Peer]:
        if not self.ready:
            problems = "; ".join(f"{peer.address}: {peer.problem}" for peer in self._verifiers)
            raise UnavailableError(f"no verifier is ready ({problems})", reason="NO_VERIFIER")
        return [peer for peer in self._verifiers if not peer.problem]

    def pick_verifier(self, fingerprint: str) -> Peer:
        ready = self.ready_verifiers()
        matching = [peer for peer in ready if fingerprint in ("", peer.description.member.fingerprint)]
        if not matching:
            raise FingerprintMismatchError(f"no ready verifier has the fingerprint {fingerprint[:64]!r}")
        return min(matching, key=lambda peer: peer.load)

    def pick_drafter(self) -> Peer | None:
        # One that is down is better than none: the verifier uses it as soon as it is back.
        return min(self._drafters, key=lambda peer: (bool(peer.problem), peer.load), default=None)

    async def refresh(self) -> None:
        await asyncio.gather(*(peer.refresh() for peer in self.peers))

    @asynccontextmanager
    async def watching(self, on_poll: Callable[[bool], Awaitable[None]]) -> AsyncIterator[None]:
        """Polls every peer, and reports after each poll whether a request could be served."""

        async def poll(peer: Peer) -> None:
            while True:
                await on_poll(self.ready)
                await asyncio.sleep(_POLL_SECONDS_WHILE_DOWN if peer.problem else _POLL_SECONDS)
                await peer.refresh()

        await self.refresh()
        polls = [asyncio.create_task(poll(peer)) for peer in self.peers]
        try:
            yield
        finally:
            for task in polls:
                task.cancel()
            await asyncio.gather(*(peer.channel.close() for peer in self.peers))
