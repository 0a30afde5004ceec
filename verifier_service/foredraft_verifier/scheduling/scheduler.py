"""Decides which tokens each step computes. It sees integers only."""

import bisect
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Container, Sequence
from typing import TYPE_CHECKING

from foredraft_engine import _batch
from foredraft_engine.block_tables import native_tables
from foredraft_engine.kv_budget import INTERVAL, KvBudget
from foredraft_kv import blocks_for
from foredraft_kv.cache_groups import StateGroup, blocks_needed
from foredraft_kv.keys import root_key
from foredraft_kv.pool import BlockPool
from foredraft_kv.table import BlockTable
from foredraft_verifier.scheduling.adapter_slots import AdapterSlots
from foredraft_verifier.scheduling.request import Request
from foredraft_verifier.scheduling.tenant_shares import TenantShares, share_rows

if TYPE_CHECKING:
    from foredraft_verifier.metrics import VerifierMetrics


# Each scored row needs logits, which take far more memory than its other activations.
_MAX_SCORED_ROWS = 256
_NO_LIMIT = 2**31 - 1


class Scheduler:
    """Interactive before batch, then the tenant with the least, then first come, first served.

    When slots or blocks run out, the last in that order is preempted. A request with an adapter joins that
    order once the adapter has a slot.

    A running request holds full blocks for all its tokens, and window blocks for one window. The window
    blocks for a longer chunk of its prompt are borrowed for one step, from what the others leave. So are
    the blocks into which a step saves recurrent states.

    Under a KV budget no step takes a request past `slot_limit`, and one that has reached it is compacted
    before its next step. So compactions fall at the same token counts however the tokens were computed.
    """

    def __init__(
        self,
        pool: BlockPool,
        fingerprint: str,
        step_tokens: int,
        max_running: int,
        metrics: "VerifierMetrics",
        copy_block: Callable[[int, int], None],
        budget: KvBudget | None,
        compact: Callable[[Sequence[int], int], None],
        adapter_slots: AdapterSlots,
        max_outputs: int | None = None,
    ) -> None:
        self.adapter_slots = adapter_slots
        self._max_outputs = max_outputs or sys.maxsize
        self._tenants: Counter[str] = Counter()
        self._metrics = metrics
        self._copy_block = copy_block
        self._compact_slots = compact
        self.slot_limit = budget.limit if budget else _NO_LIMIT
        self.pool = pool
        self._has_state = isinstance(pool.groups[-1], StateGroup)
        self._blocks_per_place = sum(
            group.parts for group in pool.groups if not isinstance(group, StateGroup)
        )
        self.step_tokens = step_tokens
        # How many rows prompts may fill a step to. The verifier lowers it while tenants share it.
        self.prefill_tokens = step_tokens
        self.preemptions = 0
        self.running: list[Request] = []
        # Those of them that had several pending tokens at the latest plan.
        self.prefilling: list[Request] = []
        self._waiting: deque[Request] = deque()
        self._fingerprint = fingerprint
        self._max_running = min(max_running, step_tokens)

    def __len__(self) -> int:
        return len(self.running) + self.queued

    def __contains__(self, request: Request) -> bool:
        return request in self.running or request in self._waiting or request in self.adapter_slots.waiting

    @property
    def queued(self) -> int:
        return len(self._waiting) + len(self.adapter_slots.waiting)

    @property
    def backlog(self) -> int:
        """The tokens that await computation. Any thread may ask."""
        requests = (*self.running.copy(), *self._waiting.copy(), *self.adapter_slots.waiting.copy())
        return sum(request.pending for request in requests)

    def add(self, request: Request) -> None:
        """The request, at its longest, must fit the pool."""
        root = root_key(self._fingerprint, request.seq_data.cache_scope)
        request.table = BlockTable(self.pool, root, request.seq_data.prompt_length, request.anchors)
        request.tables = native_tables(request.table)
        if self._has_state:
            request.anchor_tokens = list(request.anchors.openers)
        if request.adapter:
            self.adapter_slots.add(request)
        else:
            self._waiting.append(request)
        self._tenants[request.tenant] += 1

    def remove(self, request: Request) -> None:
        if request.adapter:
            self.adapter_slots.release(request)
        for group in (self.running, self._waiting, self.adapter_slots.waiting):
            if request in group:
                group.remove(request)
                self._tenants -= Counter([request.tenant])
                self.publish(request)
                if state := request.table.state:
                    state.cache_last(request.seq_data.tokens, request.computed)
                request.table.offload(ended=True)
                request.table.shrink(0)

    def publish_all(self, request: Request) -> int:
        """Shares even the last block of a request that will be removed. Returns the tokens computed."""
        self.publish(request)
        if request.computed < self.slot_limit:
            request.table.cache_partial_block(request.seq_data.tokens, request.computed)
        # One that still waits for its turn has the blocks that it came with.
        return request.computed or request.computed_before

    def blocks_wanted(self, request: Request) -> int:
        """Those that it holds between two steps, if it is running. Any thread may ask."""
        return blocks_needed(self.pool.groups, request.slots_wanted(self.slot_limit))

    def _blocks_lacking(self, request: Request) -> int:
        if request.stored == self.slot_limit:
            return request.table.shared
        return request.table.lacking(request.slots_wanted(self.slot_limit), step_end=0)

    def plan(self) -> dict[Request, int]:
        """Returns how many pending tokens of each running request to compute. Their slots are reserved.

        Those that wait for a grammar's mask get none.
        """
        # Only here is no step under way that could be using a slot.
        if self.adapter_slots.changed:
            for request in self.adapter_slots.assign(self._withdraw):
                bisect.insort(self._waiting, request, key=lambda one: one.queued_at)
        short_of_room, self.prefilling = _batch.survey(self.running, self.slot_limit)
        for request in short_of_room:
            # All windows move first, since what they give back may save a preemption.
            if request.table.window:
                self.publish(request)
        for request in short_of_room:
            while request in self.running and not self._make_room(request):
                self._preempt(self._last_in_order(self._shares()))
        self._admit_waiting()

        # Every request gets one row, so that a long prefill stops nobody's decoding.
        rows = {one: 1 for one in self.running if not one.constraint or one.constraint.is_ready}
        wanted = {
            one: more for one in self.prefilling if one in rows and (more := self._rows_wanted(one) - 1)
        }
        if not wanted:
            return rows
        scoring = {request: more for request, more in wanted.items() if request.is_scoring}
        wanted |= share_rows(scoring, max(0, min(_MAX_SCORED_ROWS, self._max_outputs - len(rows))))
        spare = min(
            self.step_tokens - len(rows), max(self.prefill_tokens - len(rows), self.prefill_tokens // 2)
        )
        for request, more in share_rows(wanted, spare).items():
            rows[request] += more
            if request.table.window:
                rows[request] = request.table.extend(request.stored + rows[request]) - request.stored
            elif state := request.table.state:
                start = request.computed
                state.plan_saves(request.seq_data.tokens, start, start + rows[request], self._spare_blocks)
        return rows

    def reserve_draft(self, request: Request, slots: int) -> None:
        """Reserves as many of the slots as it can. Drafts never preempt."""
        request.table.extend(slots)

    def commit(self, acceptance: "_batch.Acceptance[Request]") -> None:
        """After a step: shares new prompt blocks and states, and frees rejected drafts' blocks if need be."""
        for request in (*self.prefilling, *acceptance.saving) if self._has_state else ():
            if state := request.table.state:
                state.settle(request.seq_data.tokens, request.computed, self._copy_block, self._spare_blocks)
        for request in self.prefilling:
            self.publish(request)
            # An answer's blocks are offered when it ends, so that copying them never competes with it.
            request.table.offload()
        if self._waiting or 2 * self.pool.used > self.pool.size:
            for request in acceptance.oversized:
                request.table.shrink(request.slots_wanted(self.slot_limit))

    def publish(self, request: Request) -> None:
        """Shares its whole blocks, and moves its window."""
        if not request.table.is_empty and not request.evicted:
            # The last token before the first compaction is always computed, so nobody could use its block.
            request.table.publish(request.seq_data.tokens, min(request.computed, self.slot_limit - 1))

    @property
    def _spare_blocks(self) -> int:
        """With so many free, no running request is preempted at the next step."""
        return len(self.running) * self._blocks_per_place

    def _rows_wanted(self, request: Request) -> int:
        return request.table.longest_step_end(request.slots_wanted(self.slot_limit)) - request.stored

    def _make_room(self, request: Request) -> bool:
        if request.stored == self.slot_limit and not self._compact(request):
            return False
        return request.table.reserve(request.slots_wanted(self.slot_limit), step_end=0)

    def _compact(self, request: Request) -> bool:
        """It needs a free block for each that it shares with another request, so alone it never fails."""
        table, kept = request.table, self.slot_limit - INTERVAL
        self.publish(request)
        table.offload()
        if not table.make_private(kept, self._copy_block):
            return False
        self._compact_slots(table.blocks, request.computed)
        table.shrink(kept)
        if not request.evicted:
            # The prefix's start was released first, and without it the rest is of no use.
            table.refresh_prefix()
        request.evicted += INTERVAL
        self._metrics.compactions.inc()
        return True

    def _preempt(self, request: Request) -> None:
        self.running.remove(request)
        if request in self.prefilling:
            self.prefilling.remove(request)
        self.publish(request)
        if state := request.table.state:
            state.cache_last(request.seq_data.tokens, request.computed, always=True)
        request.table.shrink(0)
        request.computed_before = max(request.computed_before, request.computed)
        request.computed, request.evicted, request.interruption = 0, 0, "preemption"
        self._waiting.appendleft(request)
        self.preemptions += 1
        self._metrics.preemptions.inc()

    def _withdraw(self, request: Request) -> None:
        if request in self.running:
            self._preempt(request)
        self._waiting.remove(request)

    def _shares(self) -> TenantShares:
        return TenantShares(self.running, self._max_running, self.pool.size, self.blocks_wanted)

    def _last_in_order(self, shares: TenantShares) -> Request:
        return max(reversed(self.running), key=lambda one: (one.low_priority, shares.of(one)))

    def _admit_waiting(self) -> None:
        # The tenants whose next request must wait, and whether one of those waits for room.
        passed: set[str] = set()
        short_of_room = False
        while self._waiting and self._may_have_slot():
            shares = self._shares()
            if not (newcomer := self._next_in_line(shares, passed)):
                return
            # Room that comes free is kept for that one, but an idle tenant may start a modest request.
            jumps_queue = short_of_room and (
                newcomer.low_priority
                or shares.of(newcomer) > 0
                or shares.of(newcomer, 1) > 1 / len(self._tenants)
            )
            if jumps_queue or not self._has_budget_for(newcomer) or self._awaits_state(newcomer):
                passed.add(newcomer.tenant)
            elif not self._admit(newcomer):
                last = self._last_in_order(shares) if self.running else newcomer
                fairer = shares.of(last, -1) >= shares.of(newcomer, 1)
                if fairer if last.low_priority == newcomer.low_priority else last.low_priority:
                    self._preempt(last)
                else:
                    passed.add(newcomer.tenant)
                    short_of_room = True

    def _may_have_slot(self) -> bool:
        return (
            len(self.running) < self._max_running or self.running[-1].low_priority or len(self._tenants) > 1
        )

    def _next_in_line(self, shares: TenantShares, passed: Container[str]) -> Request | None:
        # One request's sequences take half of the batch slots at most, so that they cannot shut others out.
        running_ids = [request.request_id for request in self.running]
        first: dict[tuple[bool, str], Request] = {}
        for one in self._waiting:
            if one.tenant in passed or (one.low_priority, one.tenant) in first:
                continue
            if not one.request_id or 2 * running_ids.count(one.request_id) < self._max_running:
                first[one.low_priority, one.tenant] = one
        if len(first) < 2:
            return next(iter(first.values()), None)
        return min(first.values(), key=lambda one: (one.low_priority, shares.of(one)))

    def _has_budget_for(self, request: Request) -> bool:
        def ahead(requests: list[Request]) -> list[Request]:
            low_priority, tenant = request.low_priority, request.tenant
            return [
                one
                for one in requests
                if one.low_priority < low_priority
                or (one.low_priority == low_priority and one.tenant == tenant)
            ]

        prefill_rows = sum(self._rows_wanted(one) - 1 for one in ahead(self.prefilling))
        return (
            len(ahead(self.running)) + prefill_rows < self.step_tokens and prefill_rows < self.prefill_tokens
        )

    def _awaits_state(self, request: Request) -> bool:
        """Blocks alone give no hit, so choices and other requests with one prefix wait for its state."""
        if not self._has_state:
            return False
        tokens = request.seq_data.tokens[: request.reusable + 1]
        return any(
            one.table.state and one.table.state.will_save_for(tokens, request.table.keys, one.seq_data.tokens)
            for one in self.prefilling
            if one.low_priority <= request.low_priority
        )

    def _blocks_ahead(self, request: Request) -> int:
        """The blocks that a request will take by the time that it is full and shares none."""
        shared = 0 if request.evicted else request.table.shared
        return blocks_for(self.slot_limit) - len(request.table.blocks) + shared

    def _has_blocks_for(self, request: Request) -> bool:
        def outgrows(one: Request) -> bool:
            return len(one.seq_data.tokens) > self.slot_limit

        spare = self._spare_blocks
        if self.slot_limit != _NO_LIMIT:
            spare += sum(self._blocks_ahead(one) - 1 for one in self.running if outgrows(one))
        own = self._blocks_ahead(request) if outgrows(request) else self._blocks_lacking(request)
        return own + spare <= self.pool.available

    def _admit(self, request: Request) -> bool:
        if len(self.running) >= self._max_running:
            return False
        # Taking a long prefix and giving it back can take as long as a step. Only a prompt that is being read
        # could make the request need fewer blocks, by holding some that it would share.
        available, is_steady = self.pool.available, self.running and not self.prefilling
        if is_steady and request.blocks_to_start + self._spare_blocks > available:
            return False
        request.blocks_to_start = 0
        tokens, state = request.seq_data.tokens, request.table.state
        reusable = tokens[: min(self.slot_limit, request.reusable + 1)]
        cached = request.table.match_prefix(reusable, request.computed_before)
        if state and not self.running and not self._has_blocks_for(request):
            state.take_over_source()
        if not self._has_blocks_for(request):
            if is_steady:
                request.blocks_to_start = available - self.pool.available + self._blocks_lacking(request)
            request.table.shrink(0)
            return False
        has_tail = request.interruption == "handover" and request.computed_before <= request.reusable
        if state:
            state.begin(tokens, self._copy_block)
        elif has_tail and request.table.match_partial_block(
            tokens, request.computed_before, self._copy_block
        ):
            cached = request.computed_before
        request.table.reserve(request.slots_wanted(self.slot_limit), step_end=0)
        request.computed = cached
        self._metrics.recomputed_tokens.labels(request.interruption).inc(
            max(0, request.computed_before - cached)
        )
        if request.cached_tokens is None:
            self._metrics.queue_seconds.observe(time.monotonic() - request.queued_at)
            request.cached_tokens = min(cached, request.seq_data.prompt_length)
        self._waiting.remove(request)
        for group in (self.running, self.prefilling) if request.pending > 1 else (self.running,):
            bisect.insort(group, request, key=lambda one: one.low_priority)
        return True
