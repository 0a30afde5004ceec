"""The verifier's step: plan, execute, commit."""

import itertools
import time

from foredraft.errors import ForedraftError
from foredraft_engine.proposer import Draft
from foredraft_engine.runner import Model
from foredraft_kv import BLOCK_SIZE
from foredraft_kv.costs import PrefillPace
from foredraft_kv.pool import BlockPool
from foredraft_verifier.acceptance import Trial
from foredraft_verifier.metrics import VerifierMetrics
from foredraft_verifier.request import Request
from foredraft_verifier.scheduler import Scheduler
from foredraft_verifier.speculator import Speculator


class Verifier:
    """One thread makes every call."""

    def __init__(
        self,
        runner: Model,
        speculator: Speculator,
        step_tokens: int,
        max_running: int,
        metrics: VerifierMetrics,
    ) -> None:
        self.runner = runner
        self.max_running = max_running
        self.pool = BlockPool(runner.blocks)
        self.prefill_pace = PrefillPace()
        self.scheduler = Scheduler(
            self.pool, runner.fingerprint, step_tokens, max_running, metrics, self._copy_block
        )
        self.speculator = speculator
        self.metrics = metrics

    def add(self, request: Request) -> None:
        self.scheduler.add(request)

    def remove(self, request: Request) -> None:
        """Cancels or retires a request. Doing so twice is fine."""
        self.scheduler.remove(request)
        self.speculator.release(request)

    def hand_over(self, request: Request) -> int:
        """Stops a request and leaves its blocks for a peer. Returns how many tokens they cover."""
        computed = self.scheduler.publish_all(request)
        self.remove(request)
        self.metrics.handovers.labels("out").inc()
        return computed

    def _copy_block(self, source: int, target: int) -> None:
        storage = self.runner.storage
        storage.write_blocks([target], storage.read_blocks([source]))

    def _fail_dead_ends(self) -> None:
        """Every request is checked here after its last step, before it can be preempted."""
        for request in self.scheduler.running.copy():
            try:
                if request.constraint:
                    request.constraint.check()
            except ForedraftError as error:
                self.remove(request)
                request.emit(error)

    def step(self) -> bool:
        """Returns False if there was nothing to do."""
        self._fail_dead_ends()
        rows = self.speculator.take_turns(self.scheduler.plan())
        if not rows:
            return False
        drafts = self.speculator.draft(rows, self.scheduler)
        trials = [Trial(request, count, drafts.get(request, Draft())) for request, count in rows.items()]
        firsts = list(itertools.accumulate((trial.outputs for trial in trials), initial=0))
        segments = [trial.segment() for trial in trials]
        draws = [draw for trial, first in zip(trials, firsts, strict=False) for draw in trial.draws(first)]

        started = time.perf_counter()
        choices = self.runner.execute(segments, draws)
        seconds = time.perf_counter() - started
        row_count = sum(len(segment.tokens) for segment in segments)
        self.metrics.step_seconds.observe(seconds)
        self.metrics.load.count_step(seconds, sum(rows.values()), row_count, self.scheduler.step_tokens)
        if max(rows.values()) >= BLOCK_SIZE:
            self.prefill_pace.record(row_count, seconds)

        outputs = {}
        for trial, first in zip(trials, firsts, strict=False):
            request = trial.request
            kept, output = trial.accept(choices[first : first + trial.outputs])
            self.runner.keep_nodes(request.table.blocks, request.computed, kept)
            self.scheduler.commit(request, len(kept))
            if output:
                outputs[request] = output
        self.speculator.learn(outputs, row_count, seconds)
        for request, output in outputs.items():
            if output.finish_reason:
                self.remove(request)
            self.metrics.generated_tokens.inc(len(output.choices))
            request.emit(output)
            if request.on_prefilled and not output.finish_reason:
                request.on_prefilled(self.hand_over(request))
        return True
