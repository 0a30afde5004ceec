"""The promise, through the real verifier: drafts and batches change no token and no log probability."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch

from foredraft_cli.gpu_check.models import load, shape_for
from foredraft_cli.gpu_check.part import Checks, Finding
from foredraft_cli.gpu_check.workload import Answer, ScriptedProposer, Workload, make_requests
from foredraft_drafter.draft_model.proposer import DraftModelProposer
from foredraft_engine.backends.cuda.backend import CudaBackend
from foredraft_engine.backends.cuda.checks.compare import Mismatch
from foredraft_engine.proposer import Proposer
from foredraft_engine.step_costs import StepCosts
from foredraft_kv import blocks_for

_SETTINGS = (
    {"temperature": 0},
    {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1},
    {"temperature": 1},
)
# Steps that cost nothing, so that the draft model grows its trees as far as it may.
_COSTS = {1: 1e-9}


class _Comparison:
    """Plain decoding, one request at a time, to compare batches with."""

    def __init__(self, device: torch.device, *, int8: bool) -> None:
        # On a GPU the answers cross the border of one of attention's splits.
        count, length, self._tokens = (24, 240, 40) if device.type == "cuda" else (2, 3, 6)
        self._device, self._shape = device, shape_for(device, 4)
        self._blocks = count * blocks_for(2 * length + self._tokens + 32)
        self._runner = load(self._shape, CudaBackend(device, int8=int8, kv_int8=int8), self._blocks, device)
        self.plain: list[Answer] = []
        for prompt, params in make_requests(self._runner, count, length, _SETTINGS):
            workload = Workload(self._runner, StepCosts(_COSTS), "off")
            self.plain.append(workload.submit(prompt, params, self._tokens, logprobs=2))
            workload.finish()

    def with_trees(self) -> Finding:
        return self._compare(ScriptedProposer(self.plain, 0.9, trees=True))

    def with_draft_model(self) -> Finding:
        """The target's own weights at 8 bits, which mostly agree with it."""
        runner = load(self._shape, CudaBackend(self._device, int8=True), self._blocks, self._device)
        return self._compare(DraftModelProposer(runner, StepCosts(_COSTS)))

    def _compare(self, drafter: Proposer) -> Finding:
        workload = Workload(self._runner, StepCosts(_COSTS), "auto", drafter, draft_tokens=8)
        answers = [workload.submit(one.prompt, one.params, self._tokens, logprobs=2) for one in self.plain]
        workload.finish()
        return require_same_answers(answers, self.plain)


def require_same_answers(answers: Sequence[Answer], plain: Sequence[Answer]) -> Finding:
    for answer, expected in zip(answers, plain, strict=True):
        for at, (ours, theirs) in enumerate(zip(answer.logprobs, expected.logprobs, strict=True)):
            if ours != theirs:
                raise Mismatch(f"token {at} under {answer.params} is {ours}, and in plain decoding {theirs}")
    tokens, accepted = sum(len(one.logprobs) for one in answers), sum(one.accepted for one in answers)
    # Right text would hide a drafter that is never used.
    if accepted < tokens / 4:
        raise Mismatch(f"only {accepted} of {tokens} tokens were accepted drafts")
    return Finding(f"{tokens} tokens, {accepted} of them drafts, equal plain decoding's")


def checks(device: torch.device) -> Checks:
    comparison: Callable[[], _Comparison] = cache(partial(_Comparison, device, int8=False))
    return {
        "trees": lambda: comparison().with_trees(),
        "draft-model": lambda: comparison().with_draft_model(),
        "int8": lambda: _Comparison(device, int8=True).with_trees(),
    }
