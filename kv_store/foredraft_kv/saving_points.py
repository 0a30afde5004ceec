"""Where a later prompt is likely to part from a sequence, so that a recurrent state is worth saving there.

In a prompt, states are saved between whole blocks. In an answer they are saved wherever a step ended,
with the block that is not whole yet: its *tail*.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from foredraft_kv import BLOCK_SIZE

# A state takes as much memory as thousands of tokens do, so it must spare a later prompt at least so many.
MIN_TOKENS_SPARED = 3 * BLOCK_SIZE
MAX_SAVES_IN_ANSWER = 2
_MAX_TURNS_SAVED = 3
# Room for a question after a document, and for the template's end. Each needs 16 times as many new tokens.
_QUESTION_TOKENS = (40, 96, 256)
_DOCUMENT_RATIO = 16
_ANCHORS_TRIED = 16


@dataclass(frozen=True)
class Anchors:
    """The tokens before which clients cut and edit a chat.

    Attributes:
        turns: They begin or end a message.
        openers: They begin reasoning or a tool call.
    """

    turns: frozenset[int] = frozenset()
    openers: frozenset[int] = frozenset()


NO_ANCHORS = Anchors()


def _positions(tokens: Sequence[int], wanted: frozenset[int], start: int, stop: int) -> Iterator[int]:
    return itertools.compress(itertools.count(start), map(wanted.__contains__, tokens[start:stop]))


def _whole_blocks(length: int) -> int:
    return length - length % BLOCK_SIZE


def lengths_to_save(
    tokens: Sequence[int], prompt_length: int, anchors: Anchors, hit: int, branch: int
) -> list[int]:
    """Rising, for a sequence that starts from a state at `hit`, and whose cached KV ended at `branch`."""
    chosen = [hit]

    def choose(length: int) -> None:
        length = _whole_blocks(length)
        if length > hit and not any(0 <= length - other < MIN_TOKENS_SPARED for other in chosen):
            chosen.append(length)

    choose(branch)
    # The end of the system prompt and tools, which may quote openers.
    choose(next(_positions(tokens, anchors.turns, MIN_TOKENS_SPARED, prompt_length), 0))
    for question in _QUESTION_TOKENS:
        if prompt_length - hit >= _DOCUMENT_RATIO * question:
            choose(prompt_length - question)
    before = len(chosen)
    for position in _positions(tokens, anchors.turns | anchors.openers, hit, len(tokens)):
        choose(position)
        del chosen[before:-_MAX_TURNS_SAVED]
    # For the request's other choices, a retry and a failover.
    choose(prompt_length - 1)
    return sorted(chosen[1:])


def tail_lengths(tokens: Sequence[int], anchors: Anchors, hit: int, branch: int) -> list[int]:
    """Falling: where an earlier answer may have left a state, past `hit`, if cached KV ends at `branch`."""
    anchored = [*_positions(tokens, anchors.turns | anchors.openers, hit, branch + 1)][-_ANCHORS_TRIED:]
    # An answer that was cut short has not computed its last token.
    lengths = {*range(branch, branch + BLOCK_SIZE), *anchored, *(at - 1 for at in anchored)}
    # The last token is always left out, because its logits are needed.
    return sorted((one for one in lengths if hit < one < len(tokens) and one % BLOCK_SIZE), reverse=True)
