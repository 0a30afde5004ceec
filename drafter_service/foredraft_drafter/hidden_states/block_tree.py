"""Builds draft trees from the top-k candidates at each position of a block. No tensors."""

import heapq
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from foredraft_drafter.hidden_states.guessing import Candidates
from foredraft_engine._batch import MIN_PATH_PROB
from foredraft_engine.proposer import MAX_DRAFT_NODES, Draft, DraftBudget, DraftRequest, interpolate

# Gives the candidates at a depth in the block, after a parent token (the anchor at depth 0).
CandidatesAfter = Callable[[int, int], Candidates]

# The verifier merges in the hint and ranks again, so it is sent this many nodes for each row.
_NODES_PER_ROW = 2


@dataclass(eq=False, slots=True)
class _Node:
    """`index` is its index in the draft, once added. `hinted` says that it lies on the hint's path."""

    token: int
    parent: "_Node | None"
    depth: int
    prob: float
    confidence: float
    hinted: bool
    index: int | None = None
    # Its top-1 sibling, which is always sent with it: the verifier calibrates top-1 tokens separately.
    top_sibling: "_Node | None" = None


@dataclass(eq=False, slots=True)
class _Tree:
    request: DraftRequest
    candidates_after: CandidatesAfter
    depth: int
    draft: Draft = field(default_factory=Draft)

    def children(self, node: _Node, draft_budget: DraftBudget) -> list[_Node]:
        """All of the root's candidates, which the verifier calibrates on. Deeper, only the likely ones."""
        if node.depth >= self.depth or (
            node.depth and node.token in self.request.seq_data.params.end_token_ids
        ):
            return []
        hint, floor = self.request.hint, max(MIN_PATH_PROB, draft_budget.min_accept_probs[0])
        expected = hint.tokens[node.depth] if node.hinted and node.depth < len(hint) else None
        children: list[_Node] = []
        curve = draft_budget.top1_accept_probs
        for token, confidence in self.candidates_after(node.depth, node.token):
            prob = node.prob * min(1.0, interpolate(curve, confidence))
            if prob > floor or not children or not node.depth or token == expected:
                children.append(_Node(token, node, node.depth + 1, prob, confidence, token == expected))
                children[-1].top_sibling = children[0] if len(children) > 1 else None
            elif expected is None:
                break
            curve = draft_budget.runner_up_accept_probs
        if expected is not None:
            if not any(child.hinted for child in children):
                children.append(_Node(expected, node, node.depth + 1, 0.0, 0.0, True))
            hinted = next(child for child in children if child.hinted)
            hinted.prob = max(hinted.prob, node.prob * hint.confidences[node.depth])
        return children

    def add(self, node: _Node) -> int:
        """Adds a node, after its top-1 sibling and any ancestors that only the hint predicted."""
        if node.index is None:
            assert node.parent
            if node.top_sibling:
                self.add(node.top_sibling)
            node.index = self.draft.add(node.token, self.add(node.parent), node.confidence)
        return node.index


def choose_trees(
    requests: Sequence[DraftRequest],
    guesses: Sequence[CandidatesAfter],
    reach: int,
    draft_budget: DraftBudget,
) -> list[Draft]:
    """Takes the likeliest nodes of a whole batch, for as long as they may be worth a row.

    Candidates also branch off the hint's path. Where none of them is worth a row, the draft adds
    nothing, so that an unsure model does not seem to contradict the hint. The hint may outrun the block.
    """
    order = itertools.count()
    heap: list[tuple[float, int, _Tree, _Node]] = []
    trees = []
    for request, candidates_after in zip(requests, guesses, strict=True):
        trees.append(tree := _Tree(request, candidates_after, min(reach, request.max_depth)))
        for child in tree.children(
            _Node(request.seq_data.tokens[-1], None, 0, 1.0, 1.0, True, -1), draft_budget
        ):
            heap.append((-child.prob, next(order), tree, child))
            if child.confidence:
                tree.add(child)
    heapq.heapify(heap)
    taken = 0
    while heap and taken < _NODES_PER_ROW * len(draft_budget.min_accept_probs):
        *_, tree, node = heapq.heappop(heap)
        if node.prob <= max(MIN_PATH_PROB, draft_budget.min_accept_probs[taken // _NODES_PER_ROW]):
            break
        if len(tree.draft) + node.depth + 1 > MAX_DRAFT_NODES:
            continue
        if node.confidence:
            tree.add(node)
            taken += 1
        for child in tree.children(node, draft_budget):
            heapq.heappush(heap, (-child.prob, next(order), tree, child))
    return [tree.draft for tree in trees]
