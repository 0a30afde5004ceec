"""Which guesses are worth making, at a verifier's prices."""

import itertools
from collections.abc import Iterable, Sequence

from foredraft_drafter.guess_tree import Node
from foredraft_engine.proposer import Effort, count_worth_verifying
from foredraft_engine.step_costs import StepCosts

# After each token.
GUESSES = 6
MIN_CHANCE = 0.005


def _falling_chances(walks: Iterable[Sequence[Node]]) -> list[float]:
    return sorted((node.chance for walk in walks for node in walk[1:]), reverse=True)


def seconds_to_verify(walks: Iterable[Sequence[Node]], effort: Effort) -> float:
    """The verifier waits for as long as a plain step takes, and a row's price is its time in tokens."""
    prices = effort.row_prices[: count_worth_verifying(_falling_chances(walks), effort.row_prices)]
    return effort.seconds + (sum(prices) / effort.tokens_per_second if effort.tokens_per_second else 0.0)


def chance_needed(walks: Iterable[Sequence[Node]], effort: Effort) -> float:
    """A new node has to pay for a row of its own, or push out the weakest of those walked."""
    chances = _falling_chances(walks)
    verified = count_worth_verifying(chances, effort.row_prices)
    return min([1.0, *effort.row_prices[verified : verified + 1], *chances[:verified][-1:]])


def count_worth_a_step(gains: Iterable[float], tokens_per_second: float, costs: StepCosts) -> int:
    """How many of the first rows, each expected to gain so many tokens, make the most profitable step."""
    totals = enumerate(itertools.accumulate(gains), start=1)
    profits = [0.0, *(gain - tokens_per_second * costs.seconds(rows) for rows, gain in totals)]
    return profits.index(max(profits))
