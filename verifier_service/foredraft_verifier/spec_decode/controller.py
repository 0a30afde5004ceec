"""Decides how much to draft and to verify."""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import Protocol

from foredraft_engine.proposer import DraftBudget
from foredraft_engine.step_costs import StepCosts
from foredraft_verifier.spec_decode.calibration import Calibration
from foredraft_verifier.spec_decode.candidates import Kind, Source
from foredraft_verifier.spec_decode.drafter_throttle import DrafterThrottle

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
    """

    base_rows: int
    rows: int
    seconds: float
    decoding: int
    tokens: int
    model_seconds: float | None
    model_tokens: int
    half: bool


class Controller(Protocol):
    @property
    def max_depth(self) -> int: ...

    @property
    def max_nodes(self) -> int:
        """The most draft tokens for one request in one step."""

    def draft_budget(self, base_rows: int, requests: int, spare_rows: int) -> DraftBudget: ...

    def wants_model(self, draft_budget: DraftBudget) -> bool: ...

    def wants_halves(self, requests: int) -> bool:
        """Whether to verify half of the batch while a drafter with cores of its own works on the rest."""

    def chance(self, kind: Kind, confidence: float) -> float: ...

    def observe_guess(self, kind: Kind, confidence: float, accepted: bool) -> None: ...

    def observe_model(self, hit: bool) -> None:
        """Says whether any of the draft model's guesses after one token was right."""

    def observe_step(self, report: StepReport) -> None: ...


class AdaptiveController:
    """Aims for the most tokens a second of the whole batch.

    At the best rate R, work that takes t seconds is worth doing if it adds more than R * t tokens. That
    prices the verifier's rows and the drafter's steps alike. R and every chance are measured.
    """

    max_depth = MAX_DEPTH
    max_nodes = 2 * MAX_DEPTH

    def __init__(self, costs: StepCosts) -> None:
        self._costs = costs
        self._calibrations: defaultdict[Kind, Calibration] = defaultdict(Calibration)
        self._hit_rate, self._guesses_seen = 1.0, 0
        self._throttle = DrafterThrottle()
        self._declined = False
        # Running means of the time that plain decoding would have taken, and the time taken.
        self._plain_seconds = self._spent_seconds = costs.seconds(1)
        # A running mean of the wait for the draft model, in steps that take the whole batch.
        self._whole_batch_wait = 0.0
        self._steps_since_guess = self._steps_since_whole_batch = 0

    def _tokens_per_second(self, requests: int) -> float:
        return max(1.0, self._plain_seconds / self._spent_seconds) * requests / self._costs.seconds(requests)

    def draft_budget(self, base_rows: int, requests: int, spare_rows: int) -> DraftBudget:
        rate = self._tokens_per_second(requests)
        times = map(
            self._costs.seconds, range(base_rows, base_rows + min(spare_rows, requests * self.max_nodes) + 1)
        )
        prices = (
            max(_LOWEST_ACCEPT_PROB, rate * (after - before)) for before, after in itertools.pairwise(times)
        )
        rising = list(itertools.takewhile(lambda price: price < 1, itertools.accumulate(prices, max)))
        return DraftBudget(
            seconds=self._costs.seconds(requests),
            tokens_per_second=rate,
            min_accept_probs=rising,
            first_guess_chances=self._calibrations[_MODEL_FIRST].knots,
            later_guess_chances=self._calibrations[_MODEL_LATER].knots,
            # A probe assumes the best, or a drafter once written off would never try again.
            hit_rate=self._hit_rate if self._steps_since_guess < _PROBE_STEPS else 1.0,
            # Reading a prompt is wasted on a drafter that will seldom be worth a row.
            worth_reading=self._throttle.is_enabled
            and any(2 * price < self._hit_rate for price in rising[:1]),
        )

    def wants_model(self, draft_budget: DraftBudget) -> bool:
        if self._declined and self._steps_since_guess < _PROBE_STEPS:
            return False
        return self._throttle.is_enabled and any(
            price < draft_budget.hit_rate for price in draft_budget.min_accept_probs[:1]
        )

    def wants_halves(self, requests: int) -> bool:
        extra = 2 * self._costs.seconds((requests + 1) // 2) - self._costs.seconds(requests)
        return extra < self._whole_batch_wait and self._steps_since_whole_batch < _PROBE_STEPS

    def chance(self, kind: Kind, confidence: float) -> float:
        return self._calibrations[kind].chance(confidence)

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
        if report.decoding != report.base_rows:
            return
        waited = report.model_seconds or 0.0
        plain = self._costs.seconds(report.decoding)
        # Capped, so that one hiccup does not outweigh a good record.
        cost = min(waited * self._tokens_per_second(report.decoding), report.tokens)
        self._throttle.record_step(
            report.tokens / report.decoding, (report.model_tokens - cost) / report.decoding
        )
        if not report.half:
            self._whole_batch_wait += _STEP_WEIGHT * (waited - self._whole_batch_wait)
        self._plain_seconds += _STEP_WEIGHT * (plain * report.tokens / report.decoding - self._plain_seconds)
        self._spent_seconds += _STEP_WEIGHT * (
            self._costs.seconds(report.rows) + waited - self._spent_seconds
        )


class FixedController:
    """Verifies the same number of draft tokens at every step, first guesses first, whatever it costs."""

    _FIRST_GUESS, _LATER_GUESS = 0.999, 0.001
    _WAIT_SECONDS = 1.0

    def __init__(self, draft_tokens: int) -> None:
        self.max_depth = self.max_nodes = draft_tokens

    def draft_budget(self, base_rows: int, requests: int, spare_rows: int) -> DraftBudget:
        prices = [0.0] * min(spare_rows, requests * self.max_nodes)
        chances = [self._FIRST_GUESS] * 2, [self._LATER_GUESS] * 2
        return DraftBudget(self._WAIT_SECONDS, 0.0, prices, *chances, worth_reading=self.max_nodes > 0)

    def wants_model(self, draft_budget: DraftBudget) -> bool:
        return bool(draft_budget.min_accept_probs)

    def wants_halves(self, requests: int) -> bool:
        return False

    def chance(self, kind: Kind, confidence: float) -> float:
        overruled = Source.MODEL in kind.consulted & ~kind.proposed_by
        if overruled or not kind.first_guess:
            return self._LATER_GUESS
        return self._FIRST_GUESS if Source.MODEL in kind.proposed_by else confidence

    def observe_guess(self, kind: Kind, confidence: float, accepted: bool) -> None:
        pass

    def observe_model(self, hit: bool) -> None:
        pass

    def observe_step(self, report: StepReport) -> None:
        pass
