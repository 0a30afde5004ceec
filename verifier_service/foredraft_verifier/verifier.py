"""The verifier's step: plan, execute, commit."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from foredraft.errors import ForedraftError
from foredraft_engine.backends.interface import Collect
from foredraft_engine.proposer import Draft
from foredraft_engine.runner import Model
from foredraft_engine.sampling import SamplerOutput, SamplingMetadata
from foredraft_engine.step import Segment
from foredraft_kv import BLOCK_SIZE
from foredraft_kv.costs import PrefillCost
from foredraft_kv.pool import BlockPool
from foredraft_verifier.constraint import MaskThreads
from foredraft_verifier.scheduling.halves import MicroBatcher
from foredraft_verifier.scheduling.request import Request
from foredraft_verifier.scheduling.scheduler import Scheduler
from foredraft_verifier.spec_decode.acceptance import Verification
from foredraft_verifier.spec_decode.speculator import Speculator

if TYPE_CHECKING:
    from foredraft_verifier.metrics import VerifierMetrics


# A new request waits for the step under way and then for its own. So for a while after two tenants have
# called, prompts may make a step only this long. A GPU's steps are shorter anyway.
_SHARED_STEP_SECONDS = 0.1
_SHARED_FOR_SECONDS = 60


@dataclass(frozen=True, slots=True)
class _Batch:
    rows: dict[Request, int]
    # Each with the index of its first row of logits.
    verifications: list[tuple[Verification, int]]
    row_count: int
    half: bool
    # When its planning began, and when the model got it.
    began: float
    started: float


@dataclass(frozen=True, slots=True)
class _PendingStep:
    batch: _Batch
    collect: Collect


class Verifier:
    """One thread makes every call.

    With `halves`, a step may still be on the device between calls. Its requests keep their blocks until it is
    committed, so whatever would take them commits it first, and copies into the cache find them held.
    """

    def __init__(
        self,
        runner: Model,
        speculator: Speculator,
        step_tokens: int,
        max_running: int,
        metrics: "VerifierMetrics",
        halves: MicroBatcher | None = None,
    ) -> None:
        self.runner = runner
        self.max_running = max_running
        self.pool = BlockPool(runner.blocks)
        self.prefill_cost = PrefillCost()
        self.scheduler = Scheduler(
            self.pool,
            runner.fingerprint,
            step_tokens,
            max_running,
            metrics,
            self._copy_block,
            runner.budget,
            runner.compact,
            speculator.max_outputs,
        )
        self.mask_threads = MaskThreads()
        self.speculator = speculator
        self.metrics = metrics
        self._halves = halves
        self._pending_step: _PendingStep | None = None
        self._last_ended = self._step_seconds = self._shared_until = 0.0
        self._last_tenant: str | None = None

    def add(self, request: Request) -> None:
        if self.runner.hidden_states:
            request.read_hidden_states = self.runner.read_hidden_states
        self.scheduler.add(request)
        if self._last_tenant not in (None, request.tenant):
            self._shared_until = time.monotonic() + _SHARED_FOR_SECONDS
        self._last_tenant = request.tenant

    def remove(self, request: Request) -> None:
        """Cancels or retires a request. Doing so twice is fine."""
        if self._is_in_flight(request):
            self._finish_pending()
        self.scheduler.remove(request)
        self.speculator.release(request)
        if request.constraint:
            request.constraint.cancel()

    def hand_over(self, request: Request) -> int | None:
        """Stops a request and leaves its blocks for a peer.

        Returns how many tokens they cover, or None if the request is not here, or no longer.
        """
        if self._is_in_flight(request):
            self._finish_pending()
        return self._release_for_handover(request) if request in self.scheduler else None

    def _release_for_handover(self, request: Request) -> int:
        computed = self.scheduler.publish_all(request)
        self.remove(request)
        self.metrics.handovers.labels("out").inc()
        return computed

    def _copy_block(self, source: int, target: int) -> None:
        storage = self.runner.storage
        storage.write_blocks([target], storage.read_blocks([source]))

    def _await_masks(self) -> None:
        """Waits briefly for the next tokens' masks, and ends the requests whose grammar leads nowhere."""
        self.mask_threads.start_step(self._step_seconds)
        for request in self.scheduler.running.copy():
            try:
                if request.constraint and not self._is_in_flight(request):
                    request.constraint.check()
            except ForedraftError as error:
                self.remove(request)
                request.emit(error)

    def step(self) -> bool:
        """Returns False if there was nothing to do. It may leave half of the batch in flight."""
        running = self.scheduler.running
        self.scheduler.prefill_tokens = self._prefill_tokens()
        if self._halves and self._halves.is_worthwhile(len(running)) and not self.scheduler.would_preempt():
            worked = self._step_half(self._halves)
        else:
            worked = self._step_whole()
        if not worked and running:
            self.mask_threads.wait_for_any(one.constraint for one in running if one.constraint)
        return worked or bool(running)

    def _prefill_tokens(self) -> int:
        most = self.scheduler.step_tokens
        if time.monotonic() > self._shared_until:
            return most
        # Very few rows would waste a pass over the weights.
        return min(most, max(3 * BLOCK_SIZE, int(_SHARED_STEP_SECONDS / self.prefill_cost.seconds_per_token)))

    def _step_whole(self) -> bool:
        self._finish_pending()
        self._await_masks()
        began = time.perf_counter()
        rows = self.speculator.split_batch(self.scheduler.plan())
        if not rows:
            return False
        batch, segments, sampler_inputs = self._prepare(rows, began, half=False)
        self._commit(batch, self.runner.execute(segments, sampler_inputs))
        return True

    def _step_half(self, halves: MicroBatcher) -> bool:
        """Starts one half behind the one in flight, and then commits that."""
        self._await_masks()
        began, earlier = time.perf_counter(), self._pending_step
        planned = self.scheduler.plan(earlier.batch.rows if earlier else ())
        self._pending_step = None
        if rows := halves.pick(planned, len(self.scheduler.running)):
            batch, segments, sampler_inputs = self._prepare(rows, began, half=True)
            self._pending_step = _PendingStep(batch, self.runner.start(segments, sampler_inputs))
        if earlier:
            self._commit(earlier.batch, earlier.collect())
        return bool(rows or earlier)

    def _is_in_flight(self, request: Request) -> bool:
        return self._pending_step is not None and request in self._pending_step.batch.rows

    def _finish_pending(self) -> None:
        pending_step, self._pending_step = self._pending_step, None
        if pending_step:
            self._commit(pending_step.batch, pending_step.collect())

    def _prepare(
        self, rows: dict[Request, int], began: float, *, half: bool
    ) -> tuple[_Batch, list[Segment], list[SamplingMetadata]]:
        drafts = self.speculator.draft(rows, self.scheduler, half=half)
        verifications = [
            Verification(request, count, drafts.get(request, Draft())) for request, count in rows.items()
        ]
        firsts = itertools.accumulate((verification.outputs for verification in verifications), initial=0)
        placed = list(zip(verifications, firsts, strict=False))
        segments = [verification.segment() for verification in verifications]
        vocab_size = self.runner.config.vocab_size
        sampler_inputs = [
            sampler_input
            for verification, first in placed
            for sampler_input in verification.sampler_inputs(first, vocab_size)
        ]
        row_count = sum(len(segment.tokens) for segment in segments)
        return _Batch(rows, placed, row_count, half, began, time.perf_counter()), segments, sampler_inputs

    def _commit(self, batch: _Batch, samples: Sequence[SamplerOutput]) -> None:
        rows, row_count, ended = batch.rows, batch.row_count, time.perf_counter()
        # A half's time on the device begins when the one before it ends.
        seconds, self._last_ended = ended - max(batch.started, self._last_ended), ended
        self._step_seconds = seconds
        self.metrics.step_seconds.observe(seconds)
        self.metrics.load.count_step(seconds, sum(rows.values()), row_count, self.scheduler.step_tokens)
        if max(rows.values()) >= BLOCK_SIZE:
            self.prefill_cost.record(row_count, seconds)

        outputs = {}
        for verification, first in batch.verifications:
            request = verification.request
            kept, output = verification.accept(samples[first : first + verification.outputs])
            self.runner.keep_nodes(request.table.blocks, request.stored, kept)
            self.scheduler.commit(request, len(kept))
            if output:
                outputs[request] = output
                if request.constraint and not output.finish_reason:
                    request.constraint.advance()
        host_seconds = batch.started - batch.began + time.perf_counter() - ended
        self.speculator.learn(outputs, row_count, seconds, host_seconds, seconds if batch.half else 0.0)
        self.metrics.generated_tokens.inc(sum([len(output.samples) for output in outputs.values()]))
        for request, output in outputs.items():
            if output.finish_reason:
                self.remove(request)
            request.emit(output)
            if request.on_prefilled and output.samples and not output.finish_reason:
                request.on_prefilled(self._release_for_handover(request))
        if self._halves:
            host_seconds = batch.started - batch.began + time.perf_counter() - ended
            self._halves.observe(len(rows), row_count, seconds, host_seconds, half=batch.half)
