"""Which guesses are worth making, at a verifier's prices."""

import itertools
from collections.abc import Iterable, Sequence

from foredraft_drafter.draft_model.guess_tree import Node
from foredraft_engine.proposer import DraftBudget, count_worth_verifying
from foredraft_engine.step_costs import StepCosts

# After each token.
GUESSES = 6
MIN_CHANCE = 0.005
# A step ahead must save this many steps of waiting, since reading its weights may slow the verifier's memory.
_LEAST_STEPS_SAVED = 0.2
# What free time is worth, as a share of waiting time. At less, steps ahead grow so wide that too few fit.
_FREE_TIME_PRICE = 0.2


def _falling_chances(walks: Iterable[Sequence[Node]]) -> list[float]:
    return sorted((node.chance for walk in walks for node in walk[1:]), reverse=True)


def seconds_to_verify(walks: Iterable[Sequence[Node]], draft_budget: DraftBudget) -> float:
    """The verifier waits for as long as a plain step takes, and a row's price is its time in tokens."""
    prices = draft_budget.min_accept_probs[
        : count_worth_verifying(_falling_chances(walks), draft_budget.min_accept_probs)
    ]
    return draft_budget.seconds + (
        sum(prices) / draft_budget.tokens_per_second if draft_budget.tokens_per_second else 0.0
    )


def likely_verified(walks: Sequence[Sequence[Node]], draft_budget: DraftBudget) -> list[set[Node]]:
    """Each walk's root, and the nodes that the verifier will find worth a row."""
    chances = _falling_chances(walks)
    weakest = min(chances[: count_worth_verifying(chances, draft_budget.min_accept_probs)], default=1.0)
    return [{node for node in walk if node.chance >= weakest} for walk in walks]


def chance_needed(walks: Iterable[Sequence[Node]], draft_budget: DraftBudget) -> float:
    """A new node has to pay for a row of its own, or push out the weakest of those walked."""
    chances = _falling_chances(walks)
    verified = count_worth_verifying(chances, draft_budget.min_accept_probs)
    return min([1.0, *draft_budget.min_accept_probs[verified : verified + 1], *chances[:verified][-1:]])


def count_worth_a_step(gains: Iterable[float], tokens_per_second: float, costs: StepCosts) -> int:
    """How many of the first rows, each expected to gain so many tokens, make the most profitable step."""
    totals = enumerate(itertools.accumulate(gains), start=1)
    profits = [0.0, *(gain - tokens_per_second * costs.seconds(rows) for rows, gain in totals)]
    return profits.index(max(profits))


def count_worth_a_step_ahead(chances: Iterable[float], seconds_left: float, costs: StepCosts) -> int:
    """How many of the first rows to expand ahead. One that is needed saves the wait for a step."""
    narrowest = costs.seconds(1)
    steps = (
        (saved - _FREE_TIME_PRICE * costs.seconds(rows) / narrowest, saved, rows)
        for rows, saved in enumerate(itertools.accumulate(chances), start=1)
        if costs.seconds(rows) <= max(seconds_left, narrowest)
    )
    _, saved, rows = max(steps, default=(0, 0, 0))
    return rows if saved >= _LEAST_STEPS_SAVED else 0
