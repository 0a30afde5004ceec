"""A request's place in its grammar, and the tokens allowed after any draft of what follows."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import TYPE_CHECKING, NamedTuple

from foredraft.errors import InvalidRequestError, grammar_error
from foredraft_common.fair_executor import FairExecutor
from foredraft_engine.sampling import SequenceData

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

# Uncommitted tokens after the sequence.
Path = tuple[int, ...]


class _State(NamedTuple):
    matcher: LLMatcher
    mask: bytes
    cpu_seconds: float


@functools.cache
def _executor() -> LLExecutor:
    # Imported late, because the step loop also runs where llguidance is not installed.
    from llguidance import LLExecutor

    return LLExecutor(1)


def _consume(matcher: LLMatcher, tokens: Iterable[int]) -> None:
    # Copies of a matcher share a lock, and `consume_tokens` would wait for it while holding the GIL.
    for token in tokens:
        _executor().consume_token_par([(matcher, token)])


def _advance(parent: LLMatcher, tokens: Path) -> _State:
    began, matcher = time.thread_time(), parent.deep_copy()
    _consume(matcher, tokens)
    mask = matcher.compute_bitmask()
    usable = not matcher.is_error() and mask.strip(b"\0")
    return _State(matcher, mask if usable else b"", time.thread_time() - began)


class MaskThreads:
    """Computes masks outside the step, which waits for all of them together for half its own length."""

    # A thread can need this long just to get the GIL.
    MIN_WAIT_SECONDS = 0.01

    def __init__(self) -> None:
        self._threads = FairExecutor("mask", threads=16, per_owner=2)
        self._slow_threads = FairExecutor("slow-mask", threads=4, background=True)
        self.start_step(0)

    def start_step(self, step_seconds: float) -> None:
        self._allowed = self._left = max(step_seconds / 2, self.MIN_WAIT_SECONDS)

    @property
    def has_time(self) -> bool:
        return self._left > 0

    def is_slow(self, state: _State) -> bool:
        return state.cpu_seconds > self._allowed / 2

    def submit(self, tenant: str, work: Callable[[], _State], *, slow: bool) -> futures.Future[_State]:
        return (self._slow_threads if slow else self._threads).submit(tenant, work)

    def wait(self, state: futures.Future[_State]) -> None:
        if self.has_time and not state.done():
            began = time.perf_counter()
            futures.wait([state], self._left)
            self._left -= time.perf_counter() - began

    def wait_for_any(self, constraints: Iterable[Constraint]) -> None:
        """For when the step has nothing else to do."""
        futures.wait([one.advance() for one in constraints], self._allowed, futures.FIRST_COMPLETED)


class Constraint:
    """It follows the sequence, so only committed tokens advance it.

    Each path gets a copy of its parent's matcher. Rolling one matcher back would be cheaper, but llguidance
    can then answer with the mask of the branch that it left.
    """

    def __init__(
        self, matcher: LLMatcher, seq_data: SequenceData, threads: MaskThreads, tenant: str = ""
    ) -> None:
        """It computes the first mask on the caller's thread."""
        _consume(matcher, seq_data.tokens[seq_data.prompt_length :])
        if matcher.is_error():
            raise InvalidRequestError("resume holds tokens that the output format forbids", field="resume")
        self._seq_data = seq_data
        self._threads = threads
        self._tenant = tenant
        self._committed = len(seq_data.tokens)
        self._states: dict[Path, futures.Future[_State]] = {(): futures.Future()}
        self._states[()].set_result(_advance(matcher, ()))
        # After a slow mask, the step waits for no other, and the request gets no drafts.
        self._slow = False
        self.check()

    @property
    def is_ready(self) -> bool:
        """Whether the next token can be chosen now."""
        state = self.advance()
        return state.done() and bool(state.result().mask)

    def advance(self) -> futures.Future[_State]:
        """Starts on the mask after the committed tokens, unless that has been done."""
        tokens = self._seq_data.tokens
        if len(tokens) > self._committed:
            state = self._state(tuple(tokens[self._committed :]))
            self.cancel(keep=state)
            self._states, self._committed = {(): state}, len(tokens)
        return self._states[()]

    def cancel(self, keep: futures.Future[_State] | None = None) -> None:
        for state in self._states.values():
            if state is not keep:
                state.cancel()

    def check(self) -> None:
        """Raises if there is no next token, because the grammar is too costly or leads nowhere."""
        if (state := self._await(self.advance())) and not state.mask:
            raise grammar_error(state.matcher.get_error() or "it allows no token here", None)

    def mask(self, path: Path) -> bytes:
        """The tokens allowed after a path of allowed tokens. Empty if that cannot be worked out in time."""
        self.advance()
        if path not in self._states and (self._slow or not self._threads.has_time):
            return b""
        state = self._await(self._state(path))
        return state.mask if state else b""

    def _await(self, state: futures.Future[_State]) -> _State | None:
        if not self._slow:
            self._threads.wait(state)
        if not state.done():
            return None
        self._slow = self._threads.is_slow(state.result())
        return state.result()

    def _state(self, path: Path) -> futures.Future[_State]:
        if path not in self._states:
            known = len(path) - 1
            while known and not (path[:known] in self._states and self._states[path[:known]].done()):
                known -= 1
            work = functools.partial(_advance, self._states[path[:known]].result().matcher, path[known:])
            self._states[path] = self._threads.submit(self._tenant, work, slow=self._slow)
        return self._states[path]
