"""Which nodes the draft after the verifier's current step is likely to need."""

from collections.abc import Iterator, Set
from typing import NamedTuple

from foredraft_drafter.draft_model.guess_tree import Node
from foredraft_engine.proposer import DraftBudget

# A draft is taken to go on from the nodes that are this likely, seen from its root.
_LIKELY = 0.2
_MIN_OUTCOME = 0.001


class _Place(NamedTuple):
    node: Node
    chance: float
    # The chance of the outcome that leads here, or zero among the nodes being verified.
    outcome: float


class Lookahead:
    """Lasts for one step of the verifier, and keeps the tree's edge, since walking it all is slow.

    The step's *outcome* is the first true node outside `verifying`. The next draft starts there.
    """

    def __init__(self, root: Node, verifying: Set[Node], draft_budget: DraftBudget) -> None:
        self._verifying = verifying
        self.draft_budget = draft_budget
        root.depth = 0
        self._edge = [_Place(root, 1.0, 0.0 if root in verifying else 1.0)]

    def chances_of_use(self) -> Iterator[tuple[Node, float]]:
        """Yields unexpanded nodes, parents first, with the chance that the next draft needs each expanded."""
        places, self._edge = self._edge, []
        for place in places:
            if place.node.place is None:
                self._edge.append(place)
            else:
                places += self._below(place)
        places = self._edge.copy()
        for place in places:
            yield place.node, place.outcome or place.chance
            # A hint gives a node children before it is expanded.
            if place.node.children:
                places += self._below(place)

    def _below(self, parent: _Place) -> Iterator[_Place]:
        for child, own in parent.node.child_chances(self.draft_budget):
            chance = parent.chance * own
            outcome = parent.outcome or (0.0 if child in self._verifying else chance)
            if chance >= (_LIKELY * parent.outcome or _MIN_OUTCOME):
                child.depth = parent.node.depth + 1
                yield _Place(child, chance, outcome)
