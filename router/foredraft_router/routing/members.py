"""The verifiers and drafters that a router knows, kept up to date."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import NoReturn

from foredraft.errors import UnavailableError
from foredraft_common.adapter_changes import AdapterChanges
from foredraft_common.membership import Directory, Listing
from foredraft_common.switches import Switches
from foredraft_proto.v1 import generation_pb2
from foredraft_router.routing.peer import Peer

_log = logging.getLogger(__name__)
POLL_SECONDS = 0.5
_POLL_SECONDS_WHILE_DOWN = 0.2
_ROLES = (generation_pb2.ROLE_VERIFIER, generation_pb2.ROLE_DRAFTER)


class Members:
    """A peer is dropped only when it is neither listed nor answering, so a lost directory loses nobody."""

    def __init__(self, directories: Sequence[Directory], tokenizer_hash: str) -> None:
        self.switches = Switches()
        self.adapter_changes = AdapterChanges()
        self._directories = directories
        self._tokenizer_hash = tokenizer_hash
        self._peers: dict[tuple[int, str], Peer] = {}
        self._polls: dict[Peer, asyncio.Task[NoReturn]] = {}
        # Replaced, never changed, so that a caller may hold one across an await.
        self.verifiers: list[Peer] = []
        self.drafters: list[Peer] = []

    @property
    def peers(self) -> list[Peer]:
        return self.verifiers + self.drafters

    @property
    def ready(self) -> bool:
        return any(not peer.problem and not peer.description.prefill_only for peer in self.verifiers)

    def ready_verifiers(self) -> list[Peer]:
        """Those that decode. There is at least one."""
        if not self.ready:
            problems = [f"{peer.address}: {peer.problem or 'it only prefills'}" for peer in self.verifiers]
            raise UnavailableError(
                f"no verifier is ready ({'; '.join(problems) or 'none has announced itself'})",
                reason="NO_VERIFIER",
            )
        return [peer for peer in self.verifiers if not peer.problem and not peer.description.prefill_only]

    def add(self, peer: Peer) -> None:
        self._peers[peer.role, peer.address] = peer
        self._sort_by_role()

    def remove(self, peer: Peer) -> None:
        del self._peers[peer.role, peer.address]
        self._sort_by_role()

    async def refresh(self) -> None:
        # Shielded from a channel that closes meanwhile, which gRPC reports as a cancellation.
        await asyncio.gather(*(peer.refresh() for peer in self.peers), return_exceptions=True)

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        async def follow() -> NoReturn:
            while True:
                await asyncio.sleep(POLL_SECONDS)
                await self._read_directories()

        await self._read_directories()
        await self.refresh()
        following = asyncio.create_task(follow())
        try:
            yield
        finally:
            following.cancel()
            await asyncio.gather(*map(self._drop, self.peers))

    async def _read_directories(self) -> None:
        listed: dict[tuple[int, str], Listing] = {}
        readings = [await directory.read() for directory in self._directories]
        for listings in readings:
            for listing in listings or ():
                if listing.role in _ROLES:
                    listed.setdefault((listing.role, listing.address), listing)
        for key, listing in listed.items():
            if key not in self._peers:
                peer = Peer(
                    listing, self._tokenizer_hash, self.switches, adapter_changes=self.adapter_changes
                )
                self.add(peer)
                self._polls[peer] = asyncio.create_task(self._poll(peer))
        for key, peer in list(self._peers.items()):
            if None not in readings and key not in listed and not peer.answers and not peer.assigned:
                _log.info("%s has left", peer)
                await self._drop(peer)

    async def _poll(self, peer: Peer) -> NoReturn:
        while True:
            await peer.refresh()
            await asyncio.sleep(_POLL_SECONDS_WHILE_DOWN if peer.problem else POLL_SECONDS)

    async def _drop(self, peer: Peer) -> None:
        self.remove(peer)
        self._polls.pop(peer).cancel()
        await peer.channel.close()

    def _sort_by_role(self) -> None:
        self.verifiers, self.drafters = (
            [peer for peer in self._peers.values() if peer.role == role] for role in _ROLES
        )
