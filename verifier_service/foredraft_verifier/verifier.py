"""The verifier's step: plan, execute, commit."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from foredraft.errors import ForedraftError
from foredraft_engine.block_tables import pool_groups
from foredraft_engine.runner import Model
from foredraft_engine.sampling import SamplerOutputs, SamplingBatch
from foredraft_engine.step import Step
from foredraft_kv import BLOCK_SIZE
from foredraft_kv.costs import PrefillCost
from foredraft_kv.pool import BlockPool
from foredraft_kv.storage import copy_block
from foredraft_verifier.constraint import Constraint
from foredraft_verifier.masks import MaskThreads
from foredraft_verifier.scheduling.adapter_slots import AdapterSlots
from foredraft_verifier.scheduling.request import FinishReason, Request, StepOutput
from foredraft_verifier.scheduling.scheduler import Scheduler
from foredraft_verifier.spec_decode.speculator import SpeculativeStep, Speculator

if TYPE_CHECKING:
    from foredraft_verifier.metrics import VerifierMetrics


# A new request waits for the step under way and then for its own. So for a while after two tenants have
# called, prompts may make a step only this long. A GPU's steps are shorter anyway.
_SHARED_STEP_SECONDS = 0.1
_SHARED_FOR_SECONDS = 60
_FINISH_REASONS: tuple[FinishReason | None, ...] = (None, "stop", "length")


@dataclass(slots=True)
class _CommittedStep:
    """A step whose tokens have yet to be sent out and learnt from."""

    step: SpeculativeStep
    finished: list[Request]
    samples: SamplerOutputs
    rows: int
    seconds: float
    # For how long the device had waited when it got the step.
    gap: float


class Verifier:
    """One thread makes every call.

    Between two steps on a GPU, the host does only what the second needs: it accepts drafts and lays out rows.
    Outputs, statistics and the request for the next drafts wait until the GPU is running again.
    """

    def __init__(
        self,
        runner: Model,
        speculator: Speculator,
        step_tokens: int,
        max_running: int,
        metrics: "VerifierMetrics",
    ) -> None:
        self.runner = runner
        self.max_running = max_running
        self.pool = BlockPool(runner.blocks, pool_groups(runner.config.cache))
        self.prefill_cost = PrefillCost()
        self.scheduler = Scheduler(
            self.pool,
            runner.fingerprint,
            step_tokens,
            max_running,
            metrics,
            partial(copy_block, runner.storage),
            runner.budget,
            runner.compact,
            AdapterSlots(runner.lora.max_loras if runner.lora else 0, runner.load_adapter),
            speculator.max_outputs,
        )
        self.mask_threads = MaskThreads(runner.config.vocab_size)
        self.speculator = speculator
        self.metrics = metrics
        metrics.report_expert_cache(runner.expert_counts)
        # Called once a step's outputs have been emitted.
        self.on_emitted: Callable[[], None] = lambda: None
        self._committed: _CommittedStep | None = None
        # On a CPU the next step would only delay the outputs.
        self._overlaps = runner.on_gpu
        self._last_ended = self._step_seconds = self._shared_until = 0.0
        self._last_tenant: str | None = None

    def add(self, request: Request) -> None:
        if self.runner.hidden_states:
            request.read_hidden_states = self.runner.read_hidden_states
        # Such a request must leave before it could take part in another step.
        self._overlaps &= request.on_prefilled is None
        self.scheduler.add(request)
        if self._last_tenant not in (None, request.tenant):
            self._shared_until = time.monotonic() + _SHARED_FOR_SECONDS
        self._last_tenant = request.tenant

    def remove(self, request: Request) -> None:
        """Cancels or retires a request. Doing so twice is fine."""
        self.scheduler.remove(request)
        self.speculator.release(request)
        if request.constraint:
            request.constraint.cancel()

    def hand_over(self, request: Request) -> int | None:
        """Stops a request and leaves its blocks for a peer.

        Returns how many tokens they cover, or None if the request is not here, or no longer.
        """
        self._digest()
        return self._release_for_handover(request) if request in self.scheduler else None

    def _release_for_handover(self, request: Request) -> int:
        computed = self.scheduler.publish_all(request)
        self.remove(request)
        self.metrics.handovers.labels("out").inc()
        return computed

    def _await_masks(self) -> None:
        """Waits briefly for the next tokens' masks, and ends the requests whose grammar leads nowhere."""
        self.mask_threads.start_step(self._step_seconds)
        constrained = {one: one.constraint for one in self.scheduler.running if one.constraint}
        if constrained:
            Constraint.advance_all(constrained.values())
        for request, constraint in constrained.items():
            try:
                constraint.check()
            except ForedraftError as error:
                self._digest()
                self.remove(request)
                request.emit(error)
                self.on_emitted()

    def step(self) -> bool:
        """Returns False if there was nothing to do. On a GPU, the next call emits this step's outputs."""
        scheduler, speculator = self.scheduler, self.speculator
        scheduler.prefill_tokens = self._prefill_tokens()
        self._await_masks()
        if not (rows := scheduler.plan()):
            self._digest()
            self._last_ended = 0.0
            if scheduler.running:
                constraints = [one.constraint for one in scheduler.running if one.constraint]
                self.mask_threads.wait_for_any([state for one in constraints for state in one.pending])
            return bool(scheduler.running)
        step = speculator.draft(rows, scheduler, before_waiting=self._digest)
        words, sampling, count = step.verification.lay_out(step.masks)
        segments, started = Step(words), time.perf_counter()
        collect = self.runner.start(segments, SamplingBatch(sampling, count))
        speculator.draft_ahead(step, segments.rows, scheduler)
        self._digest()
        samples = collect()
        gap = started - self._last_ended if self._last_ended else step.draft_seconds
        self._last_ended = time.perf_counter()
        self._step_seconds = self._last_ended - started
        finished = self._commit(step, samples)
        self._committed = _CommittedStep(step, finished, samples, segments.rows, self._step_seconds, gap)
        if not self._overlaps:
            self._digest()
        return True

    def _prefill_tokens(self) -> int:
        most = self.scheduler.step_tokens
        if time.monotonic() > self._shared_until:
            return most
        # Very few rows would waste a pass over the weights.
        return min(most, max(3 * BLOCK_SIZE, int(_SHARED_STEP_SECONDS / self.prefill_cost.seconds_per_token)))

    def _commit(self, step: SpeculativeStep, samples: SamplerOutputs) -> list[Request]:
        """Returns the requests that have finished."""
        acceptance = step.verification.accept(samples.table)
        self.runner.commit(acceptance.commit)
        self.scheduler.commit(acceptance)
        for request in acceptance.finished:
            self.scheduler.remove(request)
        return acceptance.finished

    def _digest(self) -> None:
        """Emits the outputs of the last step and learns from it, unless that has been done."""
        done, self._committed = self._committed, None
        if not done:
            return
        samples, verification, metrics = done.samples, done.step.verification, self.metrics
        outcome = verification.report(self.speculator.draft_counts)
        for request, tokens, drafted, accepted, finish, token_rows, prompt_rows in outcome.outputs:
            output = StepOutput(
                tokens, drafted, accepted, request.cached_tokens or 0, _FINISH_REASONS[finish]
            )
            if token_rows or prompt_rows:
                output.logprobs = [samples[row] for row in token_rows or ()]
                output.prompt_logprobs = [samples[row] for row in prompt_rows or ()]
            request.emit(output)
            if request.on_prefilled and tokens and not finish:
                request.on_prefilled(self._release_for_handover(request))
        for request in outcome.filled:
            self.scheduler.publish(request)
        for request in done.finished:
            self.remove(request)
        metrics.generated_tokens.inc(outcome.tokens)
        if prompt_tokens := outcome.prompt_tokens:
            metrics.prefill_tokens.inc(prompt_tokens)
        metrics.step_seconds.observe(done.seconds)
        metrics.load.count_step(done.seconds, verification.base_rows, done.rows, self.scheduler.step_tokens)
        if verification.most_rows >= BLOCK_SIZE:
            self.prefill_cost.record(done.rows, done.seconds)
        self.speculator.learn(done.step, outcome, done.rows, done.seconds, done.gap)
        self.on_emitted()
