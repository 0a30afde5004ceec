import sys

import pytest

from foredraft_drafter.draft_model.guess_tree import CandidateTree, Node
from foredraft_drafter.draft_model.lookahead import Lookahead
from foredraft_drafter.draft_model.pricing import count_rows_to_expand_ahead, likely_verified
from foredraft_engine.proposer import Draft, DraftBudget
from foredraft_engine.step_costs import StepCosts

DRAFT_BUDGET = DraftBudget(seconds=1, tokens_per_second=1, min_accept_probs=[0.3] * 8)


def expand(tree, node, guesses):
    tree.store(node)
    node.set_children(guesses)


def uses(lookahead):
    return {node.token: prob for node, prob in lookahead.expansion_probs()}


def forked_tree():
    """Tokens 1 and 2 may follow the root, and each has a likely and an unlikely child."""
    tree = CandidateTree(0)
    expand(tree, tree.root, [(1, 0.75), (2, 0.25)])
    for token in (1, 2):
        expand(tree, tree.root.child(token), [(10 * token, 0.5), (10 * token + 1, 0.125)])
    return tree, list(tree.walk(DRAFT_BUDGET, 8, 0.0))


def test_a_node_is_worth_as_much_as_the_outcome_whose_draft_needs_it():
    tree, walk = forked_tree()
    (verifying,) = likely_verified([walk], DRAFT_BUDGET)
    assert {node.token for node in verifying} == {0, 1, 10}
    lookahead = Lookahead(tree.root, verifying, DRAFT_BUDGET)
    # 20 is needed whenever 2 comes. 11 would be an outcome itself, and 21 only a weak guess.
    assert uses(lookahead) == {10: 0.375, 11: 0.09375, 20: 0.25}
    expand(tree, tree.root.child(1).child(10), [(100, 0.5)])
    expand(tree, tree.root.child(2).child(20), [(200, 0.5), (201, 0.25)])
    assert uses(lookahead) == {100: 0.1875, 11: 0.09375, 200: 0.25}


def test_once_the_outcome_is_known_only_its_draft_is_needed():
    tree, _ = forked_tree()
    tree.advance([1])
    assert uses(Lookahead(tree.root, set(), DRAFT_BUDGET)) == {10: 1}


def test_a_hint_can_be_read_in_one_step_ahead():
    tree = CandidateTree(0)
    tree.set_hint(Draft.chain([1, 2, 3], [0.5] * 3))
    (verifying,) = likely_verified([list(tree.walk(DRAFT_BUDGET, 8, 0.0))], DRAFT_BUDGET)
    found = uses(Lookahead(tree.root, verifying, DRAFT_BUDGET))
    assert list(found.items()) == [(0, 1), (1, 0.5), (2, 0.25), (3, 0.25)]


def test_nodes_that_did_not_come_true_are_freed_without_the_garbage_collector():
    tree = forked_tree()[0]
    dropped, alone = tree.root.child(2).child(20), Node(20)
    tree.advance([1])
    assert sys.getrefcount(dropped) == sys.getrefcount(alone)
    assert set(tree.root.children) == {10, 11}


@pytest.mark.parametrize(
    ("probs", "seconds_left", "rows"),
    [
        pytest.param([0.3] * 4 + [0.06] * 12 + [0.02] * 8, 99, 16, id="unlikely outcomes ride along"),
        pytest.param([0.3] * 4 + [0.06] * 12, 16.5, 8, id="it ends before the verifier asks"),
        pytest.param([0.3] * 4 + [0.06] * 12, 1, 4, id="free rows are taken however late it is"),
        pytest.param([0.02] * 6, 99, 0, id="they get no step of their own"),
        pytest.param([], 99, 0, id="nothing to expand"),
    ],
)
def test_steps_ahead_are_few_and_wide(probs, seconds_left, rows):
    assert count_rows_to_expand_ahead(probs, seconds_left, StepCosts({1: 8, 4: 8, 32: 64})) == rows
