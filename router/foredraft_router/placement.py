"""Which pod gets a request: cached prefix weighed against load."""

import random
from collections.abc import Sequence

from foredraft.switches import TRANSFER
from foredraft_router.members import Members
from foredraft_router.peer import Peer
from foredraft_router.prefix_index import Prefix

# A request's work besides its prompt, in prompt tokens.
_ANSWER_TOKENS = 256
# What fetching a token is taken to cost, against computing it.
_FETCH_SHARE = 0.125
# Fewer new tokens than one step's worth are not worth a hand-over.
_MIN_PREFILL_TOKENS = 256


class Placement:
    def __init__(self, members: Members) -> None:
        self._members = members

    def best(self, candidates: Sequence[Peer], prefix: Prefix) -> Peer:
        """The least work for this request, times the requests that would share the pod."""
        pool = self._pool(candidates[0])
        cached = {peer: peer.cached_tokens(prefix) for peer in {*pool, *candidates}}
        fetchable: dict[str, int] = {}
        for peer, tokens in cached.items():
            if peer.description.uses_redis or self._members.switches.is_on(TRANSFER):
                fingerprint = peer.description.cache_fingerprint
                fetchable[fingerprint] = max(fetchable.get(fingerprint, 0), tokens)

        def cost(peer: Peer) -> tuple[float, float]:
            fetched = max(0, fetchable.get(peer.description.cache_fingerprint, 0) - cached[peer])
            work = _ANSWER_TOKENS + prefix.length - cached[peer] - (1 - _FETCH_SHARE) * fetched
            # Ties are drawn, or every router would choose the same pod.
            return work * (1 + peer.load), random.random()

        return min(candidates, key=cost)

    def kv_source(self, chosen: Peer, prefix: Prefix) -> str:
        """The address of the pod that has the most of the prefix, if that is more than `chosen` has."""
        fingerprint = chosen.description.cache_fingerprint
        alike = [peer for peer in self._pool(chosen) if peer.description.cache_fingerprint == fingerprint]
        source = max([chosen, *alike], key=lambda peer: peer.cached_tokens(prefix))
        return "" if source is chosen else source.address

    def prefill_verifier(self, decoder: Peer, prefix: Prefix, length: int) -> Peer | None:
        """One to read the prompt in `decoder`'s place, if there is much that nobody has read."""
        alike = [peer for peer in self._pool(decoder) if peer.fingerprint == decoder.fingerprint]
        readers = [
            peer
            for peer in alike
            if peer.description.prefill_only
            and not peer.problem
            and peer.description.context_length >= length
        ]
        if not readers or not self._members.switches.is_on(TRANSFER):
            return None
        unread = prefix.length - max(peer.cached_tokens(prefix) for peer in alike)
        return self.best(readers, prefix) if unread >= _MIN_PREFILL_TOKENS else None

    def drafter(self, prefix: Prefix) -> Peer | None:
        ready = [peer for peer in self._members.drafters if not peer.problem]
        return self.best(ready, prefix) if ready else None

    def better_drafter(self, current: Peer | None) -> Peer | None:
        """Where a running request should move, if anywhere.

        Each router evens out its own share, so that routers never undo each other's moves.
        """
        ready = (peer for peer in self._members.drafters if not peer.problem)
        emptiest = min(ready, key=lambda peer: (peer.assigned, peer.load), default=None)
        if emptiest and current and not current.problem:
            return emptiest if current.assigned > 1.25 * emptiest.assigned + 1 else None
        return emptiest

    def _pool(self, example: Peer) -> list[Peer]:
        """The pods of the same role that could send blocks."""
        return [peer for peer in self._members.peers if peer.role == example.role and peer.answers]
