"""Puts drafters and verifiers together. Importing it imports torch."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from copy import deepcopy
from dataclasses import replace

from foredraft import rpc
from foredraft.grammars import Grammars
from foredraft.lifecycle import Service
from foredraft.model_files import check_same_tokenizer, locate
from foredraft.settings import PodSettings
from foredraft_cli.flags import Weights
from foredraft_cli.loading import Compute, choose_batch, load_runner, load_target
from foredraft_drafter.draft_model import DraftModelProposer
from foredraft_drafter.lookup import LookupProposer
from foredraft_engine.proposer import Proposer
from foredraft_engine.runner import Model
from foredraft_engine.step_costs import StepCosts
from foredraft_verifier.controller import AdaptiveController, Controller, FixedController
from foredraft_verifier.halves import Halves
from foredraft_verifier.metrics import VerifierMetrics
from foredraft_verifier.remote_proposer import RemoteProposer
from foredraft_verifier.server import serve_verifier
from foredraft_verifier.speculator import Speculator
from foredraft_verifier.verifier import Verifier

_PROBED_PREFILL_TOKENS = 64
# The KV cache leaves a GPU working space for no more: a row of logits can take 0.6 MB, thrice over on ranks.
_GPU_MAX_OUTPUTS = 1024


def load_draft_model(model: str, compute: Compute) -> DraftModelProposer:
    return DraftModelProposer(load_runner(locate(model, weights=True), compute))


def can_overlap(model: Model, colocated: Model | None) -> bool:
    """Whether planning can go on during a step. It must need neither the step's cores nor its GPU's queue."""
    shares_gpu = colocated and colocated.on_gpu and colocated.storage.device == model.storage.device
    return model.on_gpu and not shares_gpu


@asynccontextmanager
async def run_verifier(
    model: str,
    name: str,
    endpoint: rpc.Endpoint,
    compute: Compute,
    settings: PodSettings,
    *,
    step_tokens: int | None,
    draft_tokens: int | None,
    colocated_draft: str | None,
    draft_weights: Weights,
    max_requests: int,
    prefill_only: bool,
) -> AsyncIterator[Service]:
    """Serves until the context is left."""
    folder = locate(model, weights=True)
    colocated = None
    if colocated_draft:
        check_same_tokenizer(folder, locate(colocated_draft, weights=False))
        colocated = load_draft_model(colocated_draft, replace(compute, weights=draft_weights))
    with load_target(folder, replace(compute, insecure=endpoint.insecure)) as runner:
        costs, metrics = StepCosts.measure(runner), VerifierMetrics()
        controller: Controller = (
            AdaptiveController(costs) if draft_tokens is None else FixedController(draft_tokens)
        )
        with closing(RemoteProposer(runner.tokenizer_hash, metrics.late_drafts.inc)) as remote:
            drafter: Proposer = colocated or remote
            max_outputs = _GPU_MAX_OUTPUTS if runner.on_gpu else None
            speculator = Speculator(
                controller, runner.config.vocab_size, LookupProposer(), drafter, metrics, max_outputs
            )
            step_tokens, max_running = choose_batch(runner.on_gpu, step_tokens)
            halves = (
                Halves(deepcopy(costs))
                if can_overlap(runner, colocated.runner if colocated else None)
                else None
            )
            verifier = Verifier(runner, speculator, step_tokens, max_running, metrics, halves)
            verifier.prefill_pace.record(_PROBED_PREFILL_TOKENS, costs.seconds(_PROBED_PREFILL_TOKENS))
            async with serve_verifier(
                verifier,
                Grammars(folder),
                name,
                endpoint,
                settings,
                max_requests=max_requests,
                prefill_only=prefill_only,
            ) as service:
                yield service
