"""The cost model of drafting: how many nodes gain more tokens than their time costs the verifier."""

import numpy as np
from numpy.typing import NDArray

from foredraft_engine.step_costs import StepCosts

# The candidates kept after each token.
DRAFT_TOP_K = 6
# A step of drafting ahead must save this many steps of waiting, since it competes with the verifier for
# memory bandwidth.
_MIN_STEPS_SAVED = 0.2
# The cost of idle time, relative to time that a verifier waits. If it is lower, steps of drafting ahead grow
# so wide that too few of them fit.
_IDLE_TIME_COST = 0.2


def count_rows_to_expand(gains: NDArray[np.float64], tokens_per_second: float, costs: StepCosts) -> int:
    """How many of the first rows give a step the best net gain. `gains` are expected tokens per row."""
    if not len(gains):
        return 0
    net_gains = gains.cumsum() - tokens_per_second * costs.seconds_between(1, len(gains))
    best = int(net_gains.argmax())
    return best + 1 if net_gains[best] > 0 else 0


def count_rows_to_expand_ahead(probs: NDArray[np.float64], seconds_left: float, costs: StepCosts) -> int:
    """How many of the first rows to expand ahead. A row that turns out to be needed saves one step."""
    if not len(probs):
        return 0
    seconds, saved = costs.seconds_between(1, len(probs)), probs.cumsum()
    net_gains = saved - _IDLE_TIME_COST * seconds / seconds[0]
    best = int(net_gains[seconds <= max(seconds_left, seconds[0])].argmax())
    return best + 1 if saved[best] >= _MIN_STEPS_SAVED else 0
