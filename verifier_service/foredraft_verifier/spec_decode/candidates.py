"""Merges several proposers' drafts for one request into one tree, and rates its nodes."""

import enum
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from foredraft_engine.proposer import Draft
from foredraft_verifier.constraint import Constraint, Path, allows, only_token


class Source(enum.Flag):
    NOBODY = 0
    LOOKUP = enum.auto()
    MODEL = enum.auto()
    # The only token that the grammar allows.
    GRAMMAR = enum.auto()


class Kind(NamedTuple):
    """Nodes of one kind share a calibration."""

    proposed_by: Source
    # Who proposed anything at this place. One that did and is not in `proposed_by` disagrees.
    consulted: Source
    # Whether it is the best guess of all who proposed it.
    is_top1: bool


@dataclass(eq=False, slots=True)
class Candidate:
    token: int
    parent: "Candidate | None"
    depth: int
    children: "dict[int, Candidate]" = field(default_factory=dict)
    proposed_by: Source = Source.NOBODY
    is_top1: bool = True
    confidence: float = 0.0
    # The chance that the whole path to here is accepted.
    prob: float = 1.0

    def proposals(self) -> Iterator[tuple["Candidate", Kind]]:
        consulted = Source.NOBODY
        for child in self.children.values():
            consulted |= child.proposed_by
        return (
            (child, Kind(child.proposed_by, consulted, child.is_top1)) for child in self.children.values()
        )

    def rate_children(self, chance_of: Callable[[Kind, float], float]) -> None:
        probs = [(child, chance_of(kind, child.confidence)) for child, kind in self.proposals()]
        # At most one sibling can be right.
        total = max(1.0, sum(prob for _, prob in probs))
        for child, prob in probs:
            child.prob = self.prob * prob / total


class CandidateTree:
    def __init__(self, max_depth: int, vocab_size: int, end_token_ids: Collection[int]) -> None:
        self.root = Candidate(-1, None, 0)
        # Parents come before their children.
        self.nodes: list[Candidate] = []
        self.max_depth = max_depth
        self._vocab_size = vocab_size
        self._end_token_ids = end_token_ids

    def merge(self, draft: Draft, source: Source) -> None:
        """Adds a draft, trusting nothing in it. A node that cannot be verified goes with its subtree."""
        if not draft.is_well_formed():
            return
        best: dict[int, float] = {}
        for parent_number, confidence in zip(draft.parents, draft.confidences, strict=True):
            best[parent_number] = max(best.get(parent_number, 0.0), confidence)
        merged = {-1: self.root}
        for number, token in enumerate(draft.tokens):
            parent, confidence = merged.get(draft.parents[number]), draft.confidences[number]
            if parent is None or not self._can_follow(parent, token):
                continue
            if token not in parent.children:
                parent.children[token] = Candidate(token, parent, parent.depth + 1)
                self.nodes.append(parent.children[token])
            node = merged[number] = parent.children[token]
            if confidence:
                node.proposed_by |= source
                node.is_top1 &= confidence == best[draft.parents[number]]
                node.confidence = 1 - (1 - node.confidence) * (1 - confidence)

    def _can_follow(self, parent: Candidate, token: int) -> bool:
        ended = parent.token in self._end_token_ids
        return 0 <= token < self._vocab_size and parent.depth < self.max_depth and not ended

    def rate(self, chance_of: Callable[[Kind, float], float]) -> None:
        for parent in (self.root, *self.nodes):
            if parent.children:
                parent.rate_children(chance_of)

    def constrain(
        self, constraint: Constraint, chance_of: Callable[[Kind, float], float], floor: float, limit: int
    ) -> None:
        """Drops what a grammar forbids, adds what it forces, and rates the rest.

        Each node costs a mask, so only `limit` nodes with chances above `floor` are kept.
        """
        self.nodes = []
        stack: list[tuple[Candidate, Path]] = [(self.root, ())]
        while stack:
            node, path = stack.pop()
            # An end token needs no row: its parent's row chooses it.
            ended = node.token in self._end_token_ids
            mask = b"" if ended or len(self.nodes) >= limit else constraint.mask(path)
            if node.parent:
                if not mask:
                    del node.parent.children[node.token]
                    continue
                self.nodes.append(node)
            if (forced := only_token(mask)) is not None and node.depth < self.max_depth:
                child = node.children.get(forced) or Candidate(forced, node, node.depth + 1)
                child.proposed_by, child.is_top1, child.confidence = Source.GRAMMAR, True, 1.0
                node.children, child.prob = {forced: child}, node.prob
            else:
                node.children = {
                    token: one for token, one in node.children.items() if mask and allows(mask, token)
                }
                node.rate_children(chance_of)
                node.children = {token: one for token, one in node.children.items() if one.prob > floor}
            likeliest_last = sorted(node.children.values(), key=lambda child: child.prob)
            stack += [(child, (*path, child.token)) for child in likeliest_last]

    def visited_by(self, tokens: Sequence[int]) -> Iterator[tuple[Candidate, int]]:
        """Follows the true tokens. Yields each node that they reach, with the token that came after it."""
        node: Candidate | None = self.root
        for token in tokens:
            if node is None:
                return
            yield node, token
            node = node.children.get(token)


def to_draft(nodes: Sequence[Candidate]) -> Draft:
    """Takes nodes by falling chance. Depth first, so that the likeliest path needs no moving afterwards."""
    children: dict[Candidate | None, list[Candidate]] = {}
    for node in nodes:
        children.setdefault(node.parent if node.depth > 1 else None, []).append(node)
    draft = Draft()
    stack = [(node, -1, 1.0) for node in reversed(children.get(None, []))]
    while stack:
        node, parent, parent_chance = stack.pop()
        number = draft.add(node.token, parent, min(1.0, node.prob / parent_chance))
        stack += [(child, number, node.prob) for child in reversed(children.get(node, []))]
    return draft
