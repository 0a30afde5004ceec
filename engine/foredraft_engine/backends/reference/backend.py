"""The `reference` back end."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch.nn import functional

from foredraft_engine.backends.interface import Expert, ExpertCounts, Forward, Ranks
from foredraft_engine.backends.reference.cache import Cache
from foredraft_engine.backends.reference.operations import Adapter, Experts, Matrix, ReferenceOperations
from foredraft_engine.backends.reference.sampler import choose
from foredraft_engine.config import ModelConfig
from foredraft_engine.layer_specs import Activation, ExpertsSpec
from foredraft_engine.lora import Lora, Update
from foredraft_engine.quantised import Quantised, Weight, join_rows, quantise_int8
from foredraft_engine.sampling import SamplerOutputs, SamplingBatch, SamplingMetadata
from foredraft_engine.step import Segment, slots_of
from foredraft_kv import BLOCK_SIZE


class ReferenceBackend:
    """It computes with the float32 values that quantised weights and keys stand for."""

    device = torch.device("cpu")
    caches_experts = False

    def __init__(self, *, int8: bool = False, kv_int8: bool = False) -> None:
        self._int8 = int8
        self.kv_int8 = kv_int8
        self.identity = f"reference torch {torch.__version__}" + " int8" * int8 + " kv-int8" * kv_int8

    def matrix(self, weight: Weight, bias: torch.Tensor | None = None, *, quantise: bool = True) -> Matrix:
        if self._int8 and quantise and not isinstance(weight, Quantised):
            weight = quantise_int8(weight)
        wide = weight.dequantise() if isinstance(weight, Quantised) else weight.to(torch.float32, copy=True)
        return Matrix(wide, None if bias is None else bias.float().clone())

    def gated_matrix(self, gate: Weight, up: Weight, activation: Activation = "silu") -> Matrix:
        return self.matrix(join_rows([gate, up]))._replace(activation=activation)

    def experts(
        self, spec: ExpertsSpec, read: Callable[[int], Expert], scales: torch.Tensor | None = None
    ) -> Experts:
        def load(expert: Expert) -> tuple[Matrix, Matrix]:
            gate_up = self.gated_matrix(expert.gate, expert.up, spec.activation)
            if not expert.biases:
                return gate_up, self.matrix(expert.down)
            return gate_up._replace(bias=torch.cat(expert.biases[:2]).float()), self.matrix(
                expert.down, expert.biases[2]
            )

        return Experts(spec, [load(read(index)) for index in range(spec.count)], scales)

    def multiply(self, rows: torch.Tensor, matrix: Matrix) -> torch.Tensor:
        return functional.linear(rows, matrix.weight, matrix.bias)

    def compile(
        self,
        forward: Forward[Matrix],
        config: ModelConfig,
        blocks: int,
        ranks: Ranks | None = None,
        lora: Lora[Matrix] | None = None,
        *,
        cache_of: "ReferenceExecutable | None" = None,
    ) -> "ReferenceExecutable":
        cache = cache_of._cache if cache_of else Cache(config, blocks, self.kv_int8)
        return ReferenceExecutable(forward, config, cache, ranks, lora)

    def sample(self, logits: torch.Tensor, sampler_inputs: Iterable[SamplingMetadata]) -> SamplerOutputs:
        inputs = list(sampler_inputs)
        outputs = [choose(logits[one.row], one) for one in inputs]
        return SamplerOutputs.of(outputs, *SamplingBatch.of(inputs).result_shape())


class ReferenceExecutable:
    def __init__(
        self,
        forward: Forward[Matrix],
        config: ModelConfig,
        cache: Cache,
        ranks: Ranks | None,
        lora: Lora[Matrix] | None,
    ) -> None:
        self._targets = lora.indexes() if lora else {}
        self._adapters: list[Adapter] = [{}] * (1 + (lora.limits.max_loras if lora else 0))
        self._forward = forward
        self._ranks = ranks
        self._config = config
        self._cache = cache
        self._slots = cache.slots
        self._blocks = cache.blocks
        self.block_bytes = self._blocks.shape[1]
        self.device = cache.slots.device

    def run(self, segments: Iterable[Segment], hidden_states: torch.Tensor | None = None) -> torch.Tensor:
        segments = list(segments)
        if not all(0 <= one.adapter < len(self._adapters) for one in segments):
            raise ValueError("there is no such adapter slot")
        step = ReferenceOperations(
            segments, self._config, self._cache, self._ranks, self._adapters, hidden_states
        )
        self._captured_layers, self._states = step.captured_layers, step.states
        logits: torch.Tensor = self._forward(step)
        return logits

    def captured_layers(self) -> list[torch.Tensor]:
        return self._captured_layers

    def pack_adapter(self, updates: Sequence[Update]) -> Adapter:
        return dict(zip(self._targets, updates, strict=True))

    def load_adapter(self, slot: int, packed: Adapter) -> None:
        self._adapters[slot] = packed

    def read_keys(self, layer: int, blocks: Sequence[int], count: int) -> torch.Tensor:
        return self._cache.decode(self._cache.layer(layer)[slots_of(blocks, 0, count), :, 0]).transpose(0, 1)

    def gather_slots(
        self, layer: int, source: Sequence[int], kept: torch.Tensor, target: Sequence[int]
    ) -> None:
        sources = torch.tensor(source)[kept // BLOCK_SIZE] * BLOCK_SIZE + kept % BLOCK_SIZE
        slots = self._cache.layer(layer)
        slots[slots_of(target, 0, kept.shape[1])] = slots[sources.T, torch.arange(len(kept))]

    def read_blocks(self, blocks: Sequence[int]) -> torch.Tensor:
        return self._blocks[list(blocks)]

    def write_blocks(self, blocks: Sequence[int], data: torch.Tensor) -> None:
        self._blocks[list(blocks)] = data

    def copy_slot(self, source: int, target: int, window: bool = False) -> None:
        # Whatever lies beyond the group's bytes in a slot is copied with them, and is never read.
        self._slots[target] = self._slots[source]

    def commit_states(self, paths: Sequence[int]) -> None:
        self._states.commit(paths)

    def expert_counts(self) -> ExpertCounts:
        return ExpertCounts()
