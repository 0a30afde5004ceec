"""A draft model's guesses at one request's future. No tensors."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from foredraft_engine.proposer import Draft, DraftBudget, interpolate


@dataclass(eq=False, slots=True)
class Node:
    """A token that may come. It is *expanded* once the model has read it and guessed its children."""

    token: int
    parent: "Node | None" = None
    children: "dict[int, Node]" = field(default_factory=dict)
    # Its place among the nodes in the KV cache, once it is expanded.
    place: int | None = None
    # The model's belief in this token after its parent, and whether it had none stronger.
    confidence: float = 0.0
    first_guess: bool = False
    # Another proposer's belief in it.
    hinted: float = 0.0
    # Set by each walk: the chance that the whole path comes true, and the path's length.
    chance: float = 1.0
    depth: int = 0

    @property
    def already_known(self) -> float:
        """The chance that the hint has the next token, so that expanding this node adds nothing."""
        return max((child.hinted for child in self.children.values()), default=0.0)

    def path(self) -> list[int]:
        tokens, node = [], self
        while node.parent:
            tokens.append(node.token)
            node = node.parent
        return tokens[::-1]

    def child(self, token: int) -> "Node":
        if token not in self.children:
            self.children[token] = Node(token, self)
        return self.children[token]

    def set_guesses(self, guesses: Sequence[tuple[int, float]]) -> None:
        for rank, (token, confidence) in enumerate(guesses):
            child = self.child(token)
            child.confidence, child.first_guess = confidence, rank == 0

    def child_chances(self, draft_budget: DraftBudget) -> list[tuple["Node", float]]:
        """Combines the model's and the hint's beliefs as independent evidence."""
        chances = []
        for child in self.children.values():
            curve = (
                draft_budget.first_guess_chances if child.first_guess else draft_budget.later_guess_chances
            )
            chances.append((child, interpolate(curve, child.confidence) if child.confidence else 0.0))
        for hinted, own in chances:
            if not hinted.hinted:
                continue
            if self.place is None:
                return [(hinted, hinted.hinted)]
            # The hint is taken to have been measured against an even chance.
            weight = max(1.0, hinted.hinted / max(1 - hinted.hinted, 0.01))
            own = max(own, 0.02)
            total = own * weight + 1 - own
            return [
                (child, (own * weight if child is hinted else chance) / total) for child, chance in chances
            ]
        return chances


class GuessTree:
    """The root is the last committed token. `stored` lists the expanded nodes in the order of their slots."""

    def __init__(self, token: int) -> None:
        self.root = Node(token)
        self.stored: list[Node] = []
        self._hinted: list[Node] = []

    def store(self, node: Node) -> None:
        node.place = len(self.stored)
        self.stored.append(node)

    def advance(self, tokens: Sequence[int]) -> tuple[list[int], list[int]]:
        """Follows newly committed tokens.

        Returns the old places of the stored nodes that are now behind the root, and of those still ahead.
        """
        behind = []
        for token in tokens:
            if self.root.place is not None:
                behind.append(self.root.place)
            self.root = self.root.child(token)
        self.root.parent = None
        ahead, earlier, self.stored = [], self.stored, []
        kept: set[Node | None] = set()
        for place, node in enumerate(earlier):
            if node is self.root or node.parent in kept:
                kept.add(node)
                ahead.append(place)
                self.store(node)
            else:
                # Breaks the cycles, or the garbage collector would stall a draft.
                node.children.clear()
        return behind, ahead

    def set_hint(self, hint: Draft) -> None:
        for node in self._hinted:
            node.hinted = 0.0
        node, self._hinted = self.root, []
        for token, confidence in zip(hint.tokens, hint.confidences, strict=True):
            node = node.child(token)
            node.hinted = confidence
            self._hinted.append(node)

    def walk(self, draft_budget: DraftBudget, max_depth: int, min_chance: float) -> Iterator[Node]:
        """Yields the root and the nodes below it, likeliest first, and sets their `chance` and `depth`."""
        order = itertools.count()
        self.root.chance, self.root.depth = 1.0, 0
        heap = [(-1.0, next(order), self.root)]
        while heap:
            *_, node = heapq.heappop(heap)
            yield node
            if node.depth >= max_depth:
                continue
            for child, chance in node.child_chances(draft_budget):
                child.chance, child.depth = node.chance * chance, node.depth + 1
                # The verifier learns from the root's guesses, however little it believes them.
                if child.chance >= min_chance or (node is self.root and child.confidence):
                    heapq.heappush(heap, (-child.chance, next(order), child))

    def to_draft(self, nodes: Sequence[Node]) -> Draft:
        """Takes the start of a walk."""
        draft = Draft()
        numbers: dict[Node | None, int] = {self.root: -1}
        for node in nodes[1:]:
            if node.parent and node.parent.place is not None:
                numbers[node] = draft.add(node.token, numbers[node.parent], node.confidence)
        return draft
