"""N-gram lookup: finds the last tokens earlier in the sequence, or in outputs of the same cache scope."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from foredraft_engine.proposer import Draft, DraftBudget, DraftRequest
from foredraft_engine.sampling import SequenceData

_MAX_MATCH = 64
# Only the latest occurrences are compared, so that repetitive text costs no more than any other.
_MAX_OCCURRENCES = 16
# A match of this length is taken to continue half of the time, until the verifier has calibrated it.
_HALF_PROB_MATCH = 3
_HISTORY_TOKENS = 100_000

# A sequence, and the position in it after a match.
_Occurrence = tuple[Sequence[int], int]
_OutputKey = tuple[bytes, int, int, int]


@dataclass
class _Session:
    seq_data: SequenceData
    after_pair: dict[tuple[int, int], list[int]] = field(default_factory=dict)
    indexed: int = 2

    def occurrences(self) -> list[_Occurrence]:
        tokens = self.seq_data.tokens
        for position in range(self.indexed, len(tokens)):
            self.after_pair.setdefault((tokens[position - 2], tokens[position - 1]), []).append(position)
        self.indexed = max(self.indexed, len(tokens))
        return [
            (tokens, position)
            for position in self.after_pair.get((tokens[-2], tokens[-1]), [])[-_MAX_OCCURRENCES:]
        ]


class _OutputHistory:
    """Recent outputs, indexed by trigram. The oldest are evicted first."""

    def __init__(self) -> None:
        self._outputs: deque[tuple[bytes, list[int]]] = deque()
        self._after_triple: dict[_OutputKey, list[_Occurrence]] = {}
        self._tokens = 0

    @staticmethod
    def _keys(scope: bytes, output: list[int]) -> Iterator[tuple[_OutputKey, int]]:
        for position in range(3, len(output)):
            yield (scope, output[position - 3], output[position - 2], output[position - 1]), position

    def add(self, scope: bytes, output: list[int]) -> None:
        if len(output) <= 3:
            return
        for key, position in self._keys(scope, output):
            self._after_triple.setdefault(key, []).append((output, position))
        self._outputs.append((scope, output))
        self._tokens += len(output)
        while self._tokens > _HISTORY_TOKENS:
            scope, output = self._outputs.popleft()
            self._tokens -= len(output)
            for key, _ in self._keys(scope, output):
                del self._after_triple[key][0]
                if not self._after_triple[key]:
                    del self._after_triple[key]

    def occurrences(self, seq_data: SequenceData) -> list[_Occurrence]:
        first, second, third = seq_data.tokens[-3:]
        return self._after_triple.get((seq_data.cache_scope, first, second, third), [])[-_MAX_OCCURRENCES:]


def _match_length(tokens: Sequence[int], source: Sequence[int], position: int) -> int:
    limit = min(_MAX_MATCH, position, len(tokens))
    return next((back for back in range(limit) if tokens[-1 - back] != source[position - 1 - back]), limit)


class LookupProposer:
    drafts_ahead = False

    def __init__(self) -> None:
        self._sessions: dict[int, _Session] = {}
        self._outputs = _OutputHistory()

    def prefetch(self, requests: Sequence[DraftRequest]) -> None:
        pass

    def propose(self, requests: Sequence[DraftRequest], draft_budget: DraftBudget) -> list[Draft]:
        return [self._draft(request) for request in requests]

    def release(self, request_id: int) -> None:
        if session := self._sessions.pop(request_id, None):
            seq_data = session.seq_data
            self._outputs.add(seq_data.cache_scope, seq_data.tokens[seq_data.prompt_length :])

    def _draft(self, request: DraftRequest) -> Draft:
        tokens = request.seq_data.tokens
        session = self._sessions.setdefault(request.id, _Session(request.seq_data))
        if len(tokens) < 3:
            return Draft()
        occurrences = self._outputs.occurrences(request.seq_data) + session.occurrences()
        if not occurrences:
            return Draft()
        # The longest match wins, then the most recent.
        length, winner = max(
            (_match_length(tokens, *position), order) for order, position in enumerate(occurrences)
        )
        source, position = occurrences[winner]
        following = list(source[position : position + request.max_depth])
        if source is tokens and following:
            # A match that reaches the end of the sequence is a repetition, so it is continued.
            following = (following * (request.max_depth // len(following) + 1))[: request.max_depth]
        matches = range(length, length + len(following))
        return Draft.chain(following, [match / (match + _HALF_PROB_MATCH) for match in matches])
