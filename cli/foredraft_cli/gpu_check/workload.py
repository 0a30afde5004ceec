"""Runs requests through a real verifier in this process."""

import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from foredraft.errors import ForedraftError
from foredraft_common.sampling_params import SamplingParams
from foredraft_drafter.lookup import LookupProposer
from foredraft_engine.backends.choice import GPU_MAX_OUTPUTS, GPU_MAX_RUNNING, GPU_STEP_TOKENS
from foredraft_engine.proposer import Draft, DraftBudget, DraftRequest, Drafts, Proposer
from foredraft_engine.runner import Runner
from foredraft_engine.sampling import SamplerOutput, SequenceData
from foredraft_engine.step_costs import StepCosts
from foredraft_verifier.scheduling.request import Request, Speculation, StepOutput
from foredraft_verifier.spec_decode.controller import AdaptiveController, FixedController
from foredraft_verifier.spec_decode.speculator import Speculator
from foredraft_verifier.verifier import Verifier

_SCRIPTED_DEPTH = 6


class _NoMetrics:
    """Stands in for `VerifierMetrics`, which needs prometheus-client."""

    def __getattr__(self, name: str) -> "_NoMetrics":
        setattr(self, name, self)
        return self

    def __call__(self, *arguments: object) -> "_NoMetrics":
        return self


@dataclass
class Answer:
    prompt: Sequence[int]
    params: SamplingParams
    tokens: list[int] = field(default_factory=list)
    logprobs: list[SamplerOutput] = field(default_factory=list)
    accepted: int = 0
    decode_steps: int = 0

    def take(self, output: StepOutput | ForedraftError) -> None:
        if isinstance(output, ForedraftError):
            raise output
        self.tokens += output.tokens
        self.logprobs += output.logprobs
        self.accepted += output.accepted
        self.decode_steps += 1


class ScriptedProposer:
    """Knows the answers, and gets each token right with a given chance. Its time is that of a lookup."""

    def __init__(self, answers: Sequence[Answer], accuracy: float, *, trees: bool = False) -> None:
        """With `trees`, the right token has a likelier, wrong sibling. Seeds tell the answers apart."""
        self._tokens = {answer.params.seed: answer.tokens for answer in answers}
        self._accuracy = accuracy
        self._trees = trees
        self._random = random.Random(0)

    def prefetch(self, requests: Sequence[DraftRequest]) -> None:
        pass

    def release(self, request_id: int) -> None:
        pass

    def propose(self, requests: Sequence[DraftRequest], draft_budget: DraftBudget) -> Drafts:
        return Drafts.of(map(self._draft, requests))

    def _draft(self, request: DraftRequest) -> Draft:
        seq_data, draft, parent = request.seq_data, Draft(), -1
        future = self._tokens[seq_data.params.seed][seq_data.output_length :]
        for token in future[: min(request.max_depth, _SCRIPTED_DEPTH)]:
            if self._trees:
                draft.add(token ^ 1, parent, self._accuracy)
            is_right = self._random.random() < self._accuracy
            parent = draft.add(
                token if is_right else token ^ 2, parent, self._accuracy * (1 - 0.1 * self._trees)
            )
        return draft


def make_requests(
    runner: Runner, count: int, length: int, settings: Sequence[Mapping[str, Any]]
) -> list[tuple[list[int], SamplingParams]]:
    """Random prompts. The settings take turns, and each request has its own seed."""
    generator = random.Random(count)
    return [
        (
            generator.choices(range(runner.config.vocab_size), k=length),
            SamplingParams(seed=at, **settings[at % len(settings)]),
        )
        for at in range(count)
    ]


class Workload:
    """A verifier with a GPU's defaults, and an empty prefix cache."""

    def __init__(
        self,
        runner: Runner,
        costs: StepCosts,
        speculation: Speculation,
        drafter: Proposer | None = None,
        *,
        draft_tokens: int | None = None,
    ) -> None:
        self._speculation = speculation
        metrics: Any = _NoMetrics()
        controller = FixedController(draft_tokens) if draft_tokens else AdaptiveController(costs.copy())
        speculator = Speculator(
            controller, runner.config.vocab_size, LookupProposer(), drafter, metrics, GPU_MAX_OUTPUTS
        )
        self.verifier = Verifier(runner, speculator, GPU_STEP_TOKENS, GPU_MAX_RUNNING, metrics)

    def submit(
        self, prompt: Sequence[int], params: SamplingParams, max_tokens: int, logprobs: int | None = None
    ) -> Answer:
        answer, seq_data = Answer(prompt, params), SequenceData(list(prompt), len(prompt), params, b"")
        self.verifier.add(Request(seq_data, max_tokens, answer.take, logprobs, self._speculation))
        return answer

    def finish(self) -> float:
        """Returns the seconds that it took."""
        started = time.perf_counter()
        while self.verifier.step():
            pass
        return time.perf_counter() - started
