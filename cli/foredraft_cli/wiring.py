"""Puts drafters and verifiers together. Importing it imports torch."""

import logging
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing
from dataclasses import replace

from foredraft_cli.default_head import load_default_head
from foredraft_cli.fetching import DrafterFiles, VerifierFiles
from foredraft_cli.flag_groups import VerifierFlags
from foredraft_cli.flags import Weights
from foredraft_cli.loading import Compute, choose_batch, load_hidden_state_drafter, load_runner, load_target
from foredraft_common import rpc
from foredraft_common.grammars import Grammars
from foredraft_common.lifecycle import Service
from foredraft_common.settings import PodSettings
from foredraft_drafter.draft_model.proposer import DraftModelProposer
from foredraft_drafter.hidden_states.assistant import AssistantProposer
from foredraft_drafter.hidden_states.proposer import HiddenStateProposer
from foredraft_drafter.lookup import LookupProposer
from foredraft_drafter.serving.hidden_state_drafter import HiddenStateDrafter
from foredraft_drafter.serving.server import Drafter, serve_drafter
from foredraft_drafter.serving.standby import stand_by
from foredraft_engine.backends.choice import GPU_MAX_OUTPUTS
from foredraft_engine.hidden_state_wire import read_hidden_state_format
from foredraft_engine.lora_limits import LoraLimits
from foredraft_engine.pod import link_host
from foredraft_engine.proposer import Proposer
from foredraft_engine.runner import Runner
from foredraft_engine.step_costs import StepCosts
from foredraft_kv.transfer.buffers import TransferBuffers
from foredraft_verifier.metrics import VerifierMetrics
from foredraft_verifier.serving.server import serve_verifier
from foredraft_verifier.spec_decode.controller import AdaptiveController, Controller, FixedController
from foredraft_verifier.spec_decode.hidden_state_feed import HiddenStateSource
from foredraft_verifier.spec_decode.remote_proposer import RemoteProposer
from foredraft_verifier.spec_decode.speculator import Speculator
from foredraft_verifier.verifier import Verifier

_log = logging.getLogger(__name__)
_PROBED_PREFILL_TOKENS = 64


def run_drafter(
    files: DrafterFiles,
    name: str,
    endpoint: rpc.Endpoint,
    compute: Compute,
    settings: PodSettings,
    *,
    overlap: bool,
) -> AbstractAsyncContextManager[Service]:
    if not files.draft:
        assert files.target
        _log.warning(
            "%s runs inside the verifiers, so this pod idles: the placement should be colocated", name
        )
        return stand_by(files.target, name, endpoint, settings)
    drafter: Drafter
    if files.target:
        drafter = HiddenStateDrafter(
            load_hidden_state_drafter(files.draft, files.target, compute), files.target
        )
    else:
        drafter = DraftModelProposer(load_runner(files.draft, compute))
    return serve_drafter(drafter, name, endpoint, settings, overlap=overlap)


def _load_colocated(
    files: VerifierFiles, compute: Compute
) -> DraftModelProposer | HiddenStateProposer | None:
    if files.draft and files.hidden_states:
        return load_hidden_state_drafter(files.draft, files.target, compute)
    return DraftModelProposer(load_runner(files.draft, compute)) if files.draft else None


@asynccontextmanager
async def run_verifier(
    files: VerifierFiles,
    name: str,
    endpoint: rpc.Endpoint,
    compute: Compute,
    settings: PodSettings,
    flags: VerifierFlags,
    *,
    draft_weights: Weights,
    prefill_only: bool,
) -> AsyncIterator[Service]:
    """Serves until the context is left."""
    folder, transfer_buffers = files.target, TransferBuffers()
    lora = LoraLimits(flags.max_loras, flags.max_lora_rank) if flags.max_loras else None
    compute = replace(compute, insecure=endpoint.insecure, link_host=link_host(endpoint, settings), lora=lora)
    colocated: Proposer | None = None
    head = offer = None
    if files.by_default:
        head, compute = load_default_head(files, compute, draft_weights)
    elif not files.has_assistant:
        colocated = _load_colocated(files, replace(compute, weights=draft_weights))
    if compute.hidden_states and not (colocated or files.has_assistant):
        offer = HiddenStateSource(read_hidden_state_format(compute.hidden_states, folder), transfer_buffers)
    with load_target(folder, compute) as runner:
        if files.draft and files.has_assistant:
            assert isinstance(runner, Runner)
            colocated = AssistantProposer(files.draft, runner)
            _log.info("loaded the assistant beside the served model")
        costs, metrics = StepCosts.measure(runner), VerifierMetrics()
        controller: Controller = (
            AdaptiveController(costs) if flags.draft_tokens is None else FixedController(flags.draft_tokens)
        )
        with closing(
            RemoteProposer(runner.tokenizer_hash, metrics.late_drafts.inc, offer, runner.gpus)
        ) as remote:
            drafter: Proposer = colocated or remote
            max_outputs = GPU_MAX_OUTPUTS if runner.on_gpu else None
            lookup = None if flags.no_lookup else LookupProposer()
            speculator = Speculator(
                controller, runner.config.vocab_size, lookup, drafter, metrics, max_outputs, head
            )
            step_tokens, max_running = choose_batch(runner.on_gpu, flags.step_tokens, flags.max_num_seqs)
            if isinstance(colocated, DraftModelProposer):
                colocated.set_prefill_budget(step_tokens)
            verifier = Verifier(runner, speculator, step_tokens, max_running, metrics)
            verifier.prefill_cost.record(_PROBED_PREFILL_TOKENS, costs.seconds(_PROBED_PREFILL_TOKENS))
            async with serve_verifier(
                verifier,
                Grammars(folder),
                name,
                endpoint,
                settings,
                max_requests=flags.max_requests,
                prefill_only=prefill_only,
                transfer_buffers=transfer_buffers,
            ) as service:
                yield service
