"""Decides whether to plan one half of the batch while the device runs the other, and picks the half."""

from foredraft_engine.step_costs import StepCosts
from foredraft_verifier.scheduling.request import Request

# The weight of the latest step in running means.
_WEIGHT = 0.1
# After this many halves the batch runs whole, so that the cost of that stays known.
_PROBE_STEPS = 48


class MicroBatcher:
    """Two halves hide the host's work behind the device's, and cost a second pass over the weights."""

    def __init__(self, costs: StepCosts) -> None:
        self._costs = costs
        # Running means, for each request in a step.
        self._rows, self._host_seconds = 1.0, 0.0
        self._halves_in_a_row = 0
        self._passed_over: set[Request] = set()

    def is_worthwhile(self, requests: int) -> bool:
        if requests < 2 or self._halves_in_a_row >= _PROBE_STEPS:
            return False
        half = round(requests * self._rows / 2)
        extra = 2 * self._costs.seconds(half) - self._costs.seconds(2 * half)
        return extra < requests * self._host_seconds

    def pick(self, rows: dict[Request, int], requests: int) -> dict[Request, int]:
        """Returns the rows of at most half of the `requests`. Those left out last time come first."""
        queue = sorted(rows, key=lambda request: request not in self._passed_over)
        count = (requests + 1) // 2
        self._passed_over = set(queue[count:])
        return {request: rows[request] for request in queue[:count]}

    def observe(self, requests: int, rows: int, seconds: float, host_seconds: float, *, half: bool) -> None:
        """`host_seconds` went into planning, drafting and committing, and `seconds` into the model."""
        self._costs.record(rows, seconds)
        self._rows += _WEIGHT * (rows / requests - self._rows)
        self._host_seconds += _WEIGHT * (host_seconds / requests - self._host_seconds)
        self._halves_in_a_row = self._halves_in_a_row + 1 if half else 0
        if not half:
            self._passed_over.clear()
