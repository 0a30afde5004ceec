"""What fetching and recomputing a prefix cost, from this process's own measurements."""

import math
import statistics
import time
from collections import deque

_SAMPLES_KEPT = 9
# Fewer samples could be a single outlier.
_MIN_SAMPLES = 3
# A source that was found too slow is tried again after this long.
_SAMPLE_SECONDS = 20
_DECAY = 0.9


class PrefillCost:
    """The measured prefill time per token. One thread records, and any may read."""

    def __init__(self) -> None:
        self.seconds_per_token = math.inf
        self._tokens = self._seconds = 0.0

    def record(self, tokens: int, seconds: float) -> None:
        self._tokens, self._seconds = self._tokens * _DECAY + tokens, self._seconds * _DECAY + seconds
        self.seconds_per_token = self._seconds / self._tokens


class FetchCost:
    """One source's measured time for a chunk of blocks: a round trip, plus a time per block."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int, float]] = deque(maxlen=_SAMPLES_KEPT)

    def record(self, blocks: int, seconds: float) -> None:
        self._samples.append((time.monotonic(), blocks, seconds))

    def seconds(self, blocks: int) -> float:
        """Zero while too little is known, so that the source gets measured."""
        fresh_after = time.monotonic() - _SAMPLE_SECONDS
        samples = [(count, seconds) for at, count, seconds in self._samples.copy() if at > fresh_after]
        if len(samples) < _MIN_SAMPLES:
            return 0.0
        round_trip = min(seconds for _, seconds in samples)
        per_block = [(seconds - round_trip) / count for count, seconds in samples if count]
        return round_trip + blocks * statistics.median_low(per_block or [0.0])
