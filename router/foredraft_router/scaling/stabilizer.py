"""Turns a pool's changing need into a steady replica count, as an HPA's stabilization window does."""

import math
from collections import deque

from foredraft_router.scaling.settings import Bounds
from foredraft_router.scaling.state import Need, PoolState

# A need this little above the present count is noise.
_TOLERANCE = 1.05


class Stabilizer:
    """Grows at once, and shrinks to the most that was needed within `hold_seconds`."""

    def __init__(self, bounds: Bounds, hold_seconds: float) -> None:
        self._bounds = bounds
        self._hold_seconds = hold_seconds
        # Times and counts. Each count is below the one before it, so the first is the highest.
        self._peaks: deque[tuple[float, int]] = deque()

    def hold(self, now: float, state: PoolState, why: str) -> tuple[int, str]:
        """For when the need is unknown. It may have been as high as the present count."""
        self._remember(now, state.desired)
        return self._within_bounds(state.desired, state, why)

    def follow(self, now: float, state: PoolState, need: Need) -> tuple[int, str]:
        if not self._peaks:
            self._remember(now, state.desired)
        wanted = math.ceil(need.pods)
        if state.desired < need.pods <= state.desired * _TOLERANCE:
            wanted = state.desired
        self._remember(now, wanted)
        why = f"{need.why}, which needs {need.pods:.1f}"
        if wanted > state.desired and state.pending:
            return self._within_bounds(
                state.desired, state, f"{why}, but {state.pending} still wait for a node"
            )
        if wanted >= state.desired:
            return self._within_bounds(
                wanted, state, why + (f" ({state.loading} loading)" * bool(state.loading))
            )
        at, peak = self._peaks[0]
        if peak > wanted:
            why += f", after needing {peak} only {now - at:.0f} s ago"
        return self._within_bounds(min(peak, state.desired), state, why)

    def _remember(self, now: float, replicas: int) -> None:
        while self._peaks and self._peaks[-1][1] <= replicas:
            self._peaks.pop()
        self._peaks.append((now, replicas))
        while now - self._peaks[0][0] >= self._hold_seconds:
            self._peaks.popleft()

    def _within_bounds(self, wanted: int, state: PoolState, why: str) -> tuple[int, str]:
        replicas = self._bounds.clamp(wanted)
        change = (
            f"Staying at {replicas}" if replicas == state.desired else f"From {state.desired} to {replicas}"
        )
        limit = "" if replicas == wanted else ", the minimum" if replicas > wanted else ", the maximum"
        return replicas, f"{change}{limit}: {why}."
