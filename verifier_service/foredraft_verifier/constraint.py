"""A request's place in its grammar, and the tokens allowed after any draft of what follows."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING

from foredraft.errors import InvalidRequestError, grammar_error
from foredraft_engine import _batch
from foredraft_engine.sampling import SequenceData
from foredraft_verifier.masks import MaskThreads, MatcherState, advance_many, advance_one, consume

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Uncommitted tokens after the sequence.
Path = tuple[int, ...]
# After a batch of masks was late, its requests' next masks are computed apart, which shows the slow one.
_MASKS_APART = 32


class Constraint:
    """It follows the sequence, so only committed tokens advance it.

    Each path gets a copy of its parent's matcher. Rolling one matcher back would be cheaper, but llguidance
    can then answer with the mask of the branch that it left.
    """

    def __init__(
        self, matcher: LLMatcher, seq_data: SequenceData, threads: MaskThreads, tenant: str = ""
    ) -> None:
        """It computes the first mask on the caller's thread."""
        if consume(matcher, seq_data.tokens[seq_data.prompt_length :]).is_error():
            raise InvalidRequestError("resume holds tokens that the output format forbids", field="resume")
        self._seq_data = seq_data
        self._threads = threads
        self._tenant = tenant
        self._committed = len(seq_data.tokens)
        # Paths start from the first `_committed` tokens. The empty one is in one of the two.
        self._states: dict[Path, MatcherState] = {(): advance_one(matcher, ())}
        self._pending: dict[Path, Future[MatcherState]] = {}
        # After a slow mask, the step waits for no other, and the request gets no drafts.
        self._slow = False
        self._masks_apart = 0
        self.check()

    @property
    def is_ready(self) -> bool:
        """Whether the next token can be chosen now."""
        self.advance()
        return bool((state := self._finished(())) and state.mask)

    @property
    def pending(self) -> Collection[Future[MatcherState]]:
        return self._pending.values()

    def advance(self) -> None:
        """Starts on the mask after the committed tokens, unless that has been done."""
        if len(self._seq_data.tokens) == self._committed:
            return
        path = self._new_tokens()
        self._start(path)
        state, pending = self._states.get(path), self._pending.pop(path, None)
        self.cancel()
        self._states, self._pending = {(): state} if state else {}, {(): pending} if pending else {}
        self._committed += len(path)

    def cancel(self) -> None:
        for state in self._pending.values():
            state.cancel()

    def check(self) -> None:
        """Raises if there is no next token, because the grammar is too costly or leads nowhere."""
        self.advance()
        if (state := self._await(())) and not state.mask:
            raise grammar_error(state.matcher.get_error() or "it allows no token here", None)

    def mask(self, path: Path) -> bytes:
        """The tokens allowed after a path of allowed tokens. Empty if that cannot be worked out in time."""
        self.advance()
        if state := self._states.get(path):
            return state.mask
        if not self._slow and self._threads.has_time and self._finished(()):
            self._start(path)
        return state.mask if (state := self._await(path)) else b""

    @staticmethod
    def advance_all(constraints: Collection[Constraint]) -> None:
        """Like `advance` for each, but quicker."""
        Constraint._fill([(one, one._new_tokens()) for one in constraints])
        for constraint in constraints:
            constraint.advance()

    @staticmethod
    def explore(drafts: Mapping[Constraint, Mapping[Path, Sequence[int]]], max_depth: int) -> None:
        """Computes the masks that drafts will need, a level at a time. A draft lists each path's children."""
        level: list[tuple[Constraint, Path]] = [(constraint, ()) for constraint in drafts]
        for _ in range(max_depth):
            level = [
                (one, (*path, token))
                for one, path in level
                for token in one._possible_after(path, drafts[one].get(path, ()))
            ]
            if not level:
                return
            Constraint._fill(level)

    @staticmethod
    def _fill(wanted: Iterable[tuple[Constraint, Path]]) -> None:
        """Computes each tenant's masks in one batch. Those of a late batch are left to be computed apart."""
        groups: dict[str, list[tuple[Constraint, Path]]] = {}
        for one, path in wanted:
            is_new = path not in one._states and path not in one._pending
            if is_new and not (one._slow or one._masks_apart) and one._threads.has_time:
                groups.setdefault(one._tenant, []).append((one, path))
        batches = {}
        for tenant, group in groups.items():
            threads = group[0][0]._threads
            work = functools.partial(
                advance_many, [one._job(path) for one, path in group], threads.mask_bytes
            )
            batches[threads.submit(tenant, work, slow=False)] = group
        if batches:
            threads.wait(*batches)
        for batch, group in batches.items():
            if batch.cancel() or not batch.done():
                for one, _ in group:
                    one._masks_apart = _MASKS_APART
                continue
            for (one, path), state in zip(group, batch.result(), strict=True):
                one._states[path] = state

    def _possible_after(self, path: Path, guesses: Sequence[int]) -> list[int]:
        if not (state := self._states.get(path)):
            return []
        ends = self._seq_data.params.end_token_ids
        return [token for token in _batch.possible_tokens(state.mask, guesses) if token not in ends]

    def _new_tokens(self) -> Path:
        return tuple(self._seq_data.tokens[self._committed :])

    def _job(self, path: Path) -> tuple[LLMatcher, Path]:
        known = len(path) - 1
        while known and path[:known] not in self._states:
            known -= 1
        return self._states[path[:known]].matcher, path[known:]

    def _start(self, path: Path) -> None:
        if path not in self._states and path not in self._pending:
            self._masks_apart = max(0, self._masks_apart - 1)
            work = functools.partial(advance_one, *self._job(path))
            self._pending[path] = self._threads.submit(self._tenant, work, slow=self._slow)

    def _await(self, path: Path) -> MatcherState | None:
        if path in self._pending and not self._slow:
            self._threads.wait(self._pending[path])
        return self._finished(path)

    def _finished(self, path: Path) -> MatcherState | None:
        if path in self._pending and self._pending[path].done():
            self._states[path] = state = self._pending.pop(path).result()
            self._slow = self._threads.is_slow(state)
        return self._states.get(path)
