"""The tree of candidate tokens that a draft model has predicted for one request. No tensors."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from foredraft_engine.proposer import Draft, DraftBudget, interpolate


@dataclass(eq=False, slots=True)
class Node:
    """A candidate token. It is *expanded* once the model has run on it and predicted its children."""

    token: int
    parent: "Node | None" = None
    children: "dict[int, Node]" = field(default_factory=dict)
    # Its index among the nodes in the KV cache, once it is expanded.
    cache_index: int | None = None
    # The draft model's probability for this token after its parent, and whether it is the top-1 token.
    confidence: float = 0.0
    is_top1: bool = False
    # The probability that the hint (another proposer's draft) gives it.
    hint_prob: float = 0.0
    # Set by `walk`: the probability that the whole path is accepted, and the path's length.
    prob: float = 1.0
    depth: int = 0

    @property
    def hint_coverage(self) -> float:
        """The probability that the hint has the next token, in which case expanding adds nothing."""
        return max((child.hint_prob for child in self.children.values()), default=0.0)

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

    def set_children(self, guesses: Sequence[tuple[int, float]]) -> None:
        for rank, (token, confidence) in enumerate(guesses):
            child = self.child(token)
            child.confidence, child.is_top1 = confidence, rank == 0

    def child_probs(self, draft_budget: DraftBudget) -> list[tuple["Node", float]]:
        """Each child's acceptance probability, taking the model and the hint as independent evidence."""
        probs = []
        for child in self.children.values():
            curve = draft_budget.top1_accept_probs if child.is_top1 else draft_budget.runner_up_accept_probs
            probs.append((child, interpolate(curve, child.confidence) if child.confidence else 0.0))
        for hint_child, model_prob in probs:
            if not hint_child.hint_prob:
                continue
            if self.cache_index is None:
                return [(hint_child, hint_child.hint_prob)]
            # The hint's odds are the likelihood ratio, which assumes that its prior was 1/2.
            weight = max(1.0, hint_child.hint_prob / max(1 - hint_child.hint_prob, 0.01))
            model_prob = max(model_prob, 0.02)
            total = model_prob * weight + 1 - model_prob
            return [
                (child, (model_prob * weight if child is hint_child else prob) / total)
                for child, prob in probs
            ]
        return probs


class CandidateTree:
    """The root is the last committed token. `stored` lists the expanded nodes in the order of their slots."""

    def __init__(self, token: int) -> None:
        self.root = Node(token)
        self.stored: list[Node] = []
        self._hint_nodes: list[Node] = []

    def store(self, node: Node) -> None:
        node.cache_index = len(self.stored)
        self.stored.append(node)

    def advance(self, tokens: Sequence[int]) -> tuple[list[int], list[int]]:
        """Follows newly committed tokens.

        Returns the old cache indexes of the stored nodes that are now committed, and of those still drafts.
        """
        committed = []
        for token in tokens:
            if self.root.cache_index is not None:
                committed.append(self.root.cache_index)
            self.root = self.root.child(token)
        self.root.parent = None
        remaining, earlier, self.stored = [], self.stored, []
        kept: set[Node | None] = set()
        for index, node in enumerate(earlier):
            if node is self.root or node.parent in kept:
                kept.add(node)
                remaining.append(index)
                self.store(node)
            else:
                # Breaks the cycles, or the garbage collector would stall a draft.
                node.children.clear()
        return committed, remaining

    def set_hint(self, hint: Draft) -> None:
        for node in self._hint_nodes:
            node.hint_prob = 0.0
        node, self._hint_nodes = self.root, []
        for token, confidence in zip(hint.tokens, hint.confidences, strict=True):
            node = node.child(token)
            node.hint_prob = confidence
            self._hint_nodes.append(node)

    def walk(self, draft_budget: DraftBudget, max_depth: int, min_prob: float) -> Iterator[Node]:
        """Yields the root and the nodes below it, likeliest first, and sets their `prob` and `depth`."""
        order = itertools.count()
        self.root.prob, self.root.depth = 1.0, 0
        heap = [(-1.0, next(order), self.root)]
        while heap:
            *_, node = heapq.heappop(heap)
            yield node
            if node.depth >= max_depth:
                continue
            for child, prob in node.child_probs(draft_budget):
                child.prob, child.depth = node.prob * prob, node.depth + 1
                # The verifier calibrates on the root's children, so even unlikely ones are sent.
                if child.prob >= min_prob or (node is self.root and child.confidence):
                    heapq.heappush(heap, (-child.prob, next(order), child))

    def to_draft(self, nodes: Sequence[Node]) -> Draft:
        """`nodes` is a prefix of what `walk` yields."""
        draft = Draft()
        indexes: dict[Node | None, int] = {self.root: -1}
        for node in nodes[1:]:
            if node.parent and node.parent.cache_index is not None:
                indexes[node] = draft.add(node.token, indexes[node.parent], node.confidence)
        return draft
