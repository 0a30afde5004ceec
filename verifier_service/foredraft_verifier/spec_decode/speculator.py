"""Gathers drafts for a step, keeps the nodes worth a row, and tells the controller how they fared."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

import numpy as np

from foredraft_engine import _batch
from foredraft_engine.proposer import NO_HINT, Draft, DraftBudget, DraftRequest, Drafts, Proposer
from foredraft_verifier.constraint import Constraint
from foredraft_verifier.scheduling.request import Request
from foredraft_verifier.scheduling.scheduler import Scheduler
from foredraft_verifier.spec_decode.controller import Controller, Shortfall, StepReport

if TYPE_CHECKING:
    from foredraft_verifier.metrics import VerifierMetrics

_log = logging.getLogger(__name__)
# A remote drafter that is not asked for so many steps gets their hidden states anyway, during the last. So
# its next draft has few to wait for.
_UNFED_STEPS = 8


class DraftsAhead(NamedTuple):
    """Drafts of what followed some requests when their sequences had these lengths."""

    request_ids: list[int]
    lengths: list[int]
    drafts: Drafts


@runtime_checkable
class AheadProposer(Protocol):
    """A proposer that may be able to draft while the verifier runs a step, without slowing it."""

    @property
    def drafts_ahead(self) -> bool: ...

    @property
    def shortest_wait(self) -> float:
        """The seconds until the drafts of a single step of the draft model would arrive."""

    def start_ahead(self, requests: Sequence[DraftRequest], draft_budget: DraftBudget) -> None: ...

    def collect_ahead(self) -> Iterable[DraftsAhead]:
        """Returns what has arrived, or does within a moment."""


@runtime_checkable
class DetachedProposer(Protocol):
    """A proposer that works elsewhere, so that the host is free while it drafts."""

    def start_proposing(
        self, requests: Sequence[DraftRequest], draft_budget: DraftBudget
    ) -> Callable[[], Drafts]:
        """Returns a call that waits for what `propose` would return."""


@dataclass(slots=True)
class SpeculativeStep:
    """One step's requests, with their drafts and what those cost."""

    rows: dict[Request, int]
    verification: "_batch.Verification[Request]"
    masks: Mapping[Request, Callable[[tuple[int, ...]], bytes]]
    # The decoding requests that may use the draft model, and how many it had a draft for.
    modelled: list[Request] = field(default_factory=list)
    drafted: int = 0
    draft_budget: DraftBudget | None = None
    model_seconds: float | None = None
    draft_seconds: float = 0.0
    drafts_ahead: list[Drafts] = field(default_factory=list)
    asked_ahead: bool = False


def _using_model(requests: Iterable[Request]) -> list[Request]:
    return [request for request in requests if request.speculation == "auto"]


class Speculator:
    def __init__(
        self,
        controller: Controller,
        vocab_size: int,
        lookup: Proposer | None,
        model: Proposer | None,
        metrics: "VerifierMetrics",
        max_outputs: int | None = None,
        fallback: Proposer | None = None,
    ) -> None:
        """Drafts never bring a step above `max_outputs` rows of logits.

        `fallback` stands in for a remote `model` in the steps in which no request has a drafter.
        """
        self.max_outputs = max_outputs
        self.is_on: Callable[[], bool] = lambda: True
        self.draft_counts = np.zeros(_batch.COUNTS_SHAPE, np.int64)
        metrics.report_drafts(self.draft_counts)
        self._metrics = metrics
        self._controller = controller
        self._vocab_size = vocab_size
        self._lookup = lookup
        self._preferred, self._fallback = model, fallback
        self._use(fallback or model)
        self._unfed_steps = 0
        self._asked_ahead: dict[int, Request] = {}
        self._min_accept_probs: Sequence[float] = ()

    def _use(self, model: Proposer | None) -> None:
        self._model = model
        self._ahead = model if isinstance(model, AheadProposer) else None
        self._detached = model if isinstance(model, DetachedProposer) else None

    def release(self, request: Request) -> None:
        self._asked_ahead.pop(request.id, None)
        for proposer in (self._lookup, self._preferred, self._fallback):
            if proposer:
                proposer.release(request.id)

    def change_drafter(self, request: Request, address: str) -> None:
        if address != request.drafter:
            if self._preferred:
                self._preferred.release(request.id)
            request.drafter_kv_source, request.drafter = request.drafter, address

    def draft(
        self, rows: dict[Request, int], scheduler: Scheduler, before_waiting: Callable[[], None]
    ) -> SpeculativeStep:
        """Chooses the drafts to verify beside the planned `rows`, and reserves their slots."""
        if self._fallback:
            model = self._preferred if any(one.drafter for one in rows) else self._fallback
            if model is not self._model:
                self._use(model)
        controller = self._controller
        verification = _batch.Verification(
            rows, controller.calibration, self._vocab_size, scheduler.slot_limit
        )
        # One pass, since most requests are ordinary.
        unusual = [one for one in rows if one.constraint or one.speculation != "auto"]
        step = SpeculativeStep(
            rows, verification, {one: one.constraint.mask for one in unusual if one.constraint}
        )
        if not self.is_on():
            return step
        step.modelled = _using_model(rows) if unusual else list(rows)
        if not controller.wants_drafts:
            return step
        began = time.perf_counter()
        speculating = [one for one in rows if one.speculation != "off"] if unusual else step.modelled
        requests = verification.open_trees(speculating, controller.max_depth)
        step.modelled = _using_model(requests) if unusual else requests
        if requests:
            spare = self._spare_rows(scheduler, verification.base_rows, verification.base_outputs)
            step.draft_budget = budget = controller.draft_budget(verification.base_rows, len(rows), spare)
            self._min_accept_probs = thresholds = budget.min_accept_probs
            if thresholds:
                began += self._gather(step, requests, budget, before_waiting)
                pace = controller.pace(budget, step.model_seconds or 0)
                for request, slots in verification.select(thresholds, controller.max_nodes, pace):
                    scheduler.reserve_draft(request, slots)
            step.draft_seconds = time.perf_counter() - began
        # A drafter that reads hidden states would have to wait for the step, so it gets them now.
        if not (self._ahead and self._ahead.drafts_ahead):
            self._prefetch(scheduler, self._unfed(step))
        return step

    def draft_ahead(self, step: SpeculativeStep, rows: int, scheduler: Scheduler) -> None:
        """While a step of so many rows runs, has the draft model work on what may follow it."""
        if not (self._ahead and self._ahead.drafts_ahead and self._controller.wants_drafts and self.is_on()):
            return
        self._prefetch(scheduler)
        starting = [one for one in scheduler.prefilling if step.rows.get(one) == one.pending and one.room > 2]
        if not (requests := step.modelled + _using_model(starting)):
            return
        budget = step.draft_budget
        if scheduler.prefilling or not budget:
            budget = self._decoding_budget(len(step.rows), scheduler)
        if seconds := self._controller.time_to_draft_ahead(budget, rows):
            self._asked_ahead |= {request.id: request for request in requests}
            step.asked_ahead = True
            self._ahead.start_ahead(self._draft_requests(step, requests), replace(budget, seconds=seconds))

    def learn(
        self, step: SpeculativeStep, outcome: "_batch.Outcome[Request]", rows: int, seconds: float, gap: float
    ) -> None:
        """`gap` is the time for which the device waited for the host before the step, drafting included."""
        verification, load = step.verification, self._metrics.load
        report = StepReport(
            verification.base_rows,
            rows,
            seconds,
            verification.decoding,
            outcome.decoded_tokens,
            step.model_seconds,
            outcome.model_tokens,
            step.draft_seconds,
            max(0.0, gap - step.draft_seconds),
            step.asked_ahead,
        )
        _log.debug("at %.4f %s", time.perf_counter(), report)
        self._controller.observe_step(report)
        if step.model_seconds is not None:
            self._metrics.draft_wait_seconds.observe(step.model_seconds)
        load.count_decode_steps(report.decoding, seconds, report.tokens, report.model_tokens)
        # Also while drafting is paused, since the autoscaler must still see what a drafter could do.
        if draftable := min(len(step.modelled), report.decoding):
            # A draft that came in time counts even if it missed, since more drafters would not help.
            drafted = min(draftable, max(step.drafted, sum(map(Drafts.count_filled, step.drafts_ahead))))
            load.count_drafting(draftable, self._min_accept_probs, drafted, step.model_seconds or 0)

    def _spare_rows(self, scheduler: Scheduler, rows: int, outputs: int) -> int:
        spare = scheduler.step_tokens - rows
        return max(0, min(spare, self.max_outputs - outputs) if self.max_outputs else spare)

    def _decoding_budget(self, requests: int, scheduler: Scheduler) -> DraftBudget:
        """For a step in which all of so many requests decode."""
        return self._controller.draft_budget(
            requests, requests, self._spare_rows(scheduler, requests, requests)
        )

    def _unfed(self, step: SpeculativeStep) -> list[Request]:
        """The decoding requests whose hidden states a remote drafter is to get during the step."""
        reads = self._detached and step.modelled and step.modelled[0].read_hidden_states
        self._unfed_steps = self._unfed_steps + 1 if reads and step.model_seconds is None else 0
        return step.modelled if self._unfed_steps % _UNFED_STEPS == _UNFED_STEPS - 1 else []

    def _prefetch(self, scheduler: Scheduler, decoding: Sequence[Request] = ()) -> None:
        """Lets the proposers read the prompts that the step reads."""
        prefilling = [one for one in scheduler.prefilling if one.speculation != "off"]
        if self._lookup:
            self._lookup.prefetch([request.lookup_request for request in prefilling])
        if self._model:
            batch = min(len(scheduler), scheduler.step_tokens)
            fed = dict.fromkeys([*_using_model(prefilling), *decoding])
            wanted = fed and self._decoding_budget(batch, scheduler).background_prefill
            self._model.prefetch([one.to_draft_request(0, NO_HINT) for one in fed if wanted])

    def _gather(
        self,
        step: SpeculativeStep,
        requests: list[Request],
        budget: DraftBudget,
        before_waiting: Callable[[], None],
    ) -> float:
        """Returns the seconds that `before_waiting` took."""
        verification, floor = step.verification, budget.min_accept_probs[0]
        if self._lookup:
            drafts = Drafts.of(self._lookup.propose([one.lookup_request for one in requests], budget))
            verification.merge(requests, _batch.LOOKUP, [], *drafts.arrays)
        self._constrain(step, budget)
        if not (self._model and step.modelled):
            return 0.0
        verification.note_hints(floor)
        shortfall, other_seconds = None, 0.0
        if self._ahead and self._ahead.drafts_ahead:
            for request_ids, lengths, drafts in self._ahead.collect_ahead():
                asked = [self._asked_ahead.get(request_id) for request_id in request_ids]
                step.drafted += verification.merge(asked, _batch.MODEL, lengths, *drafts.arrays)
                step.drafts_ahead.append(drafts)
            shortfall = Shortfall(
                verification.unexpanded_prob(step.modelled, floor), self._ahead.shortest_wait
            )
        if verification.can_wait and self._controller.wants_model(budget, shortfall):
            began = time.perf_counter()
            # A drafter that reads hidden states is quick, so the host's other work can wait for the step.
            if not (self._detached or step.modelled[0].read_hidden_states):
                before_waiting()
            other_seconds = (asked_at := time.perf_counter()) - began
            wanted = self._draft_requests(step, step.modelled)
            if self._detached:
                collect = self._detached.start_proposing(wanted, budget)
                before_waiting()
                drafts = collect()
            else:
                drafts = Drafts.of(self._model.propose(wanted, budget))
            step.drafted += verification.merge(step.modelled, _batch.MODEL, [], *drafts.arrays)
            step.model_seconds = time.perf_counter() - asked_at
        if step.drafted:
            self._constrain(step, budget)
        return other_seconds

    def _constrain(self, step: SpeculativeStep, budget: DraftBudget) -> None:
        if not step.masks:
            return
        verification, floor = step.verification, budget.min_accept_probs[0]
        limit = min(len(budget.min_accept_probs), 2 * self._controller.max_nodes)
        drafts = {
            one.constraint: children
            for one in step.masks
            if one.constraint and (children := verification.children_by_path(one, floor, limit)) is not None
        }
        Constraint.explore(drafts, min(limit, self._controller.max_depth))
        for request, mask in step.masks.items():
            verification.constrain(request, mask, floor, limit)

    def _draft_requests(self, step: SpeculativeStep, requests: list[Request]) -> list[DraftRequest]:
        hints = {request: Draft.chain(*hint) for request, hint in step.verification.hints().items()}
        depth = self._controller.max_depth
        return [one.to_draft_request(min(depth, one.room - 1), hints.get(one, NO_HINT)) for one in requests]
