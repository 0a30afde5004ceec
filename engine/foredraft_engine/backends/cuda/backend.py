"""The `cuda` back end: bfloat16 or quantised weights, float32 sums, a bfloat16 or int8 KV cache."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
import triton

from foredraft.errors import SetupError
from foredraft_common.sampling_params import SamplingParams
from foredraft_engine.backends.cuda.device import open_device
from foredraft_engine.backends.cuda.executable import CudaExecutable
from foredraft_engine.backends.cuda.kernels import KERNEL_VERSION
from foredraft_engine.backends.cuda.kernels.matmul import Matrix, library_matmul, matmul
from foredraft_engine.backends.cuda.kernels.rowwise import add_parts
from foredraft_engine.backends.cuda.kernels.tiles import ROW_CLASSES
from foredraft_engine.backends.cuda.sampler import start_sampling
from foredraft_engine.backends.cuda.tuning import Tuner
from foredraft_engine.backends.cuda.weights import Experts, WeightLoader
from foredraft_engine.backends.interface import Collect, Expert, Forward, Ranks
from foredraft_engine.config import ModelConfig
from foredraft_engine.layer_specs import Activation, ExpertsSpec
from foredraft_engine.lora import Lora
from foredraft_engine.quantised import Weight
from foredraft_engine.sampling import (
    SamplerOutputs,
    SamplingBatch,
    SamplingMetadata,
    SequenceData,
)


class CudaBackend:
    """Without `exact`, cuBLAS does the matrix products, and a row's bits depend on the size of its step.

    With `int8`, weights that arrive as floats are quantised. With `kv_int8`, keys and values are.
    `expert_cache` is the share of a model's experts that the device holds. It changes no bit.
    """

    def __init__(
        self,
        device: torch.device,
        *,
        exact: bool = True,
        int8: bool = False,
        kv_int8: bool = False,
        expert_cache: float = 1.0,
    ) -> None:
        if not 0 <= expert_cache <= 1:
            raise SetupError(f"the expert cache's share must be from 0 to 1, got {expert_cache}")
        self._device = open_device(device)
        self.device = self._device.where
        self._weight_loader = WeightLoader(self.device, int8)
        self._tuner = Tuner(self._device)
        self._exact = exact
        self.kv_int8 = kv_int8
        self._expert_cache = expert_cache
        self.caches_experts = expert_cache < 1
        self._product = matmul if exact else library_matmul
        products = "exact" if exact else f"inexact torch {torch.__version__}"
        self.identity = (
            f"cuda {self._device.architecture} v{KERNEL_VERSION} triton {triton.__version__} {products}"
            f"{' int8' * int8}{' kv-int8' * kv_int8}"
        )

    def matrix(self, weight: Weight, bias: torch.Tensor | None = None, *, quantise: bool = True) -> Matrix:
        with self._allocating("the weights"):
            matrix = self._tuned(self._weight_loader.matrix(weight, bias, quantise=quantise))
            if self._device.compiles:
                # It may be meant for `multiply`, whose kernels no graph would compile.
                fewest_rows = {matrix.tile(rows): rows for rows in reversed(ROW_CLASSES)}
                for rows in fewest_rows.values():
                    self.multiply(torch.zeros(rows, matrix.shape[1], device=self.device), matrix)
        return matrix

    def gated_matrix(self, gate: Weight, up: Weight, activation: Activation = "silu") -> Matrix:
        with self._allocating("the weights"):
            return self._tuned(self._weight_loader.gated_matrix(gate, up, activation))

    def experts(
        self, spec: ExpertsSpec, read: Callable[[int], Expert], scales: torch.Tensor | None = None
    ) -> Experts:
        allocate = self._device.allocate_pinned if self.caches_experts else self._device.allocate
        with self._allocating("the weights"):
            return self._weight_loader.experts(spec, read, scales, allocate)

    def multiply(self, rows: torch.Tensor, matrix: Matrix) -> torch.Tensor:
        """Only queues the product."""
        outputs, inputs = matrix.shape
        if rows.shape[1:] != (inputs,) or rows.device != self.device:
            raise ValueError(
                f"the matrix takes rows of {inputs} on {self.device}, "
                f"got shape {tuple(rows.shape)} on {rows.device}"
            )
        with self._device.queue():
            if not len(rows):
                return rows.new_empty(0, outputs // 2 if matrix.gated else outputs)
            narrow = rows.to(torch.bfloat16, copy=True, memory_format=torch.contiguous_format)
            return add_parts(self._product(narrow, matrix))

    def compile(
        self,
        forward: Forward[Matrix],
        config: ModelConfig,
        blocks: int,
        ranks: Ranks | None = None,
        lora: Lora[Matrix] | None = None,
        *,
        cache_of: CudaExecutable | None = None,
    ) -> CudaExecutable:
        with self._allocating("the KV cache and the graphs"):
            executable = CudaExecutable(
                self._device,
                forward,
                config,
                blocks,
                self._product,
                ranks,
                lora,
                kv_int8=self.kv_int8,
                expert_cache=self._expert_cache,
                cache_of=cache_of,
            )
            if self._device.compiles:
                self._warm_up(executable, config.vocab_size)
                for target in lora.targets if lora else ():
                    if target.gated:
                        # Steps too large for a graph multiply by it without its activation too.
                        rows = torch.zeros(
                            ROW_CLASSES[-1], target.inputs, dtype=torch.bfloat16, device=self.device
                        )
                        self._product(rows, replace(target.matrix, activation=None))
        return executable

    def sample(self, logits: torch.Tensor, sampler_inputs: Iterable[SamplingMetadata]) -> SamplerOutputs:
        return self.start_sampling(logits, sampler_inputs)()

    def start_sampling(self, logits: torch.Tensor, sampler_inputs: Iterable[SamplingMetadata]) -> Collect:
        """Returns at once, with a call that waits for the tokens. More steps may be queued before it."""
        return start_sampling(self._device, logits, SamplingBatch.of(sampler_inputs))

    def _tuned(self, matrix: Matrix) -> Matrix:
        return self._tuner.tuned(matrix) if self._exact or matrix.packing or matrix.precise else matrix

    def _warm_up(self, executable: CudaExecutable, vocab_size: int) -> None:
        """Compiles the kernels that no graph holds, so that no request waits for the compiler."""
        executable.copy_slot(0, 1)
        executable.write_blocks([0], executable.read_blocks([0]))
        logits = torch.zeros(1, vocab_size, dtype=torch.float32, device=self._device.where)
        for params in (SamplingParams(temperature=0), SamplingParams(top_k=1, logit_bias={0: 1})):
            self.start_sampling(logits, [SamplingMetadata(0, SequenceData([0], 1, params, b""))])
        self._device.fence()()

    @contextmanager
    def _allocating(self, what: str) -> Iterator[None]:
        try:
            with self._device.queue():
                yield
        except torch.OutOfMemoryError as error:
            raise SetupError(
                f"{self._device.where} ran out of memory for {what}. If another process shares it, give "
                f"each a smaller --kv-cache-tokens. {error}"
            ) from error
