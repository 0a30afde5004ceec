"""Chooses the share of a model's experts that stays in the device's memory."""

import math
from dataclasses import replace

import torch

from foredraft.errors import SetupError
from foredraft_engine.backends.choice import BackendChoice
from foredraft_engine.config import ModelConfig
from foredraft_engine.hidden_state_spec import HiddenStateSpec
from foredraft_engine.lora_limits import LoraLimits
from foredraft_engine.machine import memory_bytes
from foredraft_kv import BLOCK_SIZE

# Unless `--kv-cache-tokens` says otherwise, the KV cache is left room for so many tokens, and the experts get
# the rest.
_KV_TOKENS = 8192
# Of a machine's memory. The rest is for the processes themselves, and for the system.
_HOST_SHARE = 0.8
_PROCESS_BYTES = 1 << 30


def with_expert_share(
    config: ModelConfig,
    choice: BackendChoice,
    tokens: int | None,
    *,
    ranks: int = 1,
    ranks_here: int = 1,
    hidden_states: HiddenStateSpec | None = None,
    lora: LoraLimits | None = None,
) -> BackendChoice:
    """Fills in `expert_cache`, which is 1 if everything fits. It takes what `count_blocks` does."""
    share, experts = choice.expert_cache, config.expert_bytes(ranks, int8=choice.int8)
    if not experts or choice.name == "reference":
        if share not in (None, 1):
            what = (
                "--backend reference keeps all experts in memory" if experts else "this model has no experts"
            )
            raise SetupError(f"--expert-cache cannot be used: {what}")
        return replace(choice, expert_cache=1.0)
    if share is None:
        others = _needed_bytes(config, replace(choice, expert_cache=None), tokens, ranks, hidden_states, lora)
        others -= experts
        most, comfortable = _room(config, choice, ranks, ranks_here, hidden_states)
        share = (
            1.0
            if others + experts <= most
            else max(0, math.floor(100 * (comfortable - others) / experts)) / 100
        )
    if share < 1 and choice.on_gpu and experts * ranks_here > _HOST_SHARE * memory_bytes():
        raise SetupError(
            f"the model does not fit: an expert cache keeps {experts * ranks_here / 1e9:.1f} GB of experts "
            f"in this machine's memory, which is {memory_bytes() / 1e9:.1f} GB: use more memory, or more "
            "GPUs with --tp"
        )
    return replace(choice, expert_cache=share)


def spare_bytes(
    config: ModelConfig,
    choice: BackendChoice,
    tokens: int | None,
    *,
    ranks: int = 1,
    ranks_here: int = 1,
    hidden_states: HiddenStateSpec | None = None,
    lora: LoraLimits | None = None,
) -> int:
    """What one rank leaves to others, before it would have to give up experts or its margin."""
    _, comfortable = _room(config, choice, ranks, ranks_here, hidden_states)
    return comfortable - _needed_bytes(config, choice, tokens, ranks, hidden_states, lora)


def _needed_bytes(
    config: ModelConfig,
    choice: BackendChoice,
    tokens: int | None,
    ranks: int,
    hidden_states: HiddenStateSpec | None,
    lora: LoraLimits | None,
) -> int:
    """Of one rank's weights, adapters and KV cache."""
    cache = (config.with_int8_cache() if choice.kv_int8 else config).narrowed(config.shard(0, ranks)).cache
    slot_bytes = cache.slot_bytes(int8=choice.kv_int8) + (
        hidden_states.bytes_per_token if hidden_states else 0
    )
    kv_bytes = cache.blocks_for(tokens or min(_KV_TOKENS, config.context_length)) * BLOCK_SIZE * slot_bytes
    weights = config.weight_bytes(ranks, int8=choice.int8, expert_cache=choice.expert_cache)
    return weights + kv_bytes + (lora.slot_bytes(config, ranks) if lora else 0)


def _room(
    config: ModelConfig,
    choice: BackendChoice,
    ranks: int,
    ranks_here: int,
    hidden_states: HiddenStateSpec | None,
) -> tuple[int, int]:
    """The most bytes that one rank can have for weights and KV, and those that leave a margin."""
    if choice.on_gpu:
        # Imported late, because Triton is slow to import and may be absent.
        from foredraft_engine.backends.cuda.memory import room_bytes

        return room_bytes(config, torch.device(choice.device), ranks, hidden_states)
    each = memory_bytes() // ranks_here
    return each - _PROCESS_BYTES, int(_HOST_SHARE * each) - _PROCESS_BYTES
