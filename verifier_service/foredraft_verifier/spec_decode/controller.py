"""Decides how much to draft and to verify."""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import Protocol

from foredraft_engine.proposer import DraftBudget
from foredraft_engine.step_costs import StepCosts
from foredraft_verifier.spec_decode.calibration import Calibration
from foredraft_verifier.spec_decode.candidates import Kind, Source
from foredraft_verifier.spec_decode.throttle import Throttle

MAX_DEPTH = 64
_MODEL_FIRST, _MODEL_LATER = (Kind(Source.MODEL, Source.MODEL, first) for first in (True, False))
# Weights of the latest step, and of the latest guess, in running means.
_STEP_WEIGHT = 0.08
_GUESS_WEIGHT = 0.02
# A row is never quite free, whatever the timings say.
_LOWEST_ACCEPT_PROB = 0.02
# What the controller has stopped doing, it tries again at every this many steps.
_PROBE_STEPS = 24
# Below this hit rate, an empty answer is taken to mean that the drafter finds guessing not worth its time.
_POOR_HIT_RATE = 0.25
# The most tokens that one step can lose for each request, so that one stall does not pause drafting.
_WORST_LOSS = 6
_LEAST_HOST_SECONDS = 20e-6


@dataclass(frozen=True, slots=True)
class StepReport:
    """What a step cost and brought.

    Attributes:
        base_rows: Its rows without the drafts.
        decoding: The requests that had one pending token.
        tokens: What those gained.
        model_seconds: The wait for the draft model, or None if it was not asked.
        model_tokens: The accepted tokens that only the draft model foresaw.
        half: Whether half of the batch sat the step out, to be drafted for meanwhile.
        draft_seconds: The time for drafting and for learning from the outcome, `model_seconds` included.
        host_seconds: The rest of the time that the device waited for the host.
    """

    base_rows: int
    rows: int
    seconds: float
    decoding: int
    tokens: int
    model_seconds: float | None
    model_tokens: int
    half: bool
    draft_seconds: float = 0.0
    host_seconds: float = 0.0


class Controller(Protocol):
    @property
    def max_depth(self) -> int: ...

    @property
    def max_nodes(self) -> int:
        """The most draft tokens for one request in one step."""

    @property
    def wants_drafts(self) -> bool:
        """While it does not, a step spends no time on speculation."""

    def draft_budget(self, base_rows: int, requests: int, spare_rows: int) -> DraftBudget: ...

    def wants_model(self, draft_budget: DraftBudget) -> bool: ...

    def wants_halves(self, requests: int) -> bool:
        """Whether to verify half of the batch while a drafter with cores of its own works on the rest."""

    def prob(self, kind: Kind, confidence: float) -> float: ...

    def observe_guess(self, kind: Kind, confidence: float, accepted: bool) -> None: ...

    def observe_model(self, hit: bool) -> None:
        """Says whether any of the draft model's guesses after one token was right."""

    def observe_step(self, report: StepReport) -> None: ...


class AdaptiveController:
    """Aims for the most tokens a second of the whole batch.

    At the best rate R, work that takes t seconds is worth doing if it adds more than R * t tokens. That
    rule decides on the verifier's rows and the drafter's steps alike. R and every probability are measured.
    """

    max_depth = MAX_DEPTH
    max_nodes = 2 * MAX_DEPTH

    def __init__(self, costs: StepCosts) -> None:
        self._costs = costs
        self._calibrations: defaultdict[Kind, Calibration] = defaultdict(Calibration)
        self._hit_rate, self._guesses_seen = 1.0, 0
        self._model_throttle = Throttle(balance=8, allowance=0.01, resume_at=1.5)
        # For all drafting, lookup included.
        self._throttle = Throttle(balance=16, allowance=0.015, resume_at=0.25)
        # A running mean of the host's time for a row, apart from drafting.
        self._row_host_seconds = 0.0
        self._declined = False
        # Running means of the time that plain decoding would have taken, and the time taken.
        self._plain_seconds = self._spent_seconds = costs.seconds(1)
        # A running mean of the wait for the draft model, in steps that take the whole batch.
        self._whole_batch_wait = 0.0
        self._steps_since_guess = self._steps_since_whole_batch = 0

    @property
    def wants_drafts(self) -> bool:
        return self._throttle.is_enabled

    def _step_seconds(self, rows: int) -> float:
        return self._costs.seconds(rows) + rows * self._row_host_seconds

    def _tokens_per_second(self, requests: int) -> float:
        return max(1.0, self._plain_seconds / self._spent_seconds) * requests / self._step_seconds(requests)

    def draft_budget(self, base_rows: int, requests: int, spare_rows: int) -> DraftBudget:
        rate = self._tokens_per_second(requests)
        times = map(
            self._step_seconds, range(base_rows, base_rows + min(spare_rows, requests * self.max_nodes) + 1)
        )
        costs_in_tokens = (
            max(_LOWEST_ACCEPT_PROB, rate * (after - before)) for before, after in itertools.pairwise(times)
        )
        rising = list(itertools.takewhile(lambda cost: cost < 1, itertools.accumulate(costs_in_tokens, max)))
        return DraftBudget(
            seconds=self._step_seconds(requests),
            tokens_per_second=rate,
            min_accept_probs=rising,
            top1_accept_probs=self._calibrations[_MODEL_FIRST].knots,
            runner_up_accept_probs=self._calibrations[_MODEL_LATER].knots,
            # A probe assumes the best, or a drafter once written off would never try again.
            hit_rate=self._hit_rate if self._steps_since_guess < _PROBE_STEPS else 1.0,
            # Reading a prompt is wasted on a drafter that will seldom be worth a row.
            background_prefill=self._model_throttle.is_enabled
            and any(2 * cost < self._hit_rate for cost in rising[:1]),
        )

    def wants_model(self, draft_budget: DraftBudget) -> bool:
        if self._declined and self._steps_since_guess < _PROBE_STEPS:
            return False
        return self._model_throttle.is_enabled and any(
            cost < draft_budget.hit_rate for cost in draft_budget.min_accept_probs[:1]
        )

    def wants_halves(self, requests: int) -> bool:
        extra = 2 * self._costs.seconds((requests + 1) // 2) - self._costs.seconds(requests)
        return extra < self._whole_batch_wait and self._steps_since_whole_batch < _PROBE_STEPS

    def prob(self, kind: Kind, confidence: float) -> float:
        return self._calibrations[kind].prob(confidence)

    def observe_guess(self, kind: Kind, confidence: float, accepted: bool) -> None:
        self._calibrations[kind].observe(confidence, accepted)

    def observe_model(self, hit: bool) -> None:
        self._steps_since_guess = 0
        self._guesses_seen += 1
        self._hit_rate += max(_GUESS_WEIGHT, 1 / (self._guesses_seen + 2)) * (hit - self._hit_rate)

    def observe_step(self, report: StepReport) -> None:
        self._costs.record(report.rows, report.seconds)
        if report.model_seconds is not None:
            self._declined = self._steps_since_guess > 0 and self._hit_rate < _POOR_HIT_RATE
        self._steps_since_guess += 1
        self._steps_since_whole_batch = self._steps_since_whole_batch + 1 if report.half else 0
        if report.decoding:
            self._judge_drafting(report)
        if report.decoding != report.base_rows:
            return
        # Capped, so that a pause of the process does not make every row look costly.
        row_seconds = min(report.host_seconds / report.rows, 2 * self._row_host_seconds + _LEAST_HOST_SECONDS)
        self._row_host_seconds += _STEP_WEIGHT * (row_seconds - self._row_host_seconds)
        waited = report.model_seconds or 0.0
        plain = self._step_seconds(report.decoding)
        # Capped, so that one hiccup does not outweigh a good record.
        cost = min(waited * self._tokens_per_second(report.decoding), report.tokens)
        self._model_throttle.record_step(
            report.tokens / report.decoding, (report.model_tokens - cost) / report.decoding
        )
        if not report.half:
            self._whole_batch_wait += _STEP_WEIGHT * (waited - self._whole_batch_wait)
        self._plain_seconds += _STEP_WEIGHT * (plain * report.tokens / report.decoding - self._plain_seconds)
        self._spent_seconds += _STEP_WEIGHT * (
            self._step_seconds(report.rows) + max(waited, report.draft_seconds) - self._spent_seconds
        )

    def _judge_drafting(self, report: StepReport) -> None:
        """Compares the step with plain decoding, in tokens for each request."""
        plain, tokens = self._step_seconds(report.base_rows), report.tokens / report.decoding
        extra = report.draft_seconds + self._step_seconds(report.rows) - plain
        gain = tokens - 1 - extra / plain
        if report.decoding == report.base_rows:
            # What the draft model loses counts against its own throttle, and must not pause lookup.
            waited = min(report.model_seconds or 0.0, report.draft_seconds)
            gain += max(0.0, waited / plain - report.model_tokens / report.decoding)
        self._throttle.record_step(tokens, max(gain, -_WORST_LOSS))


class FixedController:
    """Verifies the same number of draft tokens at every step, first guesses first, whatever it costs."""

    _FIRST_GUESS, _LATER_GUESS = 0.999, 0.001
    _WAIT_SECONDS = 1.0
    wants_drafts = True

    def __init__(self, draft_tokens: int) -> None:
        self.max_depth = self.max_nodes = draft_tokens

    def draft_budget(self, base_rows: int, requests: int, spare_rows: int) -> DraftBudget:
        costs_in_tokens = [0.0] * min(spare_rows, requests * self.max_nodes)
        probs = [self._FIRST_GUESS] * 2, [self._LATER_GUESS] * 2
        return DraftBudget(
            self._WAIT_SECONDS, 0.0, costs_in_tokens, *probs, background_prefill=self.max_nodes > 0
        )

    def wants_model(self, draft_budget: DraftBudget) -> bool:
        return bool(draft_budget.min_accept_probs)

    def wants_halves(self, requests: int) -> bool:
        return False

    def prob(self, kind: Kind, confidence: float) -> float:
        overruled = Source.MODEL in kind.consulted & ~kind.proposed_by
        if overruled or not kind.is_top1:
            return self._LATER_GUESS
        return self._FIRST_GUESS if Source.MODEL in kind.proposed_by else confidence

    def observe_guess(self, kind: Kind, confidence: float, accepted: bool) -> None:
        pass

    def observe_model(self, hit: bool) -> None:
        pass

    def observe_step(self, report: StepReport) -> None:
        pass
