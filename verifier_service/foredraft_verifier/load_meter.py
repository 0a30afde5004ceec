"""Adds up what a verifier's steps say about its load."""

import bisect
import math
from collections.abc import Sequence

from foredraft_proto.internal import member_pb2

# A row is cheap if a guess with this chance of acceptance would pay for it.
_LOW_ACCEPT_PROB = 0.5


class LoadMeter:
    """One thread counts, and any may read `totals`."""

    def __init__(self) -> None:
        self.totals = member_pb2.LoadTotals()
        self._quickest = math.inf

    def count_step(self, seconds: float, base_rows: int, rows: int, step_tokens: int, steps: int = 1) -> None:
        """A verifier with one request is as busy as a full one, so being busy is not the measure.

        Work is the time beyond the quickest step, or the share of the step's budget if that is more.
        Drafts are left out, since they give way to requests.
        """
        self._quickest = min(self._quickest, seconds)
        totals = self.totals
        totals.work_seconds += (
            steps * base_rows * max((seconds - self._quickest) / rows, seconds / step_tokens)
        )
        totals.step_seconds += steps * seconds
        totals.rows += steps * base_rows

    def count_decode_steps(self, turns: int, step_seconds: float, tokens: float, draft_gain: float) -> None:
        totals = self.totals
        totals.turns += turns
        totals.turn_seconds += turns * step_seconds
        totals.turn_tokens += tokens
        totals.draft_gain_tokens += draft_gain

    def count_drafting(
        self, requests: int, min_accept_probs: Sequence[float], drafted: int, waited: float, steps: int = 1
    ) -> None:
        totals, cheap_rows = self.totals, bisect.bisect(min_accept_probs, _LOW_ACCEPT_PROB)
        totals.draftable_turns += steps * max(drafted, min(requests, cheap_rows))
        totals.drafted_turns += steps * drafted
        totals.draft_wait_seconds += steps * waited
