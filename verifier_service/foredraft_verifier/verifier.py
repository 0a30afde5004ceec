"""The verifier's step: plan, execute, commit."""

import itertools
import time

from foredraft_engine.proposer import Draft
from foredraft_engine.runner import Model
from foredraft_kv.pool import BlockPool
from foredraft_verifier.acceptance import Trial
from foredraft_verifier.request import Request
from foredraft_verifier.scheduler import Scheduler
from foredraft_verifier.speculator import Speculator


class Verifier:
    """One thread makes every call."""

    def __init__(self, runner: Model, speculator: Speculator, step_tokens: int, max_running: int) -> None:
        self.runner = runner
        self.scheduler = Scheduler(BlockPool(runner.blocks), runner.fingerprint, step_tokens, max_running)
        self._speculator = speculator

    def add(self, request: Request) -> None:
        self.scheduler.add(request)

    def remove(self, request: Request) -> None:
        """Cancels or retires a request. Doing so twice is fine."""
        self.scheduler.remove(request)
        self._speculator.release(request)

    def step(self) -> bool:
        """Returns False if there was nothing to do."""
        rows = self._speculator.take_turns(self.scheduler.plan())
        if not rows:
            return False
        drafts = self._speculator.draft(rows, self.scheduler)
        trials = [Trial(request, count, drafts.get(request, Draft())) for request, count in rows.items()]
        firsts = list(itertools.accumulate((trial.outputs for trial in trials), initial=0))
        segments = [trial.segment() for trial in trials]
        draws = [draw for trial, first in zip(trials, firsts, strict=False) for draw in trial.draws(first)]

        started = time.perf_counter()
        choices = self.runner.execute(segments, draws)
        seconds = time.perf_counter() - started

        outputs = {}
        for trial, first in zip(trials, firsts, strict=False):
            request = trial.request
            kept, output = trial.accept(choices[first : first + trial.outputs])
            self.runner.keep_nodes(request.table.blocks, request.computed, kept)
            self.scheduler.commit(request, len(kept))
            if output:
                outputs[request] = output
        self._speculator.learn(outputs, sum(len(segment.tokens) for segment in segments), seconds)
        for request, output in outputs.items():
            if output.finish_reason:
                self.remove(request)
            request.emit(output)
        return True
