"""Makes the chosen back end, and sizes its KV cache."""

import importlib.util
from typing import Any

import torch

from foredraft.errors import SetupError
from foredraft_engine.backends.choice import BackendChoice
from foredraft_engine.backends.cpu.backend import CpuBackend
from foredraft_engine.backends.driver import require_gpu
from foredraft_engine.backends.interface import Backend
from foredraft_engine.backends.reference.backend import ReferenceBackend
from foredraft_engine.config import ModelConfig
from foredraft_engine.hidden_state_spec import HiddenStateSpec
from foredraft_engine.lora_limits import LoraLimits
from foredraft_engine.machine import memory_bytes
from foredraft_kv import BLOCK_SIZE

# The most requests that a verifier on a CPU runs at once, so the most contexts that a cache need hold.
MAX_RUNNING = 64
DEFAULT_KV_BYTES = 4 << 30


def check_backend(choice: BackendChoice) -> None:
    if choice.on_gpu:
        require_gpu(choice.device)
    if choice.name == "cuda" and not importlib.util.find_spec("triton"):
        raise SetupError("the cuda back end needs the package triton, which is not installed")


def create_backend(choice: BackendChoice) -> Backend[Any]:
    if choice.name == "reference":
        torch.set_num_threads(choice.threads)
        return ReferenceBackend(int8=choice.int8, kv_int8=choice.kv_int8)
    # Idle torch threads would spin against the kernels' own.
    torch.set_num_threads(1)
    share = 1.0 if choice.expert_cache is None else choice.expert_cache
    if choice.name == "cuda":
        check_backend(choice)
        # Imported late, because Triton is slow to import and may be absent.
        from foredraft_engine.backends.cuda.backend import CudaBackend

        return CudaBackend(
            torch.device(choice.device),
            exact=choice.exact,
            int8=choice.int8,
            kv_int8=choice.kv_int8,
            expert_cache=share,
        )
    return CpuBackend(
        choice.kernels, choice.threads, int8=choice.int8, kv_int8=choice.kv_int8, expert_cache=share
    )


def count_blocks(
    config: ModelConfig,
    choice: BackendChoice,
    tokens: int | None,
    *,
    ranks: int = 1,
    ranks_here: int = 1,
    hidden_states: HiddenStateSpec | None = None,
    lora: LoraLimits | None = None,
) -> int:
    """Call it after `create_backend`, before loading. `ranks_here` of the `ranks` share this machine."""
    config = config.with_full_cache() if hidden_states else config
    config = config.with_int8_cache() if choice.kv_int8 else config
    if choice.on_gpu:
        from foredraft_engine.backends.cuda import memory as gpu_memory

        return gpu_memory.count_blocks(
            config,
            torch.device(choice.device),
            tokens,
            ranks,
            int8=choice.int8,
            kv_int8=choice.kv_int8,
            expert_cache=choice.expert_cache,
            hidden_states=hidden_states,
            lora=lora,
        )
    memory = memory_bytes()
    weights = config.weight_bytes(ranks, int8=choice.int8, expert_cache=choice.expert_cache) * ranks_here
    if choice.name == "reference":
        weights = config.weight_count(ranks) * torch.float32.itemsize * ranks_here
    ours = config.narrowed(config.shard(0, ranks))
    layout, slot_bytes = config.cache, ours.cache.slot_bytes(int8=choice.kv_int8) * ranks_here
    block_bytes = BLOCK_SIZE * (slot_bytes + (hidden_states.bytes_per_token if hidden_states else 0))
    least = layout.parts + layout.state_parts
    if weights + least * block_bytes > memory:
        raise SetupError(
            f"the model does not fit: its weights need {weights / 1e9:.1f} GB on this machine, and there are "
            f"{memory / 1e9:.1f} GB of memory: use a smaller model, or more machines with --tp and --ray"
        )
    if lora:
        slots = lora.slot_bytes(config, ranks) * ranks_here
        if weights + slots + least * block_bytes > memory:
            raise SetupError(
                f"the adapters' slots need {slots / 1e9:.1f} GB beside {weights / 1e9:.1f} GB of weights, "
                f"and there are {memory / 1e9:.1f} GB of memory: lower --max-loras or --max-lora-rank"
            )
        weights += slots
    if tokens is None:
        budget = min(DEFAULT_KV_BYTES, memory // 4, memory - weights)
        if choice.expert_cache not in (None, 1):
            # Memory is short, and the experts that are loaded need buffers.
            budget = min(budget, (memory - weights) // 2)
        most = layout.blocks_for(MAX_RUNNING * config.context_length) + MAX_RUNNING * layout.state_parts
        return max(least, min(budget // block_bytes // layout.parts * layout.parts, most))
    blocks = layout.blocks_for(tokens)
    if weights + blocks * block_bytes > memory:
        raise SetupError(
            f"a KV cache of {tokens} tokens needs {blocks * block_bytes / 1e9:.1f} GB beside "
            f"{weights / 1e9:.1f} GB of weights, and there are {memory / 1e9:.1f} GB of memory: "
            "lower --kv-cache-tokens"
        )
    return blocks
