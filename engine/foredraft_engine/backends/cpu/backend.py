"""The `cpu` back end: bfloat16 or quantised weights, float32 sums, a bfloat16 or int8 KV cache."""

import platform
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple

import numpy as np
import torch

from foredraft.errors import SetupError
from foredraft_engine.backends.cpu import _native, expert_file, matrices
from foredraft_engine.backends.cpu.recorder import Recorder
from foredraft_engine.backends.interface import Expert, ExpertCounts, Forward, Ranks
from foredraft_engine.cache_layout import CacheGroup
from foredraft_engine.config import ModelConfig
from foredraft_engine.layer_specs import Activation, ExpertsSpec
from foredraft_engine.lora import Lora, Update
from foredraft_engine.quantised import Quantised, Weight
from foredraft_engine.sampling import SamplerOutputs, SamplingBatch, SamplingMetadata
from foredraft_engine.step import Segment, Step

# Part of the fingerprint: raise it when a change to the kernels can change a bit of any result.
_KERNEL_VERSION = 4


def kernel_paths() -> list[str]:
    """The paths that this CPU can run, fastest first."""
    return _native.kernel_paths()


class CpuBackend:
    device = torch.device("cpu")

    def __init__(
        self,
        path: str | None = None,
        threads: int = 1,
        *,
        int8: bool = False,
        kv_int8: bool = False,
        expert_cache: float = 1.0,
        many_streams: bool | None = None,
        tier_bytes_per_second: float | None = None,
        fetch_ahead: bool = True,
    ) -> None:
        """`expert_cache` is the share of experts that is resident. The options after it are for measuring."""
        if not 0 <= expert_cache <= 1:
            raise SetupError(f"the expert cache's share must be between 0 and 1, got {expert_cache}")
        paths = kernel_paths()
        path = path or paths[0]
        if path not in paths:
            raise SetupError(f"this CPU cannot run the kernels {path!r}; it can run {', '.join(paths)}")
        if many_streams is None:
            many_streams = _native.prefers_many_streams()
        self._device = _native.Device(path, threads, many_streams)
        self._multiplier = _native.Multiplier(self._device)
        self._int8, self.kv_int8 = int8, kv_int8
        self._expert_share, self._tier_speed = expert_cache, tier_bytes_per_second
        # That of the model being loaded.
        self._expert_cache: _native.ExpertCache | None = None
        self.caches_experts = expert_cache < 1 and fetch_ahead
        formats = ("int8-weights" if int8 else "bfloat16") + (" int8-kv" if kv_int8 else "")
        self.identity = f"cpu {platform.machine()} {path} v{_KERNEL_VERSION} {formats}"

    def matrix(
        self, weight: Weight, bias: torch.Tensor | None = None, *, quantise: bool = True
    ) -> _native.Matrix:
        if quantise and self._int8 and not isinstance(weight, Quantised):
            weight = matrices.quantise(weight)
        return matrices.pack(self._device, weight, bias)

    def gated_matrix(
        self, gate: Weight, up: Weight, activation: Activation = "silu", bias: torch.Tensor | None = None
    ) -> _native.Matrix:
        matrix = self.matrix(matrices.interleave(gate, up), bias)
        matrix.activation = _native.Activation[activation]
        return matrix

    def experts(
        self, spec: ExpertsSpec, read: Callable[[int], Expert], scales: torch.Tensor | None = None
    ) -> _native.Experts:
        router = _native.Router(spec.count, spec.top_k, spec.renormalise, matrices.as_floats(scales))
        if self._expert_share < 1 and not self._expert_cache:
            self._expert_cache = expert_file.create_cache(self._expert_share, self._tier_speed)
        experts = _native.Experts(router, self._expert_cache)
        for gate, up, down, biases in map(read, range(spec.count)):
            gated_bias = matrices.interleave_biases(*biases[:2]) if biases else None
            gated = self.gated_matrix(gate, up, spec.activation, gated_bias)
            with expert_file.writing_experts():
                experts.add(gated, self.matrix(down, biases[2] if biases else None))
        return experts

    def multiply(self, rows: torch.Tensor, matrix: _native.Matrix) -> torch.Tensor:
        outputs = matrix.outputs
        padded = np.empty((rows.shape[0], outputs + -outputs % _native.PANEL), dtype=np.float32)
        self._multiplier.multiply(rows.contiguous().numpy(), matrix, padded)
        return torch.from_numpy(np.ascontiguousarray(padded[:, :outputs]))

    def compile(
        self,
        forward: Forward[_native.Matrix],
        config: ModelConfig,
        blocks: int,
        ranks: Ranks | None = None,
        lora: Lora[_native.Matrix] | None = None,
        *,
        cache_of: "CpuExecutable | None" = None,
    ) -> "CpuExecutable":
        self._expert_cache = None
        return CpuExecutable(self._device, forward, config, blocks, ranks, self.kv_int8, lora, cache_of)

    def sample(self, logits: torch.Tensor, sampler_inputs: Iterable[SamplingMetadata]) -> SamplerOutputs:
        batch = SamplingBatch.of(sampler_inputs)
        guesses, width = batch.result_shape()
        table = np.empty((len(batch), width), np.float32)
        self._device.sample(logits.numpy(), batch.words, guesses, table)
        return SamplerOutputs(table, guesses)


class CpuExecutable:
    def __init__(
        self,
        device: _native.Device,
        forward: Forward[_native.Matrix],
        config: ModelConfig,
        blocks: int,
        ranks: Ranks | None,
        kv_int8: bool,
        lora: Lora[_native.Matrix] | None,
        cache_of: "CpuExecutable | None",
    ) -> None:
        self._targets = lora.targets if lora else ()
        self._ranks = ranks
        self._vocab_size, self.layout = config.vocab_size, config.cache
        self._cache: _native.KvCache = cache_of._cache if cache_of else _make_cache(config, blocks, kv_int8)
        self.block_bytes = self._cache.page_bytes
        self.device = torch.device("cpu")
        self._program = _native.Program(device, self._cache, lora.limits.max_loras if lora else 0)
        recorder = Recorder(self._program, config, ranks, lora.indexes() if lora else {})
        self._logits = forward(recorder).index
        self._pauses, self._input = recorder.pauses, recorder.input
        self._expert_cache = recorder.expert_cache
        self._captured_layers = recorder.captured_layers

    def run(self, segments: Iterable[Segment], hidden_states: torch.Tensor | None = None) -> torch.Tensor:
        if self._input is not None and hidden_states is not None:
            torch.from_numpy(self._program.resize(self._input, len(hidden_states))).copy_(hidden_states)
        logits = self._program.run(Step.of(segments).words, self._logits)
        if not self._ranks:
            return torch.from_numpy(logits)
        for pause in self._pauses:
            partial = self._view(pause.partial)
            total = self._ranks.sum(partial)
            if pause.residual is None:
                partial.copy_(total)
            else:
                self._view(pause.residual).add_(total)
            logits = self._program.resume(self._logits)
        return self._ranks.join(torch.from_numpy(logits))[:, : self._vocab_size]

    def pack_adapter(self, updates: Sequence[Update]) -> _native.Adapter:
        return matrices.pack_adapter(self._targets, updates)

    def load_adapter(self, slot: int, packed: _native.Adapter) -> None:
        self._program.set_adapter(slot, packed)

    def set_interrupted(self, interrupted: bool) -> None:
        self._program.set_interrupted(interrupted)

    def captured_layers(self) -> list[torch.Tensor]:
        return [self._view(register) for register in self._captured_layers]

    def _view(self, register: int) -> torch.Tensor:
        return torch.from_numpy(self._program.view(register))

    def read_blocks(self, blocks: Sequence[int]) -> torch.Tensor:
        data = torch.empty(len(blocks), self.block_bytes, dtype=torch.uint8)
        self._cache.read_pages(blocks, data.numpy())
        return data

    def write_blocks(self, blocks: Sequence[int], data: torch.Tensor) -> None:
        self._cache.write_pages(blocks, data.numpy())

    def copy_slot(self, source: int, target: int, window: bool = False) -> None:
        self._cache.copy_slot(source, target, window)

    def commit_states(self, paths: Sequence[int]) -> None:
        self._program.commit_states(paths)

    def expert_counts(self) -> ExpertCounts:
        return ExpertCounts(*self._expert_cache.counts()) if self._expert_cache else ExpertCounts()

    def touched_experts(self) -> list[list[int]]:
        """The experts that each mixture used in the last step."""
        return self._program.touched_experts()

    def read_keys(self, layer: int, blocks: Sequence[int], count: int) -> torch.Tensor:
        group, index = self._in_full_group(layer)
        keys = torch.empty(group.kv_heads, count, group.head_dim, dtype=torch.float32)
        self._cache.read_keys(index, blocks, keys.numpy())
        return keys

    def gather_slots(
        self, layer: int, source: Sequence[int], kept: torch.Tensor, target: Sequence[int]
    ) -> None:
        self._cache.gather_slots(self._in_full_group(layer)[1], source, kept.contiguous().numpy(), target)

    def _in_full_group(self, layer: int) -> tuple[CacheGroup, int]:
        group = self.layout.full
        if not group or layer not in group.layers:
            raise IndexError(f"layer {layer} is not in the cache's full group")
        return group, group.layers.index(layer)


def _make_cache(config: ModelConfig, blocks: int, int8: bool) -> _native.KvCache:
    layout = config.cache
    state_bytes = sum(_native.DeltaShape(*astuple(spec)).state_bytes for spec in config.recurrent)
    state = _native.StateShape(layout.state_parts, state_bytes)
    return _native.KvCache(_shape(layout.full), _shape(layout.window), blocks, int8, state)


def _shape(group: CacheGroup | None) -> _native.CacheShape:
    if not group:
        return _native.CacheShape()
    return _native.CacheShape(
        len(group.layers), group.layers_per_block, group.kv_heads, group.head_dim, group.window or 0
    )
