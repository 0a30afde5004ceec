"""Decides which tokens each step computes. It sees integers only."""

import time
from collections import Counter, deque
from collections.abc import Callable, Container

from foredraft_kv import BLOCK_SIZE, blocks_for
from foredraft_kv.keys import root_key
from foredraft_kv.pool import BlockPool
from foredraft_kv.table import BlockTable
from foredraft_verifier.metrics import VerifierMetrics
from foredraft_verifier.request import Request


class Scheduler:
    """Interactive before batch, then first come, first served. When blocks run out, the last gives way."""

    def __init__(
        self,
        pool: BlockPool,
        fingerprint: str,
        step_tokens: int,
        max_running: int,
        metrics: VerifierMetrics,
        copy_block: Callable[[int, int], None],
    ) -> None:
        self._metrics = metrics
        self._copy_block = copy_block
        self.pool = pool
        self.step_tokens = step_tokens
        self.preemptions = 0
        self.running: list[Request] = []
        self._waiting: deque[Request] = deque()
        self._fingerprint = fingerprint
        self._max_running = min(max_running, step_tokens)

    def __len__(self) -> int:
        return len(self.running) + len(self._waiting)

    def __contains__(self, request: Request) -> bool:
        return request in self.running or request in self._waiting

    @property
    def queued(self) -> int:
        return len(self._waiting)

    @property
    def backlog(self) -> int:
        """The tokens that await computation. Any thread may ask."""
        return sum(request.pending for request in (*self.running.copy(), *self._waiting.copy()))

    def add(self, request: Request) -> None:
        """The request, at its longest, must fit the pool."""
        request.table = BlockTable(self.pool, root_key(self._fingerprint, request.transcript.cache_scope))
        self._waiting.append(request)

    def remove(self, request: Request) -> None:
        for group in (self.running, self._waiting):
            if request in group:
                group.remove(request)
                request.table.offer()
                request.table.shrink(0)

    def publish_all(self, request: Request) -> int:
        """Shares even the last block of a request that will be removed. Returns the tokens covered."""
        request.table.publish_tail(request.transcript.tokens, request.computed)
        # One that still waits for its turn has the blocks that it came with.
        return request.computed or request.computed_before

    def would_preempt(self) -> bool:
        """Whether the next plan must take blocks from a running request."""
        lacking = (blocks_for(len(one.transcript.tokens)) - len(one.table.blocks) for one in self.running)
        return sum(max(0, count) for count in lacking) > self.pool.available

    def plan(self, busy: Container[Request] = ()) -> dict[Request, int]:
        """Returns how many pending tokens of each running request to compute. Their slots are reserved.

        The `busy` ones get none. There may be such only if the plan would not preempt.
        """
        for request in self.running:
            while request in self.running and not request.table.reserve(len(request.transcript.tokens)):
                self._preempt_youngest()
        while (newcomer := self._next_in_line()) and self._has_budget_for(newcomer):
            if not self._admit(newcomer):
                last = self.running[-1] if self.running else newcomer
                if newcomer.batch or not last.batch or last in busy:
                    break
                self._preempt_youngest()

        # Every request gets one row, so that a long prefill stops nobody's decoding.
        ready = [request for request in self.running if request not in busy]
        spare = self.step_tokens - len(ready)
        rows = {}
        for request in ready:
            rows[request] = 1 + min(request.pending - 1, spare)
            spare -= rows[request] - 1
        return rows

    def reserve_draft(self, request: Request, rows: int) -> int:
        """Reserves slots for up to `rows` draft tokens, and returns how many. Drafts never preempt."""
        length = len(request.transcript.tokens)
        rows = min(rows, request.table.reachable_slots - length)
        request.table.reserve(length + rows)
        return rows

    def commit(self, request: Request, computed: int) -> None:
        """Records that `computed` more committed tokens are stored, and frees what rejected drafts held."""
        prompt_left = request.transcript.prompt_length - request.computed
        request.computed += computed
        request.table.publish(request.transcript.tokens, request.computed)
        # An answer's blocks are offered when it ends, so that copying them never competes with it.
        if prompt_left > 0:
            self._metrics.prefill_tokens.inc(min(computed, prompt_left))
            request.table.offer()
        request.table.shrink(len(request.transcript.tokens))

    def _preempt_youngest(self) -> None:
        request = self.running.pop()
        request.table.shrink(0)
        request.computed_before = max(request.computed_before, request.computed)
        request.computed, request.interruption = 0, "preemption"
        self._waiting.appendleft(request)
        self.preemptions += 1
        self._metrics.preemptions.inc()

    def _next_in_line(self) -> Request | None:
        # A batch that is full of interactive requests has no place to give.
        if not self._waiting or (len(self.running) >= self._max_running and not self.running[-1].batch):
            return None
        # One call's choices take half of the places at most, so that they cannot shut others out.
        places = Counter(request.call_id for request in self.running if request.call_id)
        allowed = (one for one in self._waiting if 2 * places[one.call_id] < self._max_running)
        return min(allowed, key=lambda one: one.batch, default=None)

    def _has_budget_for(self, request: Request) -> bool:
        return sum(one.pending for one in self.running if one.batch <= request.batch) < self.step_tokens

    def _admit(self, request: Request) -> bool:
        if len(self.running) >= self._max_running:
            return False
        tokens = request.transcript.tokens
        cached = request.table.adopt_prefix(tokens)
        # A spare block for each running request keeps the newcomer from being evicted at once.
        if request.table.reachable_slots - len(self.running) * BLOCK_SIZE < len(tokens):
            request.table.shrink(0)
            return False
        if request.interruption == "handover" and request.table.adopt_tail(
            tokens, request.computed_before, self._copy_block
        ):
            cached = request.computed_before
        request.table.reserve(len(tokens))
        request.computed = cached
        self._metrics.recomputed_tokens.labels(request.interruption).inc(
            max(0, request.computed_before - cached)
        )
        if request.cached_tokens is None:
            self._metrics.queue_seconds.observe(time.monotonic() - request.queued_at)
            request.cached_tokens = min(cached, request.transcript.prompt_length)
        self._waiting.remove(request)
        self.running.append(request)
        self.running.sort(key=lambda one: one.batch)
        return True
