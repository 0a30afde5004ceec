"""The cost model of drafting: how many nodes gain more tokens than their time costs the verifier."""

import math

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
    rows, net_gain, _ = costs.curve.best_rows(gains, tokens_per_second, math.inf)
    return rows if net_gain > 0 else 0


def count_rows_to_expand_ahead(probs: NDArray[np.float64], seconds_left: float, costs: StepCosts) -> int:
    """How many of the first rows to expand ahead. A row that turns out to be needed saves one step."""
    one_row_seconds = costs.seconds(1)
    rows, _, saved = costs.curve.best_rows(
        probs, _IDLE_TIME_COST / one_row_seconds, max(seconds_left, one_row_seconds)
    )
    return rows if saved >= _MIN_STEPS_SAVED else 0
