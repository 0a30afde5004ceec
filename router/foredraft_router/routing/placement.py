"""Which pod gets a request: cached prefix weighed against load."""

import random
from collections.abc import Sequence

from foredraft_common.switches import TRANSFER
from foredraft_proto.v1 import generation_pb2
from foredraft_router.lora.served import ServedAdapter, can_apply
from foredraft_router.routing.members import Members
from foredraft_router.routing.peer import Peer
from foredraft_router.routing.prefix_index import Prefix

# A request's work besides its prompt, in prompt tokens.
_ANSWER_TOKENS = 256
# Prompts are prefilled one after another, so a running request slows that by only this much.
_PREFILL_SLOWDOWN = 1 / 16
# What fetching a token is taken to cost, against computing it.
_FETCH_SHARE = 0.125
# What loading an adapter is taken to cost. A verifier that holds it is preferred until it is much busier.
_ADAPTER_LOAD_TOKENS = 4 * _ANSWER_TOKENS
# Fewer new tokens than one step's worth are not worth a hand-over.
_MIN_PREFILL_TOKENS = 256
# Every running request asks for a better drafter many times a second, so each time it sees only a few.
_DRAFTERS_COMPARED = 8


class RoutingPolicy:
    def __init__(self, members: Members, seed: int | None = None) -> None:
        self._members = members
        self._draw = random.Random(seed).random

    def best(self, candidates: Sequence[Peer], prefix: Prefix, adapter: ServedAdapter | None = None) -> Peer:
        """The quickest to read its backlog and this prompt, and to answer beside its other requests."""
        if len(candidates) == 1:
            return candidates[0]
        cached = {
            peer: tokens for peer in self._pool(candidates[0]) if (tokens := peer.cached_tokens(prefix))
        }
        transfers = self._members.switches.is_on(TRANSFER)
        fetchable: dict[str, int] = {}
        for peer, tokens in cached.items():
            if tokens > fetchable.get(peer.cache_fingerprint, 0) and (
                transfers or peer.description.uses_redis
            ):
                fetchable[peer.cache_fingerprint] = tokens

        def cost(peer: Peer) -> tuple[float, float]:
            own = cached.get(peer, 0)
            fetched = max(0, fetchable.get(peer.cache_fingerprint, 0) - own)
            reading, load = peer.backlog + prefix.length - own - (1 - _FETCH_SHARE) * fetched, peer.load
            if adapter and adapter.digest not in peer.adapter_digests:
                reading += _ADAPTER_LOAD_TOKENS
            # Ties are drawn, or every router would choose the same pod.
            return reading * (1 + _PREFILL_SLOWDOWN * load) + _ANSWER_TOKENS * (1 + load), self._draw()

        return min(candidates, key=cost)

    def kv_source(self, chosen: Peer, prefix: Prefix) -> str:
        """The address of the pod that has the most of the prefix, if that is more than `chosen` has."""
        alike = [peer for peer in self._pool(chosen) if peer.cache_fingerprint == chosen.cache_fingerprint]
        source = max([chosen, *alike], key=lambda peer: peer.cached_tokens(prefix))
        return "" if source is chosen else source.address

    def prefill_verifier(
        self, decoder: Peer, prefix: Prefix, length: int, adapter: ServedAdapter | None = None
    ) -> Peer | None:
        """A prefill-only verifier to start at instead of `decoder`, if much of the prompt is uncached."""
        # The decoder would have to read everything after the first compaction again.
        if 0 < decoder.description.compacts_after < prefix.length:
            return None
        alike = [peer for peer in self._pool(decoder) if peer.fingerprint == decoder.fingerprint]
        readers = [
            peer
            for peer in alike
            if peer.description.prefill_only
            and not peer.problem
            and peer.description.context_length >= length
            and can_apply(peer, adapter)
        ]
        if not readers or not self._members.switches.is_on(TRANSFER):
            return None
        unread = prefix.length - max(peer.cached_tokens(prefix) for peer in alike)
        return self.best(readers, prefix, adapter) if unread >= _MIN_PREFILL_TOKENS else None

    def drafter(self, prefix: Prefix) -> Peer | None:
        ready = [peer for peer in self._members.drafters if not peer.problem]
        return self.best(ready, prefix) if ready else None

    def better_drafter(self, current: Peer | None) -> Peer | None:
        """Where a running request should move, if anywhere.

        Each router evens out its own share, so that routers never undo each other's moves.
        """
        drafters = self._members.drafters
        if current and not current.problem and len(drafters) > _DRAFTERS_COMPARED:
            first = int(self._draw() * len(drafters))
            drafters = [drafters[first - back] for back in range(_DRAFTERS_COMPARED)]
        ready = (peer for peer in drafters if not peer.problem)
        emptiest = min(ready, key=lambda peer: (peer.assigned, peer.load), default=None)
        if emptiest and current and not current.problem:
            return emptiest if current.assigned > 1.25 * emptiest.assigned + 1 else None
        return emptiest

    def _pool(self, example: Peer) -> list[Peer]:
        """The pods of the same role that could send blocks."""
        members = self._members
        pool = members.drafters if example.role == generation_pb2.ROLE_DRAFTER else members.verifiers
        return [peer for peer in pool if peer.answers]
