"""Computes grammars' masks outside the step, so that a slow one holds up only its own request."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from foredraft_common.fair_executor import FairExecutor

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

_Result = TypeVar("_Result")


class MatcherState(NamedTuple):
    matcher: LLMatcher
    # Empty if the grammar allows no token.
    mask: bytes
    cpu_seconds: float = 0.0


@functools.cache
def _executor(threads: int | None) -> LLExecutor:
    # Imported late, because the step loop also runs where llguidance is not installed.
    from llguidance import LLExecutor

    return LLExecutor(threads)


def consume(matcher: LLMatcher, tokens: Iterable[int]) -> LLMatcher:
    # Copies of a matcher share a lock, and `consume_tokens` would wait for it while holding the GIL.
    for token in tokens:
        _executor(1).consume_token_par([(matcher, token)])
    return matcher


def advance_one(parent: LLMatcher, tokens: Sequence[int]) -> MatcherState:
    began, matcher = time.thread_time(), consume(parent.deep_copy(), tokens)
    mask = matcher.compute_bitmask()
    usable = not matcher.is_error() and mask.strip(b"\0")
    return MatcherState(matcher, mask if usable else b"", time.thread_time() - began)


def advance_many(jobs: Sequence[tuple[LLMatcher, Sequence[int]]], mask_bytes: int) -> list[MatcherState]:
    """On llguidance's own threads, which do not tell how long each mask took."""
    matchers = [consume(parent.deep_copy(), tokens) for parent, tokens in jobs]
    masks = np.empty((len(jobs), mask_bytes // 4), np.int32)
    rows = [(matcher, row) for row, matcher in enumerate(matchers)]
    _executor(None).unsafe_compute_mask_ptr(rows, masks.ctypes.data, mask_bytes, len(jobs))
    return [
        MatcherState(matcher, mask.tobytes() if allows_any and not matcher.is_error() else b"")
        for matcher, mask, allows_any in zip(matchers, masks, np.count_nonzero(masks, axis=1), strict=True)
    ]


class MaskThreads:
    """The step waits for all masks together for half its own length."""

    # A thread can need this long just to get the GIL.
    MIN_WAIT_SECONDS = 0.01

    def __init__(self, vocab_size: int) -> None:
        self.mask_bytes = -(-vocab_size // 32) * 4
        self._threads = FairExecutor("mask", threads=16, per_owner=2)
        self._slow_threads = FairExecutor("slow-mask", threads=4, background=True)
        self.start_step(0)

    def start_step(self, step_seconds: float) -> None:
        self._allowed = self._left = max(step_seconds / 2, self.MIN_WAIT_SECONDS)

    @property
    def has_time(self) -> bool:
        return self._left > 0

    def is_slow(self, state: MatcherState) -> bool:
        return state.cpu_seconds > self._allowed / 2

    def submit(self, tenant: str, work: Callable[[], _Result], *, slow: bool) -> futures.Future[_Result]:
        return (self._slow_threads if slow else self._threads).submit(tenant, work)

    def wait(self, *pending: futures.Future[Any]) -> None:
        if self.has_time:
            began = time.perf_counter()
            futures.wait(pending, self._left)
            self._left -= time.perf_counter() - began

    def wait_for_any(self, pending: Iterable[futures.Future[MatcherState]]) -> None:
        """For when the step has nothing else to do."""
        futures.wait(pending, self._allowed, futures.FIRST_COMPLETED)
