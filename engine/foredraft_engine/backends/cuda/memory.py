"""Sizes the KV cache from the device's free memory."""

import torch

from foredraft.errors import SetupError
from foredraft_engine.backends.cuda.attention_layers import ATTENTION_PARTS_BYTES
from foredraft_engine.backends.cuda.device import open_device
from foredraft_engine.backends.cuda.executable import ROW_BUCKETS
from foredraft_engine.backends.cuda.kernels.lora import MAX_SPANS
from foredraft_engine.backends.cuda.recurrent_layers import recurrent_bytes
from foredraft_engine.backends.cuda.sampler import SAMPLES_AT_ONCE
from foredraft_engine.config import ModelConfig
from foredraft_engine.hidden_state_spec import HiddenStateSpec
from foredraft_engine.lora_limits import LoraLimits
from foredraft_engine.machine import memory_bytes
from foredraft_kv import BLOCK_SIZE, blocks_for, limits

_LARGEST_STEP = 8192
# Compiled kernels, graphs, and what the allocator wastes.
_OVERHEAD_BYTES = 768 << 20
# Of a GPU's memory, as in vLLM. The rest is for a drafter that starts on it later.
_DEFAULT_SHARE = 0.9
# More would only hold old prefixes, and a small model would crowd out whatever shares its GPU.
_DEFAULT_CONTEXTS = 64
# A default cache smaller than this is not worth serving from.
_MIN_TOKENS = 1024


def _free_and_total_bytes(device: torch.device) -> tuple[int, int]:
    if device.type != "cuda":
        return memory_bytes(), memory_bytes()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)


def _widest_product(config: ModelConfig, ranks: int) -> int:
    """The outputs of one rank's widest matrix in a layer, which is usually the gate and up together."""
    matrices = config.outline(config.shard(ranks - 1, ranks)).matrices
    return max(sum(part.shape[0] for part in parts) for parts in matrices)


def working_bytes(config: ModelConfig, ranks: int = 1) -> int:
    """An estimate of what one rank needs besides its weights and its KV cache."""
    ours = config.narrowed(config.shard(ranks - 1, ranks))
    heads = max((spec.heads + 2 * spec.kv_heads) * spec.head_dim for spec in ours.attention)
    # Each choice of an expert has its own inner row in bfloat16, and its own result in float32.
    experts = max(
        (one.top_k * (2 * one.inner + 4 * one.hidden) + 4 * one.count for one in ours.experts), default=0
    )
    row = 4 * (4 + ranks) * config.hidden_size + 10 * heads + 2 * _widest_product(config, ranks) + experts
    # Two copies of the logits in a graph, and twenty bytes a token for each row being sampled.
    vocabulary = (8 * ROW_BUCKETS[-1] + 20 * SAMPLES_AT_ONCE) * config.vocab_size
    layers = _LARGEST_STEP * row + recurrent_bytes(ours, _LARGEST_STEP, ROW_BUCKETS[-1])
    return layers + vocabulary + ATTENTION_PARTS_BYTES + _OVERHEAD_BYTES + limits.RESERVED_BYTES


def drafter_working_bytes(config: ModelConfig) -> int:
    """Of a drafter's graphs and sampling, which the logits dominate."""
    return (8 * ROW_BUCKETS[-1] + 20 * SAMPLES_AT_ONCE) * config.vocab_size + ATTENTION_PARTS_BYTES


def _fusion_bytes(config: ModelConfig, hidden_states: HiddenStateSpec) -> int:
    """`fc` or an assistant, and a step's captured layers in float32: apart, joined and normed."""
    captured_width = len(hidden_states.layers) * config.hidden_size
    rows = _LARGEST_STEP * 4 * (3 * captured_width + hidden_states.width)
    if hidden_states.assistant_weights:
        return rows + 2 * hidden_states.assistant_weights + drafter_working_bytes(config)
    return rows + captured_width * hidden_states.bytes_per_token * bool(hidden_states.folder)


def room_bytes(
    config: ModelConfig, device: torch.device, ranks: int, hidden_states: HiddenStateSpec | None
) -> tuple[int, int]:
    """The bytes that weights and a KV cache can have at most, and those that they have by default."""
    free, total = _free_and_total_bytes(open_device(device).where)
    working = working_bytes(config, ranks) + (_fusion_bytes(config, hidden_states) if hidden_states else 0)
    return free - working, free - int((1 - _DEFAULT_SHARE) * total) - working


def count_blocks(
    config: ModelConfig,
    device: torch.device,
    tokens: int | None,
    ranks: int = 1,
    *,
    int8: bool = False,
    kv_int8: bool = False,
    expert_cache: float | None = None,
    hidden_states: HiddenStateSpec | None = None,
    lora: LoraLimits | None = None,
) -> int:
    """Call it before the weights load, with the whole model's config. No `tokens` means what fits."""
    free, total = _free_and_total_bytes(open_device(device).where)
    weights = config.weight_bytes(ranks, int8=int8, expert_cache=expert_cache)
    working = working_bytes(config, ranks)
    ours = config.narrowed(config.shard(ranks - 1, ranks))
    token_bytes = ours.cache.slot_bytes(int8=kv_int8)
    if hidden_states:
        working += _fusion_bytes(config, hidden_states)
        token_bytes += hidden_states.bytes_per_token
    layout, block_bytes = config.cache, BLOCK_SIZE * token_bytes
    if lora:
        weights += lora.slot_bytes(config, ranks)
        # In float32: gate and up before the activation, and each span's products with the A of q, k and v.
        working += _LARGEST_STEP * 4 * (_widest_product(config, ranks) + 3 * MAX_SPANS * lora.slot_rank)
    fitting = (free - weights - working) // block_bytes
    wanted = BLOCK_SIZE * blocks_for(tokens or min(_MIN_TOKENS, config.context_length))
    needed = layout.blocks_for(wanted)
    if needed > fitting:
        advice = "spread the model over more GPUs with --tp, free this one's memory, or use a larger one"
        if lora:
            advice = f"lower --max-loras or --max-lora-rank, whose slots count as weights, or {advice}"
        if fewer := layout.tokens_in(fitting):
            advice = f"pass --kv-cache-tokens {fewer} or less, or {advice}"
        raise SetupError(
            f"the model does not fit on {device}, which has {free / 1e9:.1f} GB free: it needs "
            f"{weights / 1e9:.1f} GB for weights, {working / 1e9:.1f} GB to work in, and "
            f"{needed * block_bytes / 1e9:.1f} GB for a KV cache of {wanted} tokens; {advice}"
        )
    if tokens:
        return needed
    # Unless the share would not hold one whole context.
    in_share = (int(_DEFAULT_SHARE * total) - weights - working) // block_bytes
    context = layout.blocks_for(config.context_length)
    return min(fitting, max(in_share, context), _DEFAULT_CONTEXTS * context) // layout.parts * layout.parts
