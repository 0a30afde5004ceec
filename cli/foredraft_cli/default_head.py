"""Runs the served model's own MTP head where nobody asked for it. So it never stops the start."""

import logging
from dataclasses import replace

import torch

from foredraft.errors import SetupError
from foredraft_cli.fetching import VerifierFiles
from foredraft_cli.flags import Weights
from foredraft_cli.loading import Compute, choose_backend, for_drafter, load_hidden_state_drafter
from foredraft_drafter.hidden_states.proposer import HiddenStateProposer
from foredraft_engine.backends.expert_share import spare_bytes
from foredraft_engine.backends.factory import DEFAULT_KV_BYTES, MAX_RUNNING, check_backend
from foredraft_engine.config import ModelConfig
from foredraft_engine.mtp_config import mtp_config

_log = logging.getLogger(__name__)
_LEAST_TOKENS = 8192


def load_default_head(
    files: VerifierFiles, compute: Compute, draft_weights: Weights
) -> tuple[HiddenStateProposer | None, Compute]:
    """Returns the head if it runs here, and how to load the served model beside it."""
    spare = _measure_spare(files, compute)
    if spare is not None and spare < 0:
        _log.warning("the MTP head is left out: the served model leaves no memory for its hidden states")
        return None, replace(compute, hidden_states=None)
    if not files.draft:
        return None, compute
    try:
        own = replace(compute, weights=draft_weights)
        own = replace(own, kv_cache_tokens=_count_tokens(files, own, spare))
        return load_hidden_state_drafter(files.draft, files.target, own), compute
    except (SetupError, torch.OutOfMemoryError) as error:
        # The hidden states stay, so that this verifier's blocks remain those of its peers.
        _log.warning("the MTP head is left out: %s", str(error))
        return None, compute


def _measure_spare(files: VerifierFiles, compute: Compute) -> int | None:
    """What the served model leaves of its device. That of a Ray cluster is not known here."""
    if compute.ray:
        return None
    check_backend(choice := choose_backend(compute))
    sizes = {"ranks": compute.tp, "ranks_here": compute.tp}
    config, tokens = ModelConfig.read(files.target), compute.kv_cache_tokens
    return spare_bytes(config, choice, tokens, hidden_states=files.hidden_states, lora=compute.lora, **sizes)


def _count_tokens(files: VerifierFiles, compute: Compute, spare: int | None) -> int | None:
    """Of the head's cache. Where it shares a device, it needs no more than the served model's will hold."""
    choice, tokens = choose_backend(for_drafter(compute)), compute.kv_cache_tokens
    if spare is None or torch.device(choice.device) != torch.device(choose_backend(compute).device):
        return tokens
    target = ModelConfig.read(files.target)
    # It is often left in floats.
    head = replace(mtp_config(target), quantisation=None)
    needed, token_bytes = head.weight_bytes(int8=choice.int8), head.kv_bytes_per_token
    if choice.on_gpu:
        # Imported late, because Triton is slow to import and may be absent.
        from foredraft_engine.backends.cuda.memory import drafter_working_bytes

        needed += drafter_working_bytes(head)
    least = tokens or min(_LEAST_TOKENS, target.context_length)
    if (left := spare - needed - least * token_bytes) < 0:
        raise SetupError(
            f"it needs {(spare - left) / 1e9:.1f} GB, and the served model leaves {spare / 1e9:.1f} GB"
        )
    further = left // (token_bytes + target.kv_bytes_per_token // compute.tp)
    return tokens or min(
        least + further, DEFAULT_KV_BYTES // token_bytes, MAX_RUNNING * target.context_length
    )
