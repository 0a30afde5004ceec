"""Gathers drafts for a step, keeps the nodes worth a row, and tells the controller how they fared."""

import logging
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from foredraft_engine.proposer import Draft, DraftBudget, Proposer, count_worth_verifying
from foredraft_verifier.scheduling.request import Request, StepOutput
from foredraft_verifier.scheduling.scheduler import Scheduler
from foredraft_verifier.spec_decode.candidates import Candidate, CandidateTree, Source, to_draft
from foredraft_verifier.spec_decode.controller import Controller, StepReport

if TYPE_CHECKING:
    from foredraft_verifier.metrics import VerifierMetrics

_log = logging.getLogger(__name__)
_FREE_SOURCES = Source.LOOKUP | Source.GRAMMAR


def _may_use_model(request: Request) -> bool:
    return request.speculation == "auto"


@dataclass
class _Step:
    base_rows: int
    decoding: list[Request]
    half: bool
    trees: dict[Request, CandidateTree] = field(default_factory=dict)
    verified: dict[Request, list[Candidate]] = field(default_factory=dict)
    model_seconds: float | None = None
    draft_seconds: float = 0.0


class Speculator:
    def __init__(
        self,
        controller: Controller,
        vocab_size: int,
        lookup: Proposer | None,
        model: Proposer | None,
        metrics: "VerifierMetrics",
        max_outputs: int | None = None,
    ) -> None:
        """Drafts never bring a step above `max_outputs` rows of logits."""
        self.max_outputs = max_outputs
        self.is_on: Callable[[], bool] = lambda: True
        self._metrics = metrics
        self._controller = controller
        self._vocab_size = vocab_size
        self._lookup = lookup
        self._model = model
        self._deferred: list[Request] = []
        self._min_accept_probs: Sequence[float] = ()
        # The step being drafted for, and all that have yet to be learnt from, the oldest first.
        self._step = _Step(0, [], half=False)
        self._pending_steps: deque[_Step] = deque()

    def release(self, request: Request) -> None:
        for proposer in (self._lookup, self._model):
            if proposer:
                proposer.release(request.id)

    def change_drafter(self, request: Request, address: str) -> None:
        if address != request.drafter:
            if self._model:
                self._model.release(request.id)
            request.drafter_kv_source, request.drafter = request.drafter, address

    def split_batch(self, rows: dict[Request, int]) -> dict[Request, int]:
        """Returns the planned rows, or half of them if the drafter can use the time for the other half."""
        deferred, self._deferred = set(self._deferred), []
        overlapping = self._model and self._model.drafts_ahead and len(rows) > 1 and self.is_on()
        if not (overlapping and self._controller.wants_drafts):
            return rows
        if not (all(request.pending == 1 for request in rows) and self._controller.wants_halves(len(rows))):
            return rows
        queue = sorted(rows, key=lambda request: request not in deferred)
        count = (len(queue) + 1) // 2
        self._deferred = queue[count:]
        return dict.fromkeys(queue[:count], 1)

    def draft(
        self, rows: Mapping[Request, int], scheduler: Scheduler, *, half: bool = False
    ) -> dict[Request, Draft]:
        """Returns the drafts to verify beside the planned `rows`, with their slots reserved."""
        if half:
            self._deferred = []
        decoding = [request for request in rows if request.pending == 1]
        self._step = step = _Step(sum(rows.values()), decoding, half or bool(self._deferred))
        self._pending_steps.append(step)
        if not self.is_on():
            return {}
        if not self._controller.wants_drafts:
            # The autoscaler must still see what a drafter could do.
            self._metrics.load.count_drafting(
                sum(map(_may_use_model, decoding)), self._min_accept_probs, 0, 0
            )
            return {}
        began = time.perf_counter()
        step.trees = {
            request: CandidateTree(
                min(self._controller.max_depth, request.room - 1),
                self._vocab_size,
                request.seq_data.params.end_token_ids,
            )
            for request in step.decoding
            if request.speculation != "off" and request.room > 1
        }
        drafts = {}
        if step.trees:
            spare = scheduler.step_tokens - step.base_rows
            if self.max_outputs:
                outputs = sum(count if request.is_scoring else 1 for request, count in rows.items())
                spare = min(spare, self.max_outputs - outputs)
            draft_budget = self._controller.draft_budget(step.base_rows, len(rows), spare)
            self._min_accept_probs = draft_budget.min_accept_probs
            self._gather(draft_budget)
            for request, nodes in self._select(draft_budget).items():
                step.verified[request] = nodes[: scheduler.reserve_draft(request, len(nodes))]
                drafts[request] = to_draft(step.verified[request])
            step.draft_seconds = time.perf_counter() - began
        self._prefetch(rows, scheduler)
        return drafts

    def learn(
        self,
        outputs: Mapping[Request, StepOutput],
        rows: int,
        seconds: float,
        host_seconds: float,
        hidden_seconds: float,
    ) -> None:
        """Takes the outcomes of steps in the order in which they were drafted for.

        `host_seconds` includes the drafting. Up to `hidden_seconds` of it passed while the device was busy.
        """
        step, began = self._pending_steps.popleft(), time.perf_counter()
        self._count_drafts(step, outputs)
        model_tokens = 0
        for request, tree in step.trees.items():
            output = outputs[request]
            lookup_foresaw = True
            # Nodes that got no row are judged too, so a proposer that was written off can recover.
            for node, token in tree.visited_by([sample.token for sample in output.samples]):
                model_hits = []
                for child, kind in node.proposals():
                    self._controller.observe_guess(kind, child.confidence, child.token == token)
                    if Source.MODEL in child.proposed_by:
                        model_hits.append(child.token == token)
                if model_hits:
                    self._controller.observe_model(any(model_hits))
                if node.depth:
                    lookup_foresaw &= bool(node.proposed_by & _FREE_SOURCES)
                    model_tokens += not lookup_foresaw
        tokens = sum(len(outputs[request].samples) for request in step.decoding)
        exposed = max(0.0, 1 - hidden_seconds / host_seconds) if host_seconds else 0.0
        learn_seconds = time.perf_counter() - began if step.trees else 0.0
        report = StepReport(
            step.base_rows,
            rows,
            seconds,
            len(step.decoding),
            tokens,
            step.model_seconds,
            model_tokens,
            step.half,
            exposed * (step.draft_seconds + learn_seconds),
            exposed * max(0.0, host_seconds - step.draft_seconds),
        )
        _log.debug("at %.4f %s", time.perf_counter(), report)
        self._controller.observe_step(report)
        self._metrics.load.count_decode_steps(report.decoding, seconds, tokens, model_tokens)

    def _count_drafts(self, step: _Step, outputs: Mapping[Request, StepOutput]) -> None:
        if step.model_seconds is not None:
            self._metrics.draft_wait_seconds.observe(step.model_seconds)
        for request, nodes in step.verified.items():
            tokens = [sample.token for sample in outputs[request].samples]
            right = {node.children.get(token) for node, token in step.trees[request].visited_by(tokens)}
            for node in nodes:
                self._metrics.count_draft(node.proposed_by, node.depth, node in right)

    def _prefetch(self, rows: Mapping[Request, int], scheduler: Scheduler) -> None:
        """Gives the draft model work for the time of this step."""
        depths = dict.fromkeys(self._deferred, self._controller.max_depth)
        prefilling = [request for request in rows if request.pending > 1]
        batch = min(len(scheduler), scheduler.step_tokens)
        if (
            prefilling
            and self._controller.draft_budget(batch, batch, scheduler.step_tokens - batch).background_prefill
        ):
            depths |= dict.fromkeys(prefilling, 0)
        requests = [
            request.to_draft_request(depth, Draft())
            for request, depth in depths.items()
            if _may_use_model(request)
        ]
        if self._model:
            self._model.prefetch(requests)

    def _gather(self, draft_budget: DraftBudget) -> None:
        if not draft_budget.min_accept_probs:
            return
        if self._lookup:
            self._propose(self._lookup, Source.LOOKUP, list(self._step.trees), draft_budget)
        self._constrain(draft_budget)
        requests = [request for request in self._step.trees if _may_use_model(request)]
        drafted = 0
        if self._model and requests and self._controller.wants_model(draft_budget):
            started = time.perf_counter()
            drafted = self._propose(self._model, Source.MODEL, requests, draft_budget)
            self._step.model_seconds = time.perf_counter() - started
            self._constrain(draft_budget)
        self._metrics.load.count_drafting(
            len(requests), draft_budget.min_accept_probs, drafted, self._step.model_seconds or 0
        )

    def _constrain(self, draft_budget: DraftBudget) -> None:
        limit = min(len(draft_budget.min_accept_probs), 2 * self._controller.max_nodes)
        for request, tree in self._step.trees.items():
            if request.constraint:
                tree.constrain(
                    request.constraint, self._controller.prob, draft_budget.min_accept_probs[0], limit
                )

    def _propose(
        self, proposer: Proposer, source: Source, requests: Sequence[Request], draft_budget: DraftBudget
    ) -> int:
        """Returns how many of the requests got a draft."""
        draft_requests, drafted = [], 0
        for request in requests:
            tree = self._step.trees[request]
            hint = to_draft([node for node in tree.nodes if node.prob > draft_budget.min_accept_probs[0]])
            draft_requests.append(request.to_draft_request(tree.max_depth, hint))
        for request, draft in zip(requests, proposer.propose(draft_requests, draft_budget), strict=True):
            if draft:
                self._step.trees[request].merge(draft, source)
                self._step.trees[request].rate(self._controller.prob)
                drafted += 1
        return drafted

    def _select(self, draft_budget: DraftBudget) -> dict[Request, list[Candidate]]:
        # The sorts are stable and no child is likelier than its parent, so any prefix is a tree.
        ranked = [
            (request, node)
            for request, tree in self._step.trees.items()
            for node in sorted(tree.nodes, key=lambda node: -node.prob)[: self._controller.max_nodes]
        ]
        ranked.sort(key=lambda pair: -pair[1].prob)
        selected: dict[Request, list[Candidate]] = {}
        for request, node in ranked[
            : count_worth_verifying([node.prob for _, node in ranked], draft_budget.min_accept_probs)
        ]:
            selected.setdefault(request, []).append(node)
        return selected
