"""The interface between a verifier and any source of drafts, local or remote."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray

from foredraft_engine import _batch
from foredraft_engine.sampling import SequenceData
from foredraft_engine.step import slots_of

MAX_DRAFT_NODES = _batch.MAX_DRAFT_NODES


@dataclass(slots=True)
class Draft:
    """A tree of proposed tokens, parents before children. Parent -1 is the last committed token.

    A confidence is the estimated acceptance probability, given the parent's. Zero marks a node that
    is there only to carry its children.
    """

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.tokens)

    @classmethod
    def chain(cls, tokens: Sequence[int], confidences: Sequence[float]) -> Self:
        return cls(list(tokens), list(range(-1, len(tokens) - 1)), list(confidences))

    def add(self, token: int, parent: int, confidence: float) -> int:
        self.tokens.append(token)
        self.parents.append(parent)
        self.confidences.append(confidence)
        return len(self.tokens) - 1

    def is_well_formed(self) -> bool:
        return (
            len(self.tokens) == len(self.parents) == len(self.confidences) <= MAX_DRAFT_NODES
            and all(-1 <= parent < node for node, parent in enumerate(self.parents))
            and all(0 <= confidence <= 1 for confidence in self.confidences)
        )


class Drafts:
    """A batch's drafts in the one form that proposers write, the wire carries and the verifier reads.

    Draft `i` has the nodes from `offsets[i]` to `offsets[i + 1]`. A parent counts from its draft's start.
    """

    def __init__(
        self,
        tokens: NDArray[np.int32],
        parents: NDArray[np.int32],
        confidences: NDArray[np.float32],
        offsets: NDArray[np.int32],
    ) -> None:
        self.tokens, self.parents, self.confidences, self.offsets = tokens, parents, confidences, offsets
        self.arrays = tokens, parents, confidences, offsets

    @staticmethod
    def of(drafts: Iterable[Draft]) -> "Drafts":
        if isinstance(drafts, Drafts):
            return drafts
        kept = [one if len(one) == len(one.parents) == len(one.confidences) else Draft() for one in drafts]
        return Drafts(
            np.array([token for one in kept for token in one.tokens], np.int32),
            np.array([parent for one in kept for parent in one.parents], np.int32),
            np.array([confidence for one in kept for confidence in one.confidences], np.float32),
            np.array([*itertools.accumulate(map(len, kept), initial=0)], np.int32),
        )

    def __len__(self) -> int:
        return max(0, len(self.offsets) - 1)

    def __getitem__(self, at: int) -> Draft:
        nodes = slice(self.offsets[at], self.offsets[at + 1])
        return Draft(
            self.tokens[nodes].tolist(), self.parents[nodes].tolist(), self.confidences[nodes].tolist()
        )

    def __iter__(self) -> Iterator[Draft]:
        return map(self.__getitem__, range(len(self)))

    def count_filled(self) -> int:
        return int(np.count_nonzero(self.offsets[1:] > self.offsets[:-1]))


# Shared, so nothing may be added to it.
NO_HINT = Draft()


class HiddenStates(Protocol):
    """The target's hidden states of a request's tokens, for the duration of the call that they come with."""

    @property
    def count(self) -> int:
        """How many of the first tokens have one. While a request decodes, all but the last do."""

    def read(self, start: int, stop: int) -> torch.Tensor:
        """Returns bfloat16 `[token, width]`, on any device. A proposer reads each token once, in order."""


ReadHiddenStates = Callable[[Sequence[int]], torch.Tensor]


@dataclass(frozen=True, slots=True)
class StoredHiddenStates:
    """Hidden states in the target's cache. Preemption frees the blocks, so `count` can fall."""

    count: int
    blocks: Sequence[int]
    read_slots: ReadHiddenStates
    # `[place, part]` from the sequence's start, with -1 for those given back.
    window_blocks: Sequence[int] = ()

    def slots(self, start: int, stop: int) -> list[int]:
        assert 0 <= start <= stop <= self.count, "those tokens have no hidden states yet"
        return slots_of(self.blocks, start, stop)

    def read(self, start: int, stop: int) -> torch.Tensor:
        return self.read_slots(self.slots(start, stop))


def read_together(spans: Sequence[tuple[HiddenStates, int, int]]) -> torch.Tensor:
    """Concatenates `(states, start, stop)` spans of one device. Those in a cache take a single read."""
    stored = [(one, start, stop) for one, start, stop in spans if isinstance(one, StoredHiddenStates)]
    if len(stored) < len(spans):
        parts = [one.read(start, stop) for one, start, stop in spans]
        return torch.cat(parts) if len(parts) > 1 else parts[0]
    slots = [slot for one, start, stop in stored for slot in one.slots(start, stop)]
    return stored[0][0].read_slots(slots)


@dataclass(slots=True)
class DraftRequest:
    """Asks for a draft of what follows a sequence.

    Attributes:
        id: Names the request until it is released. Never reused.
        max_depth: The longest path wanted.
        drafter: The address of the drafter that the router chose, if any.
        hint: A chain that another proposer expects, with calibrated confidences.
        kv_source: The address of a drafter that may have more of the prefix, if any.
        hidden_states: Set if the verifier keeps hidden states for its drafter.
    """

    id: int
    seq_data: SequenceData
    max_depth: int = 0
    drafter: str = ""
    hint: Draft = field(default_factory=lambda: NO_HINT)
    kv_source: str = ""
    traceparent: str = ""
    hidden_states: HiddenStates | None = None


@dataclass(frozen=True, slots=True)
class DraftBudget:
    """What a proposer needs in order to decide how much work is worth doing.

    Attributes:
        seconds: How long drafting may take: about the time of a verifier's step.
        tokens_per_second: The tokens that the verifier loses for each second that it waits.
        min_accept_probs: The acceptance probability that the batch's first, second, ... draft token needs in
            order to be verified. Its length is the most draft tokens that are verified.
        top1_accept_probs: The observed acceptance rate of top-1 tokens, at evenly spaced confidences.
        runner_up_accept_probs: The same for the candidates of lower rank.
        hit_rate: How often one of the candidates after a token is accepted.
        background_prefill: Whether to finish a new request's prefill in the background, between drafts.
    """

    seconds: float
    tokens_per_second: float
    min_accept_probs: Sequence[float]
    top1_accept_probs: Sequence[float] = (0.0, 1.0)
    runner_up_accept_probs: Sequence[float] = (0.0, 1.0)
    hit_rate: float = 1.0
    background_prefill: bool = False

    @property
    def wants_nodes(self) -> bool:
        """Whether a drafter's token could be likely enough to be verified."""
        return any(threshold < self.hit_rate for threshold in self.min_accept_probs[:1])


class Proposer(Protocol):
    """A source of drafts. Whatever it returns can change the speed, never the text."""

    def prefetch(self, requests: Sequence[DraftRequest]) -> None:
        """Lets it read the prompts that the verifier is reading.

        Every step calls it, even with none, so that a proposer without its own thread can continue a prefill.
        """

    def propose(self, requests: Sequence[DraftRequest], draft_budget: DraftBudget) -> Iterable[Draft]:
        """Returns one draft for each request, empty where there is none."""

    def release(self, request_id: int) -> None:
        """Forgets a request. Unknown ids are fine."""
