"""Runs steps by replaying graphs, each for a bucket of rows, over static buffers."""

import bisect
import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from foredraft_engine.backends.cuda.attention_layers import ATTENTION_PARTS_BYTES, AttentionLayers
from foredraft_engine.backends.cuda.cache import KvCache
from foredraft_engine.backends.cuda.device import Device
from foredraft_engine.backends.cuda.expert_cache import open_store
from foredraft_engine.backends.cuda.kernels.lora import Packed, Slots
from foredraft_engine.backends.cuda.kernels.matmul import Matrix
from foredraft_engine.backends.cuda.kernels.states import States
from foredraft_engine.backends.cuda.operations import Context, Launcher, Product
from foredraft_engine.backends.cuda.plan import Limits, make_plan
from foredraft_engine.backends.cuda.recurrent_layers import RecurrentLayers
from foredraft_engine.backends.interface import ExpertCounts, Forward, Ranks
from foredraft_engine.config import ModelConfig
from foredraft_engine.lora import Lora, Update
from foredraft_engine.step import Segment, Step

ROW_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 640, 768, 896, 1024)
# A prefill has many rows and few outputs, and the head is the largest matrix.
_FEW_OUTPUTS = 16
_PLAN_WORDS = 1 << 20


def bucket(rows: int, outputs: int) -> tuple[int, int] | None:
    """The rows and outputs of the smallest graph that can run a step, if there is one."""
    if rows > ROW_BUCKETS[-1]:
        return None
    padded = ROW_BUCKETS[bisect.bisect_left(ROW_BUCKETS, rows)]
    return padded, min(padded, _FEW_OUTPUTS) if outputs <= _FEW_OUTPUTS else padded


def _make_slots(lora: Lora[Matrix], where: torch.device) -> dict[Matrix, tuple[Slots, Matrix]]:
    count, rank = lora.limits.max_loras, lora.limits.max_rank
    return {
        one.matrix: (
            Slots.empty(count, rank, one.inputs, list(one.widths.values()), one.gated, where),
            replace(one.matrix, activation=None),
        )
        for one in lora.targets
    }


class CudaExecutable(KvCache):
    def __init__(
        self,
        device: Device,
        forward: Forward[Matrix],
        config: ModelConfig,
        blocks: int,
        product: Product,
        ranks: Ranks | None,
        lora: Lora[Matrix] | None,
        *,
        kv_int8: bool,
        expert_cache: float,
        cache_of: "CudaExecutable | None" = None,
    ) -> None:
        super().__init__(device, config, blocks, int8=kv_int8, shared=cache_of)
        self._forward = forward
        self._attention = AttentionLayers(device, config, self.layers, ROW_BUCKETS[-1])
        self._recurrent = (
            RecurrentLayers(device, config, self._blocks, ROW_BUCKETS[-1]) if config.recurrent else None
        )
        self.experts = open_store(device, forward, expert_cache)
        adapted = _make_slots(lora, self.device) if lora else {}
        self._adapters = [slots for slots, _ in adapted.values()]
        self._context = Context(
            self.device,
            config.vocab_size,
            self._attention.layers,
            self.experts,
            product,
            ranks,
            device.multiprocessors,
            adapted,
        )
        window = config.cache.window
        self._limits = Limits(
            vocab_size=config.vocab_size,
            blocks=blocks,
            patterns=self._attention.patterns,
            max_loras=lora.limits.max_loras if lora else 0,
            full=config.cache.full is not None,
            window=window.window or 0 if window else 0,
            window_parts=window.parts if window else 0,
            state_parts=config.cache.state_parts,
        )
        self._plan = torch.empty(_PLAN_WORDS, dtype=torch.int32, device=self.device)
        self._parts: torch.Tensor = (
            cache_of._parts
            if cache_of
            else torch.empty(ATTENTION_PARTS_BYTES // 4, dtype=torch.float32, device=self.device)
        )
        # The first plain run makes these, so they lie outside the graphs' working memory.
        self._static_inputs: torch.Tensor | None = None
        # The logits, and then the captured layers.
        self._static_results: list[torch.Tensor] = []
        self._captured_layers: list[torch.Tensor] = []

        # All are captured now, while no other thread uses the model, with a plan of nothing but padding.
        # The largest go first, so that the others fit in the memory that they leave.
        self._load_plan(make_plan([], ROW_BUCKETS[-1], self._limits).words)
        shapes = {shape for rows in ROW_BUCKETS for outputs in (1, rows) if (shape := bucket(rows, outputs))}
        self._graphs = {
            shape: device.capture(functools.partial(self._launch_static, *shape))
            for shape in sorted(shapes, reverse=True)
        }

    def run(self, segments: Iterable[Segment], hidden_states: torch.Tensor | None = None) -> torch.Tensor:
        """Only queues the step. The logits are ready for whatever is queued next."""
        step = Step.of(segments)
        rows, outputs = step.rows, step.outputs
        inputs = self._static_inputs
        if inputs is not None and (hidden_states is None or hidden_states.shape != (rows, inputs.shape[1])):
            raise ValueError("each row needs a hidden state")
        shape = bucket(rows, outputs)
        plan = make_plan(step, shape[0] if shape else rows, self._limits)
        with self._queue.queue():
            self.flush_copies()
            states = self._recurrent.start(step, plan.kept_rows) if self._recurrent else None
            floats = self._attention.scratch_floats(plan.parts)
            parts_fit = floats <= len(self._parts)
            if shape and parts_fit and len(plan.words) <= len(self._plan):
                self._load_plan(plan.words)
                if hidden_states is not None:
                    self._static_input_rows(*hidden_states.shape).copy_(hidden_states)
                self._graphs[shape]()
                logits, *captured_layers = self._static_results
            else:
                # A step this large hides the cost of its launches.
                parts = self._parts if parts_fit else self._parts.new_empty(floats)
                logits, captured_layers = self._launch(
                    self._queue.upload(plan.words), parts, rows, max(outputs, 1), states, hidden_states
                )
                logits = logits.contiguous()
            self._writes.record(step.written_blocks(self._config.cache))
            self.experts.report()
        self._captured_layers = [layer.narrow(0, 0, min(rows, len(layer))) for layer in captured_layers]
        return logits.narrow(0, 0, outputs)

    def captured_layers(self) -> list[torch.Tensor]:
        return self._captured_layers

    def commit_states(self, paths: Sequence[int]) -> None:
        """Only queues the work."""
        if self._recurrent:
            with self._queue.queue():
                self._writes.record(self._recurrent.commit(paths))

    def expert_counts(self) -> ExpertCounts:
        return self.experts.counts()

    def pack_adapter(self, updates: Sequence[Update]) -> list[Packed]:
        return [Packed.of(update, slots.gated) for slots, update in zip(self._adapters, updates, strict=True)]

    def load_adapter(self, slot: int, packed: Sequence[Packed]) -> None:
        with self._queue.queue():
            for slots, update in zip(self._adapters, packed, strict=True):
                slots.load(slot, update)

    def _load_plan(self, words: torch.Tensor) -> None:
        self._plan.narrow(0, 0, len(words)).copy_(self._queue.stage(words), non_blocking=True)

    def _static_input_rows(self, rows: int, width: int) -> torch.Tensor:
        if self._static_inputs is None:
            self._static_inputs = self._parts.new_zeros(ROW_BUCKETS[-1], width)
        return self._static_inputs.narrow(0, 0, rows)

    def _launch(
        self,
        plan: torch.Tensor,
        parts: torch.Tensor,
        rows: int,
        outputs: int,
        states: States | None,
        hidden_states: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        def read_inputs(width: int) -> torch.Tensor:
            if hidden_states is not None:
                # The copy is aligned for the kernels.
                return parts.new_empty(rows, width).copy_(hidden_states)
            return self._static_input_rows(rows, width)

        self.clear_padding(plan, rows)
        launcher = Launcher(self._context, plan, parts, rows, outputs, read_inputs, states)
        logits: torch.Tensor = self._forward(launcher).parts
        self.experts.settle()
        return logits.squeeze(0), [layer.as_type(torch.float32) for layer in launcher.captured]

    def _launch_static(self, rows: int, outputs: int) -> None:
        """Copies the results out of the graphs' working memory, which the next replay of any overwrites."""
        states = self._recurrent.states if self._recurrent else None
        logits, captured_layers = self._launch(self._plan, self._parts, rows, outputs, states)
        results = [logits, *captured_layers]
        if not self._static_results:
            self._static_results += [one.new_empty(ROW_BUCKETS[-1], one.shape[1]) for one in results]
        for static, result in zip(self._static_results, results, strict=True):
            static.narrow(0, 0, len(result)).copy_(result)
