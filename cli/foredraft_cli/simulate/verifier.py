"""A simulated verifier. It schedules as the real one does, and runs identical steps as one event."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from foredraft_cli.simulate.costs import CostModel
from foredraft_cli.simulate.drafting import Drafts, plan_drafts
from foredraft_cli.simulate.pod import Pod
from foredraft_cli.simulate.request import Request
from foredraft_cli.simulate.timeline import Timeline
from foredraft_common.switches import Switches
from foredraft_kv import blocks_for
from foredraft_proto.internal import member_pb2
from foredraft_proto.v1 import generation_pb2
from foredraft_verifier.load_meter import LoadMeter

# Bounds how stale a report can be, and how long a change at a drafter goes unnoticed.
_STRIDE_SECONDS = 0.25
_ROUNDING = 1e-6


@dataclass(slots=True)
class _MultiStep:
    started_at: float
    steps: int
    # For each step: the model's time, that with the draft model's, and what is computed.
    model_seconds: float
    seconds: float
    chunks: dict[Request, int]
    decoding: list[Request]
    drafts: Drafts
    min_accept_probs: list[float]


class Verifier(Pod):
    role = generation_pb2.ROLE_VERIFIER

    def __init__(
        self,
        name: str,
        costs: CostModel,
        timeline: Timeline,
        switches: Switches,
        colocated: bool,
        on_end: Callable[[Request], None],
    ) -> None:
        super().__init__(name, costs.verifier, timeline, switches)
        self._costs, self._colocated, self._on_end = costs, colocated, on_end
        self._batch_slots = min(self.cost.places, self.cost.step_tokens)
        self._meter = LoadMeter()
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        self._multi_step: _MultiStep | None = None

    def receive(self, request: Request, fetchable_tokens: int) -> None:
        self.peer.assigned += 1
        fetched = max(0, fetchable_tokens - self.cached_tokens(request.arrival.blocks))
        request.cached_tokens = fetchable_tokens
        self.timeline.at(self.timeline.now + fetched * self._costs.fetch_seconds, partial(self._add, request))

    def add_state(self, description: member_pb2.DescribeResponse) -> None:
        description.member.running = self.peer.assigned
        load, waiting = description.load, sum(request.unread for request in self._waiting)
        load.totals.CopyFrom(self._meter.totals)
        load.backlog_tokens = waiting + sum(request.unread or 1 for request in self._running)
        load.kv_blocks_wanted, load.batch_slots = blocks_for(self.held_tokens + waiting), self._batch_slots

    def _add(self, request: Request) -> None:
        self._waiting.append(request)
        multi_step = self._multi_step
        if not multi_step:
            self._begin_steps()
        elif (
            begun := int((self.timeline.now - multi_step.started_at) / multi_step.seconds) + 1
        ) < multi_step.steps:
            multi_step.steps = begun
            self._schedule_end(multi_step)

    def _admit(self) -> None:
        demand = sum(request.unread or 1 for request in self._running)
        while self._waiting and demand < self.cost.step_tokens and len(self._running) < self._batch_slots:
            arrival = self._waiting[0].arrival
            # The answer's room is taken at once, in place of preempting later.
            if self.held_tokens + arrival.prompt_tokens + arrival.output_tokens > self.cost.kv_tokens:
                return
            self.held_tokens += arrival.prompt_tokens + arrival.output_tokens
            self._running.append(request := self._waiting.popleft())
            request.cached_tokens = max(request.cached_tokens, self.cached_tokens(arrival.blocks))
            request.unread -= request.cached_tokens
            demand += request.unread

    def _begin_steps(self) -> None:
        self._admit()
        if not self._running:
            return
        step, now = self.cost.step_seconds, self.timeline.now
        spare, chunks, decoding, context = self.cost.step_tokens - len(self._running), {}, [], 0.0
        for request in self._running:
            if request.drafter and request.drafter_ready_at is None:
                request.drafter_ready_at = request.drafter.read_prompt(request.arrival)
            if request.unread:
                chunks[request] = 1 + min(request.unread - 1, spare)
                spare -= chunks[request] - 1
            else:
                decoding.append(request)
                context += request.arrival.prompt_tokens + request.generated

        plain = step.fixed + len(decoding) * (step.row + step.output) + context * step.read
        model_seconds, reading = plain, 0.0
        for request, rows in chunks.items():
            position = request.arrival.prompt_tokens - request.unread
            model_seconds += step.prompt_seconds(position, rows) + step.output * (rows == request.unread)
            if self._colocated:
                own = self._costs.colocated_step_seconds
                reading += (
                    own.prompt_seconds(position, rows) + rows / self._costs.drafter.step_tokens * own.fixed
                )
        drafts = plan_drafts(self._costs, self._colocated, decoding, plain, spare, now)
        model_seconds += drafts.depth * len(drafts.requests) * (step.row + step.output)
        seconds = model_seconds + drafts.wait + reading

        steps = [max(1, int(_STRIDE_SECONDS / seconds))]
        steps += [request.unread // rows for request, rows in chunks.items()]
        if decoding:
            left = min(request.arrival.output_tokens - request.generated for request in decoding)
            steps.append(max(1, math.ceil(left / (1 + drafts.gain) - _ROUNDING)))
        # What the real controller would ask of a guess before giving it a row.
        prices = [len(decoding) / plain * (step.row + step.output)] * spare
        self._multi_step = _MultiStep(
            now, min(steps), model_seconds, seconds, chunks, decoding, drafts, prices
        )
        self._schedule_end(self._multi_step)

    def _schedule_end(self, multi_step: _MultiStep) -> None:
        self.timeline.at(
            multi_step.started_at + multi_step.steps * multi_step.seconds,
            partial(self._end_steps, multi_step),
        )

    def _end_steps(self, multi_step: _MultiStep) -> None:
        # One that was cut short has ended already.
        if multi_step is not self._multi_step:
            return
        self._multi_step, steps = None, multi_step.steps
        self._count(multi_step)
        for request in multi_step.decoding:
            request.generated += steps
        for request in multi_step.drafts.requests:
            request.generated += steps * multi_step.drafts.gain
        for request, rows in multi_step.chunks.items():
            request.unread -= steps * rows
            if not request.unread:
                request.generated, request.first_token_at = 1, self.timeline.now
                self.cache(request.arrival.blocks, self.cost.kv_tokens - self.held_tokens)
        for request in [
            one for one in self._running if one.generated + _ROUNDING >= one.arrival.output_tokens
        ]:
            self._running.remove(request)
            self.held_tokens -= request.arrival.prompt_tokens + request.arrival.output_tokens
            self.cache(
                request.arrival.blocks, self.cost.kv_tokens - self.held_tokens - request.arrival.prompt_tokens
            )
            self.peer.assigned -= 1
            request.ended_at = self.timeline.now
            self._on_end(request)
        self._begin_steps()

    def _count(self, multi_step: _MultiStep) -> None:
        meter, steps, drafts = self._meter, multi_step.steps, multi_step.drafts
        decoding, drafted = len(multi_step.decoding), len(drafts.requests)
        base_rows, gain = decoding + sum(multi_step.chunks.values()), steps * drafted * drafts.gain
        meter.count_step(
            multi_step.model_seconds,
            base_rows,
            base_rows + drafted * drafts.depth,
            self.cost.step_tokens,
            steps,
        )
        meter.count_decode_steps(steps * decoding, multi_step.model_seconds, steps * decoding + gain, gain)
        meter.count_drafting(decoding, multi_step.min_accept_probs, drafted, drafts.wait, steps)
        for drafter, (requests, row_seconds) in drafts.shares.items():
            levels, fixed = steps * drafts.depth, drafter.cost.step_seconds.fixed
            drafter.count_drafts(levels * row_seconds, levels * (fixed + row_seconds), requests)
