"""N-gram lookup: finds the last tokens earlier in the sequence, or in outputs of the same cache scope."""

from collections.abc import Sequence

from foredraft_engine import _batch
from foredraft_engine.proposer import DraftBudget, DraftRequest, Drafts


class LookupProposer:
    """A step indexes only so many tokens, so a long prompt stalls nobody."""

    def __init__(self) -> None:
        self._index = _batch.Lookup()

    def prefetch(self, requests: Sequence[DraftRequest]) -> None:
        for request in requests:
            self._index.prefetch(request.id, request.seq_data.native)
        self._index.start_step()

    def propose(self, requests: Sequence[DraftRequest], draft_budget: DraftBudget) -> Drafts:
        return Drafts(
            *self._index.propose([(one.id, one.seq_data.native, one.max_depth) for one in requests])
        )

    def release(self, request_id: int) -> None:
        self._index.release(request_id)
