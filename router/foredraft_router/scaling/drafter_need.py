"""How many drafters are worth having."""

from foredraft_router.scaling.history import History
from foredraft_router.scaling.settings import ScalingSettings
from foredraft_router.scaling.state import Need, PoolState

# What a draft is taken to gain until enough of them have been seen.
_PRIOR_GAIN = 1.0
_MIN_DRAFT_SAMPLES = 32
_MAX_GROWTH = 2.0


class DrafterNeed:
    """Judges separately whether drafts would save time, and whether they arrive in time.

    A verifier stops asking a drafter that is too slow, which leaves the drafter idle and its gain at zero.
    So worth is judged by the verifiers' room for drafts, and by what the drafts that did come gained.
    """

    def __init__(self, settings: ScalingSettings) -> None:
        self._settings = settings
        self._gain, self._measured_at = _PRIOR_GAIN, 0.0
        self._drafts = self._tokens = 0.0
        self._ready, self._ready_since = -1, 0.0

    def assess(self, now: float, state: PoolState, drafters: History, verifiers: History) -> Need:
        settings = self._settings
        self._learn_gain(now, verifiers)
        if state.ready != self._ready:
            self._ready, self._ready_since = state.ready, now
        if not verifiers.total("turns"):
            return Need(0, f"nothing was decoded in {verifiers.seconds:.0f} s")
        room = verifiers.ratio("draftable_turns", "turns")
        worth = f"{room:.0%} of turns have room for a draft, and one gains {self._gain:.2f} tokens"
        if room * self._gain < settings.min_draft_gain:
            return Need(0, f"drafting does not pay: {worth}")
        if not state.ready:
            return Need(1, f"drafting would pay: {worth}")

        rate = drafters.total("work_seconds") / drafters.seconds
        for_work = Need(max(1, rate / settings.utilization), f"the work fills {rate:.1f} pods")
        # Until the window holds only this many drafters, the waits in it describe another pool.
        if now - self._ready_since < settings.window_seconds:
            return max(for_work, Need(state.ready, f"{state.ready} have been ready for less than a window"))
        return max(for_work, self._for_waits(state.ready, verifiers))

    def _for_waits(self, ready: int, verifiers: History) -> Need:
        wait = verifiers.ratio("draft_wait_seconds", "step_seconds")
        undrafted = 1 - verifiers.ratio("drafted_turns", "draftable_turns")
        pressure = max(wait / self._settings.max_draft_wait, undrafted / self._settings.max_undrafted_share)
        return Need(
            # A request has one drafter, so more drafters than requests cannot help.
            min(ready * min(pressure, _MAX_GROWTH), verifiers.mean("requests")),
            f"verifiers wait {wait:.0%} of their step time for drafts, and {undrafted:.0%} of the drafts "
            "that they have room for do not come",
        )

    def _learn_gain(self, now: float, verifiers: History) -> None:
        latest = verifiers.samples[-1].added
        self._drafts += latest.drafted_turns
        self._tokens += latest.draft_gain_tokens
        if self._drafts >= _MIN_DRAFT_SAMPLES:
            self._gain, self._measured_at = self._tokens / self._drafts, now
            self._drafts = self._tokens = 0.0
        elif now - self._measured_at >= self._settings.drafter_retry_seconds:
            self._gain = _PRIOR_GAIN
