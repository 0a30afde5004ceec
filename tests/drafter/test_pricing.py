from array import array

import numpy as np
import pytest

from foredraft_common.sampling_params import SamplingParams
from foredraft_drafter.draft_model.pricing import count_rows_to_expand_ahead
from foredraft_engine import _batch
from foredraft_engine.proposer import DraftBudget, Drafts
from foredraft_engine.sampling import SequenceData
from foredraft_engine.step import Step
from foredraft_engine.step_costs import StepCosts

BUDGET = _batch.Budget(DraftBudget(seconds=1, tokens_per_second=1, min_accept_probs=[0.3] * 8))


class Tree(_batch.SessionState):
    """Its root is token 0."""

    def __init__(self):
        seq_data = SequenceData([0], 1, SamplingParams(), b"")
        super().__init__(seq_data.native, _batch.BlockTables(array("i", range(9))), 99)
        self.tokens, self.max_depth = seq_data.tokens, 8

    def expand(self, token, guesses):
        node = next(at for at in range(99) if self.node(at).token == token)
        self.store(node)
        for rank, guess in enumerate(guesses):
            self.add_guess(node, *guess, rank == 0)

    def offers_ahead(self):
        """The gain of expanding each token."""
        step = _batch.DraftStep()
        step.offer_ahead([self], BUDGET)
        gains = step.rank(99).tolist()
        step.take(len(gains), 0)
        (segment,) = Step(step.lay_out(999, 1)[0])
        step.undo()
        return dict(zip(segment.tokens, gains, strict=True))


def forked_tree():
    """Tokens 1 and 2 may follow the root, and each has a likely and an unlikely child."""
    tree = Tree()
    tree.expand(0, [(1, 0.75), (2, 0.25)])
    for token in (1, 2):
        tree.expand(token, [(10 * token, 0.5), (10 * token + 1, 0.125)])
    return tree


def test_a_node_is_worth_as_much_as_the_outcome_whose_draft_needs_it():
    tree = forked_tree()
    # That marks 0, 1 and 10.
    _batch.mark_verifying([tree], BUDGET)
    # 20 is needed whenever 2 comes. 11 would be an outcome itself, and 21 only a weak guess.
    assert tree.offers_ahead() == {10: 0.375, 11: 0.09375, 20: 0.25}
    tree.expand(10, [(100, 0.5)])
    tree.expand(20, [(200, 0.75), (201, 0.25)])
    assert tree.offers_ahead() == {100: 0.1875, 11: 0.09375, 200: 0.25}


def test_new_tokens_keep_the_subtree_that_came_true_and_close_up_its_slots():
    tree, moves = forked_tree(), _batch.Commit()
    tree.tokens.append(2)
    _batch.follow_sequences([tree], moves)
    assert (tree.computed, moves.sources, moves.targets) == (1, [2], [1])
    assert tree.offers_ahead() == {20: 1}
    _batch.walk_trees([tree], BUDGET)
    assert Drafts(*_batch.write_drafts([tree]))[0].tokens == [20, 21]


def test_a_hint_can_be_read_in_one_step_ahead():
    tree = Tree()
    tree.set_hint([1, 2, 3], [0.5] * 3)
    _batch.mark_verifying([tree], BUDGET)
    assert list(tree.offers_ahead().items()) == [(0, 1), (1, 0.5), (2, 0.25), (3, 0.25)]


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
    assert count_rows_to_expand_ahead(np.array(probs), seconds_left, StepCosts({1: 8, 4: 8, 32: 64})) == rows
