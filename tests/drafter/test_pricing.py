import pytest

from foredraft_drafter.guess_tree import GuessTree
from foredraft_drafter.pricing import chances_of_use, count_worth_a_step_ahead, likely_verified
from foredraft_engine.proposer import Effort
from foredraft_engine.step_costs import StepCosts

EFFORT = Effort(seconds=1, tokens_per_second=1, row_prices=[0.3] * 8)


def forked_tree():
    """Tokens 1 and 2 may follow the root, and each has a likely and an unlikely child."""
    tree = GuessTree(0)
    tree.root.set_guesses([(1, 0.75), (2, 0.25)])
    for token in (1, 2):
        tree.root.child(token).set_guesses([(10 * token, 0.5), (10 * token + 1, 0.125)])
    return tree, list(tree.walk(EFFORT, 8, 0.0))


def test_a_node_is_worth_as_much_as_the_outcome_whose_draft_needs_it():
    _, walk = forked_tree()
    (verifying,) = likely_verified([walk], EFFORT)
    assert {node.token for node in verifying} == {0, 1, 10}
    chances = {node.token: chance for node, chance in chances_of_use(walk, verifying)}
    # 20 is needed whenever 2 comes. 11 would be an outcome itself, and 21 only a weak guess.
    assert chances == {0: 1, 1: 0.75, 10: 0.375, 11: 0.09375, 2: 0.25, 20: 0.25}


def test_once_the_outcome_is_known_only_its_draft_is_needed():
    tree, walk = forked_tree()
    (tree.verifying,) = likely_verified([walk], EFFORT)
    tree.advance([1])
    uses = chances_of_use(tree.walk(EFFORT, 8, 0.0), tree.verifying)
    assert {node.token: chance for node, chance in uses} == {1: 1, 10: 1}


@pytest.mark.parametrize(
    ("chances", "seconds_left", "rows"),
    [
        pytest.param([0.3] * 4 + [0.02] * 12 + [0.001] * 8, 99, 16, id="unlikely outcomes ride along"),
        pytest.param([0.3] * 4 + [0.02] * 12, 16.5, 8, id="it ends before the verifier asks"),
        pytest.param([0.3] * 4 + [0.02] * 12, 1, 4, id="free rows are taken however late it is"),
        pytest.param([0.02] * 6, 99, 0, id="they get no step of their own"),
        pytest.param([], 99, 0, id="nothing to expand"),
    ],
)
def test_steps_ahead_are_few_and_wide(chances, seconds_left, rows):
    assert count_worth_a_step_ahead(chances, seconds_left, StepCosts({1: 8, 4: 8, 32: 64})) == rows
