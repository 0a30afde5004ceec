"""Predicts which nodes the next draft will need, while the verifier is still running its step."""

from collections.abc import Iterator, Set
from typing import NamedTuple

from foredraft_drafter.draft_model.guess_tree import Node
from foredraft_engine.proposer import DraftBudget

# The next draft is assumed to expand the nodes that are at least this likely, given its root.
_MIN_EXPAND_PROB = 0.2
_MIN_OUTCOME_PROB = 0.001


class _Reached(NamedTuple):
    node: Node
    prob: float
    # The probability of the step's outcome that leads here. Zero for the nodes being verified.
    outcome: float


class Lookahead:
    """Lasts for one step of the verifier. It keeps the tree's frontier, since a full walk is slow.

    The step's *outcome* is the first sampled token outside `verifying`. It is the next draft's root.
    """

    def __init__(self, root: Node, verifying: Set[Node], draft_budget: DraftBudget) -> None:
        self._verifying = verifying
        self.draft_budget = draft_budget
        root.depth = 0
        self._frontier = [_Reached(root, 1.0, 0.0 if root in verifying else 1.0)]

    def expansion_probs(self) -> Iterator[tuple[Node, float]]:
        """Yields unexpanded nodes, parents first, with the probability that the next draft expands each."""
        entries, self._frontier = self._frontier, []
        for entry in entries:
            if entry.node.cache_index is None:
                self._frontier.append(entry)
            else:
                entries += self._children(entry)
        entries = self._frontier.copy()
        for entry in entries:
            yield entry.node, entry.outcome or entry.prob
            # A hint gives a node children before it is expanded.
            if entry.node.children:
                entries += self._children(entry)

    def _children(self, parent: _Reached) -> Iterator[_Reached]:
        for child, child_prob in parent.node.child_probs(self.draft_budget):
            prob = parent.prob * child_prob
            outcome = parent.outcome or (0.0 if child in self._verifying else prob)
            if prob >= (_MIN_EXPAND_PROB * parent.outcome or _MIN_OUTCOME_PROB):
                child.depth = parent.node.depth + 1
                yield _Reached(child, prob, outcome)
