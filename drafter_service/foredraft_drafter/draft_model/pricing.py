"""The cost model of drafting: which nodes gain more tokens than their time costs the verifier."""

import itertools
from collections.abc import Iterable, Sequence

from foredraft_drafter.draft_model.guess_tree import Node
from foredraft_engine.proposer import DraftBudget, count_worth_verifying
from foredraft_engine.step_costs import StepCosts

# The candidates kept after each token.
DRAFT_TOP_K = 6
MIN_PATH_PROB = 0.005
# A step of drafting ahead must save this many steps of waiting, since it competes with the verifier for
# memory bandwidth.
_MIN_STEPS_SAVED = 0.2
# The cost of idle time, relative to time that a verifier waits. If it is lower, steps of drafting ahead grow
# so wide that too few of them fit.
_IDLE_TIME_COST = 0.2


def _descending_probs(walks: Iterable[Sequence[Node]]) -> list[float]:
    return sorted((node.prob for walk in walks for node in walk[1:]), reverse=True)


def seconds_to_verify(walks: Iterable[Sequence[Node]], draft_budget: DraftBudget) -> float:
    """Estimates the verifier's step time.

    That is a plain step plus the draft rows, where a row's minimum acceptance probability is also its time,
    measured in tokens.
    """
    thresholds = draft_budget.min_accept_probs[
        : count_worth_verifying(_descending_probs(walks), draft_budget.min_accept_probs)
    ]
    return draft_budget.seconds + (
        sum(thresholds) / draft_budget.tokens_per_second if draft_budget.tokens_per_second else 0.0
    )


def likely_verified(walks: Sequence[Sequence[Node]], draft_budget: DraftBudget) -> list[set[Node]]:
    """Each walk's root, and the nodes that the verifier is expected to verify."""
    probs = _descending_probs(walks)
    weakest = min(probs[: count_worth_verifying(probs, draft_budget.min_accept_probs)], default=1.0)
    return [{node for node in walk if node.prob >= weakest} for walk in walks]


def min_useful_prob(walks: Iterable[Sequence[Node]], draft_budget: DraftBudget) -> float:
    """The acceptance probability at which a new node earns an extra row, or displaces the weakest node."""
    probs = _descending_probs(walks)
    verified = count_worth_verifying(probs, draft_budget.min_accept_probs)
    return min([1.0, *draft_budget.min_accept_probs[verified : verified + 1], *probs[:verified][-1:]])


def count_rows_to_expand(gains: Iterable[float], tokens_per_second: float, costs: StepCosts) -> int:
    """How many of the first rows give a step the best net gain. `gains` are expected tokens per row."""
    totals = enumerate(itertools.accumulate(gains), start=1)
    net_gains = [0.0, *(gain - tokens_per_second * costs.seconds(rows) for rows, gain in totals)]
    return net_gains.index(max(net_gains))


def count_rows_to_expand_ahead(probs: Iterable[float], seconds_left: float, costs: StepCosts) -> int:
    """How many of the first rows to expand ahead. A row that turns out to be needed saves one step."""
    one_row_seconds = costs.seconds(1)
    steps = (
        (saved - _IDLE_TIME_COST * costs.seconds(rows) / one_row_seconds, saved, rows)
        for rows, saved in enumerate(itertools.accumulate(probs), start=1)
        if costs.seconds(rows) <= max(seconds_left, one_row_seconds)
    )
    _, saved, rows = max(steps, default=(0, 0, 0))
    return rows if saved >= _MIN_STEPS_SAVED else 0
