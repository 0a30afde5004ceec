"""Decides how much to draft and to verify."""

from array import array
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from foredraft_engine._batch import Calibration, Pace
from foredraft_engine.proposer import DraftBudget
from foredraft_engine.step_costs import StepCosts
from foredraft_verifier.spec_decode.throttle import Throttle

MAX_DEPTH = 64
# The weight of the latest step in running means.
_STEP_WEIGHT = 0.08
# A row is never quite free, whatever the timings say.
_LOWEST_ACCEPT_PROB = 0.02
# What the controller has stopped doing, it tries again at every this many steps.
_PROBE_STEPS = 24
# Below this hit rate, an empty answer is taken to mean that the drafter finds guessing not worth its time.
_POOR_HIT_RATE = 0.25
# The most tokens that one step can lose for each request, so that one stall does not pause drafting.
_WORST_LOSS = 6
# A drafter that works ahead gains nothing until it has caught up with the batch, so its retries are longer.
_RESUME_AHEAD_AT = 2.0
_LEAST_HOST_SECONDS = 100e-6
# Waiting gains only this share of a draft's tokens from a drafter that works ahead: a step without a draft
# has few outcomes, so the draft after it is likelier to be ready.
_WAITING_GAIN = 0.6


class Shortfall(NamedTuple):
    """How many requests' drafts those made ahead lack, and the shortest wait for them."""

    drafts: float
    seconds: float


@dataclass(slots=True)
class StepReport:
    """What a step cost and brought.

    Attributes:
        base_rows: Its rows without the drafts.
        decoding: The requests that had one pending token.
        tokens: What those gained.
        model_seconds: The wait for the draft model, or None if it was not waited for.
        model_tokens: The accepted tokens that only the draft model foresaw.
        draft_seconds: The time for which drafting held the device up, `model_seconds` included.
        host_seconds: The rest of the time that the device waited for the host.
    """

    base_rows: int
    rows: int
    seconds: float
    decoding: int
    tokens: int
    model_seconds: float | None
    model_tokens: int
    draft_seconds: float = 0.0
    host_seconds: float = 0.0
    asked_ahead: bool = False


class Controller(Protocol):
    @property
    def calibration(self) -> Calibration: ...

    @property
    def max_depth(self) -> int: ...

    @property
    def max_nodes(self) -> int:
        """The most draft tokens for one request in one step."""

    @property
    def wants_drafts(self) -> bool:
        """While it does not, a step spends no time on speculation."""

    def draft_budget(self, base_rows: int, requests: int, spare_rows: int) -> DraftBudget: ...

    def wants_model(self, draft_budget: DraftBudget, shortfall: Shortfall | None = None) -> bool:
        """Whether to wait for the draft model. There is a `shortfall` if it drafts ahead."""

    def time_to_draft_ahead(self, draft_budget: DraftBudget, rows: int) -> float:
        """The seconds that a drafter has during a step of `rows`, or 0 if it is not to draft ahead."""

    def pace(self, draft_budget: DraftBudget, waited: float) -> Pace | None:
        """What the step's time consists of. With None, drafts may slow other requests down at will."""

    def observe_step(self, report: StepReport) -> None: ...


class AdaptiveController:
    """Aims for the most tokens a second of the whole batch.

    At the best rate R, work that takes t seconds is worth doing if it adds more than R * t tokens. That
    rule decides on the verifier's rows and the drafter's steps alike. R and every probability are measured.
    """

    max_depth = MAX_DEPTH
    max_nodes = 2 * MAX_DEPTH

    def __init__(self, costs: StepCosts) -> None:
        self.calibration = Calibration()
        self._costs = costs
        self._model_throttle = Throttle(balance=8, allowance=0.01, resume_at=1.5, longest_pause=8)
        # For all drafting, lookup included.
        self._throttle = Throttle(balance=16, allowance=0.015, resume_at=0.25, longest_pause=2)
        # A running mean of the host's time between steps, apart from drafting.
        self._host_seconds = 0.0
        self._declined = False
        # Running means of the time that plain decoding would have taken, and the time taken.
        self._plain_seconds = self._spent_seconds = costs.seconds(1)
        self._guesses = self._steps_since_guess = 0

    @property
    def wants_drafts(self) -> bool:
        return self._throttle.is_enabled

    def _step_seconds(self, rows: int) -> float:
        return self._costs.seconds(rows) + self._host_seconds

    def _tokens_per_second(self, requests: int) -> float:
        return max(1.0, self._plain_seconds / self._spent_seconds) * requests / self._step_seconds(requests)

    def draft_budget(self, base_rows: int, requests: int, spare_rows: int) -> DraftBudget:
        rate, hit_rate = self._tokens_per_second(requests), self.calibration.hit_rate
        most = min(spare_rows, requests * self.max_nodes)
        rising = array("d", self._costs.curve.row_prices(base_rows, most, rate, _LOWEST_ACCEPT_PROB))
        return DraftBudget(
            seconds=self._step_seconds(requests),
            tokens_per_second=rate,
            min_accept_probs=rising,
            top1_accept_probs=self.calibration.model_curve(True),
            runner_up_accept_probs=self.calibration.model_curve(False),
            # A probe assumes the best, or a drafter once written off would never try again.
            hit_rate=hit_rate if self._steps_since_guess < _PROBE_STEPS else 1.0,
            # Reading a prompt is wasted on a drafter that will seldom be worth a row.
            background_prefill=self._model_throttle.is_enabled and bool(rising) and 2 * rising[0] < hit_rate,
        )

    def wants_model(self, draft_budget: DraftBudget, shortfall: Shortfall | None = None) -> bool:
        if not (self._model_throttle.is_enabled and self._may_earn_rows(draft_budget)):
            return False
        if shortfall is None:
            return True
        gain = _WAITING_GAIN * shortfall.drafts * (draft_budget.hit_rate - draft_budget.min_accept_probs[0])
        return gain > draft_budget.tokens_per_second * shortfall.seconds

    def time_to_draft_ahead(self, draft_budget: DraftBudget, rows: int) -> float:
        return self._costs.seconds(rows) if self._may_earn_rows(draft_budget) else 0.0

    def _may_earn_rows(self, draft_budget: DraftBudget) -> bool:
        if self._declined and self._steps_since_guess < _PROBE_STEPS:
            return False
        return (
            bool(draft_budget.min_accept_probs) and draft_budget.min_accept_probs[0] < draft_budget.hit_rate
        )

    def pace(self, draft_budget: DraftBudget, waited: float) -> Pace | None:
        return Pace(self._costs.curve, self._host_seconds, waited, draft_budget.tokens_per_second)

    def observe_step(self, report: StepReport) -> None:
        self._costs.record(report.rows, report.seconds)
        if self.calibration.guesses > self._guesses:
            self._guesses, self._steps_since_guess = self.calibration.guesses, 0
        if report.model_seconds is not None:
            self._declined = self._steps_since_guess > 0 and self.calibration.hit_rate < _POOR_HIT_RATE
        elif report.asked_ahead and self._steps_since_guess >= _PROBE_STEPS:
            # That was the probe, although its drafts may all miss.
            self._steps_since_guess = 0
        self._steps_since_guess += 1
        if report.asked_ahead:
            self._throttle.resume_at = _RESUME_AHEAD_AT
        for throttle in (self._throttle, self._model_throttle):
            throttle.pass_time(self._step_seconds(report.rows))
        if report.decoding:
            self._judge_drafting(report)
        if report.decoding != report.base_rows:
            return
        # Capped, so that a pause of the process does not make every step look costly.
        host_seconds = min(report.host_seconds, 2 * self._host_seconds + _LEAST_HOST_SECONDS)
        self._host_seconds += _STEP_WEIGHT * (host_seconds - self._host_seconds)
        waited, tokens = report.model_seconds or 0.0, report.tokens / report.decoding
        # Capped, so that one hiccup does not outweigh a good record.
        cost = waited and min(waited * self._tokens_per_second(report.decoding), report.tokens)
        self._model_throttle.record_step(tokens, (report.model_tokens - cost) / report.decoding)
        self._plain_seconds += _STEP_WEIGHT * (
            self._step_seconds(report.decoding) * tokens - self._plain_seconds
        )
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
        self._throttle.record_step(tokens, max(gain, -_WORST_LOSS), report.decoding)


class FixedController:
    """Verifies the same number of draft tokens at every step, first guesses first, whatever it costs."""

    _WAIT_SECONDS = 1.0
    wants_drafts = True

    def __init__(self, draft_tokens: int) -> None:
        self.calibration = Calibration(fixed=True)
        self.max_depth = self.max_nodes = draft_tokens

    def draft_budget(self, base_rows: int, requests: int, spare_rows: int) -> DraftBudget:
        costs_in_tokens = array("d", [0]) * min(spare_rows, requests * self.max_nodes)
        curves = self.calibration.model_curve(True), self.calibration.model_curve(False)
        return DraftBudget(
            self._WAIT_SECONDS, 0.0, costs_in_tokens, *curves, background_prefill=self.max_nodes > 0
        )

    def wants_model(self, draft_budget: DraftBudget, shortfall: Shortfall | None = None) -> bool:
        return bool(draft_budget.min_accept_probs)

    def time_to_draft_ahead(self, draft_budget: DraftBudget, rows: int) -> float:
        return self._WAIT_SECONDS if draft_budget.min_accept_probs else 0.0

    def pace(self, draft_budget: DraftBudget, waited: float) -> Pace | None:
        return None

    def observe_step(self, report: StepReport) -> None:
        pass
