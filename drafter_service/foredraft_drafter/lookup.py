"""Drafts by finding the latest tokens earlier in the request, or in earlier answers of its cache scope."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from foredraft_engine.proposer import Draft, DraftBudget, DraftRequest
from foredraft_engine.sampling import SequenceData

_MAX_MATCH = 64
# Only the latest occurrences are compared, so that repetitive text costs no more than any other.
_OCCURRENCES = 16
# A match of this length is taken to continue half of the time, until the verifier has calibrated it.
_EVEN_MATCH = 3
_REMEMBERED_TOKENS = 100_000

# A sequence, and the place in it after a match.
_Place = tuple[Sequence[int], int]
_AnswerKey = tuple[bytes, int, int, int]


@dataclass
class _Session:
    seq_data: SequenceData
    after_pair: dict[tuple[int, int], list[int]] = field(default_factory=dict)
    indexed: int = 2

    def occurrences(self) -> list[_Place]:
        tokens = self.seq_data.tokens
        for place in range(self.indexed, len(tokens)):
            self.after_pair.setdefault((tokens[place - 2], tokens[place - 1]), []).append(place)
        self.indexed = max(self.indexed, len(tokens))
        return [
            (tokens, place) for place in self.after_pair.get((tokens[-2], tokens[-1]), [])[-_OCCURRENCES:]
        ]


class _Answers:
    """Recent answers. The oldest leave first."""

    def __init__(self) -> None:
        self._answers: deque[tuple[bytes, list[int]]] = deque()
        self._after_triple: dict[_AnswerKey, list[_Place]] = {}
        self._tokens = 0

    @staticmethod
    def _keys(scope: bytes, answer: list[int]) -> Iterator[tuple[_AnswerKey, int]]:
        for place in range(3, len(answer)):
            yield (scope, answer[place - 3], answer[place - 2], answer[place - 1]), place

    def add(self, scope: bytes, answer: list[int]) -> None:
        if len(answer) <= 3:
            return
        for key, place in self._keys(scope, answer):
            self._after_triple.setdefault(key, []).append((answer, place))
        self._answers.append((scope, answer))
        self._tokens += len(answer)
        while self._tokens > _REMEMBERED_TOKENS:
            scope, answer = self._answers.popleft()
            self._tokens -= len(answer)
            for key, _ in self._keys(scope, answer):
                del self._after_triple[key][0]
                if not self._after_triple[key]:
                    del self._after_triple[key]

    def occurrences(self, seq_data: SequenceData) -> list[_Place]:
        first, second, third = seq_data.tokens[-3:]
        return self._after_triple.get((seq_data.cache_scope, first, second, third), [])[-_OCCURRENCES:]


def _match_length(tokens: Sequence[int], source: Sequence[int], place: int) -> int:
    limit = min(_MAX_MATCH, place, len(tokens))
    return next((back for back in range(limit) if tokens[-1 - back] != source[place - 1 - back]), limit)


class LookupProposer:
    works_ahead = False

    def __init__(self) -> None:
        self._sessions: dict[int, _Session] = {}
        self._answers = _Answers()

    def read_ahead(self, requests: Sequence[DraftRequest]) -> None:
        pass

    def propose(self, requests: Sequence[DraftRequest], draft_budget: DraftBudget) -> list[Draft]:
        return [self._draft(request) for request in requests]

    def release(self, request_id: int) -> None:
        if session := self._sessions.pop(request_id, None):
            seq_data = session.seq_data
            self._answers.add(seq_data.cache_scope, seq_data.tokens[seq_data.prompt_length :])

    def _draft(self, request: DraftRequest) -> Draft:
        tokens = request.seq_data.tokens
        session = self._sessions.setdefault(request.id, _Session(request.seq_data))
        if len(tokens) < 3:
            return Draft()
        places = self._answers.occurrences(request.seq_data) + session.occurrences()
        if not places:
            return Draft()
        # The longest match wins, then the most recent.
        length, winner = max((_match_length(tokens, *place), order) for order, place in enumerate(places))
        source, place = places[winner]
        following = list(source[place : place + request.max_depth])
        if source is tokens and following:
            # A match that runs into the present is a loop, and goes round again.
            following = (following * (request.max_depth // len(following) + 1))[: request.max_depth]
        matches = range(length, length + len(following))
        return Draft.chain(following, [match / (match + _EVEN_MATCH) for match in matches])
