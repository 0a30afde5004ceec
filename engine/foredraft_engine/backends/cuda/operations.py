"""A model's operations, as kernel launches. They see the step only through the plan on the device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from foredraft_engine.backends.cuda.attention_layers import AttentionLayer
from foredraft_engine.backends.cuda.expert_cache import ExpertStore
from foredraft_engine.backends.cuda.kernels import delta, layout
from foredraft_engine.backends.cuda.kernels.activations import gate, gate_pairs
from foredraft_engine.backends.cuda.kernels.attention import attend
from foredraft_engine.backends.cuda.kernels.block_convolution import convolve_blocks
from foredraft_engine.backends.cuda.kernels.experts import run_experts
from foredraft_engine.backends.cuda.kernels.lora import Slots, add_lora, find_slots
from foredraft_engine.backends.cuda.kernels.matmul import Matrix
from foredraft_engine.backends.cuda.kernels.packing import take_tokens
from foredraft_engine.backends.cuda.kernels.rope import Norms, rotate_and_store
from foredraft_engine.backends.cuda.kernels.routing import Routing, route
from foredraft_engine.backends.cuda.kernels.rowwise import MAX_PARTS, add_norm, add_parts, take_rows
from foredraft_engine.backends.cuda.kernels.states import States
from foredraft_engine.backends.cuda.weights import Experts
from foredraft_engine.backends.interface import DeltaWeights, HeadNorms, Ranks
from foredraft_engine.layer_specs import Activation

Product = Callable[[torch.Tensor, Matrix], torch.Tensor]
# One launch zeroes so many routings' tallies.
_TALLIES_AT_ONCE = 128


@dataclass(eq=False)
class Rows:
    """The sum of `parts`, plus `residual`, times `factor`. That is left to the next kernel, to save a launch.

    No kernel overwrites its input, so rows may share their tensors.
    """

    parts: torch.Tensor
    residual: torch.Tensor | None = None
    factor: float = 1.0

    def settle(self, summed: torch.Tensor) -> None:
        self.parts, self.residual, self.factor = summed.unsqueeze(0), None, 1.0

    def as_type(self, dtype: torch.dtype) -> torch.Tensor:
        found = add_parts(self.parts, self.residual, self.factor, dtype)
        if dtype == torch.float32:
            self.settle(found)
        return found

    def as_parts(self) -> torch.Tensor:
        if self.residual is not None or self.factor != 1:
            self.as_type(torch.float32)
        return self.parts

    def as_tensor(self) -> torch.Tensor:
        return self.parts.squeeze(0) if len(self.as_parts()) == 1 else self.as_type(torch.float32)


@dataclass(frozen=True, eq=False)
class Context:
    """What all the steps of one model share."""

    where: torch.device
    vocab_size: int
    attention: Sequence[AttentionLayer]
    experts: ExpertStore
    product: Product
    ranks: Ranks | None
    multiprocessors: int
    # For each of LoRA's targets: its slots, and itself without its activation.
    adapted: Mapping[Matrix, tuple[Slots, Matrix]]
    _uploaded: dict[torch.Tensor, torch.Tensor] = field(default_factory=dict)

    def resident(self, weight: torch.Tensor) -> torch.Tensor:
        """Models keep their norms on the host. Each is copied once, in the plain run before any capture."""
        if weight not in self._uploaded:
            self._uploaded[weight] = weight.to(
                self.where, torch.float32, copy=True, memory_format=torch.contiguous_format
            )
        return self._uploaded[weight]


@dataclass(eq=False)
class Launcher:
    """Queues a step of `rows` rows and `outputs` outputs, padding included."""

    context: Context
    plan: torch.Tensor
    attention_parts: torch.Tensor
    rows: int
    outputs: int
    # Takes their width, and returns the rows' hidden states in float32.
    read_inputs: Callable[[int], torch.Tensor]
    states: States | None = None
    captured: list[Rows] = field(default_factory=list)
    _selected: bool = False
    _row_slots: torch.Tensor | None = None
    _tallies: dict[int, list[torch.Tensor]] = field(default_factory=dict)

    def embed(self, table: Matrix) -> Rows:
        ranks = self.context.ranks
        first = ranks.rank * len(table.weight) if ranks else 0
        if table.packing:
            found = take_tokens(table.weight, table.packing, self.plan, self.rows, first)
        else:
            found = take_rows(table.weight, self.plan, layout.TOKEN, self.rows, first)
        return Rows((ranks.sum(found.float()) if ranks else found).unsqueeze(0))

    def hidden_states(self, width: int) -> Rows:
        return Rows(self.read_inputs(width).unsqueeze(0))

    def rms_norm(self, rows: Rows, weight: torch.Tensor, epsilon: float) -> Rows:
        gains = self.context.resident(weight)
        summed, normed = add_norm(rows.parts, rows.residual, gains, epsilon, rows.factor)
        rows.settle(summed)
        return Rows(normed.unsqueeze(0))

    def scale(self, rows: Rows, factor: float) -> Rows:
        if rows.factor != 1:
            rows.as_parts()
        return Rows(rows.parts, rows.residual, float(factor))

    def add(self, residual: Rows, rows: Rows) -> Rows:
        return Rows(rows.as_parts(), residual.as_tensor())

    def columns(self, rows: Rows, start: int, stop: int) -> Rows:
        return Rows(add_parts(rows.as_parts().narrow(2, start, stop - start)).unsqueeze(0))

    def join_columns(self, first: Rows, second: Rows) -> Rows:
        left, right = first.as_tensor(), second.as_tensor()
        widths = [left.shape[1], right.shape[1]]
        joined = left.new_empty(len(left), sum(widths), dtype=torch.promote_types(left.dtype, right.dtype))
        for target, source in zip(torch.split(joined, widths, 1), (left, right), strict=True):
            target.copy_(source)
        return Rows(joined.unsqueeze(0))

    def convolve_blocks(self, rows: Rows, changes: Rows, kernel: torch.Tensor, block_size: int) -> Rows:
        mixed = convolve_blocks(
            rows.as_tensor(), changes.as_tensor(), self.context.resident(kernel), block_size
        )
        return Rows(mixed.unsqueeze(0))

    def sum_ranks(self, rows: Rows) -> Rows:
        if not (ranks := self.context.ranks):
            return rows
        ours = rows.as_type(torch.float32)
        # The next kernel adds the ranks' results, as it would a product's parts.
        return Rows(ranks.partials(ours) if ranks.size <= MAX_PARTS.value else ranks.sum(ours)[None])

    def linear(self, rows: Rows, matrix: Matrix) -> Rows:
        narrow = rows.as_type(torch.bfloat16)
        if matrix not in self.context.adapted:
            return Rows(self.context.product(narrow, matrix))
        if self._row_slots is None:
            self._row_slots = find_slots(self.plan, len(narrow), of_outputs=self._selected)
        slots, plain = self.context.adapted[matrix]
        parts = self.context.product(narrow, plain).float()
        add_lora(parts, narrow, self._row_slots, slots)
        return Rows(gate_pairs(parts.squeeze(0), matrix.activation) if matrix.activation else parts)

    def add_linear(self, residual: Rows, rows: Rows, matrix: Matrix) -> Rows:
        return self.add(residual, self.sum_ranks(self.linear(rows, matrix)))

    def gate(self, gates: Rows, rows: Rows, activation: Activation) -> Rows:
        return Rows(gate(gates.as_parts(), rows.as_parts(), activation))

    def gated_linear(self, rows: Rows, gated: Matrix) -> Rows:
        return self.linear(rows, gated)

    def experts(
        self, rows: Rows, logits: Rows, experts: Experts, ahead: tuple[Rows, Experts] | None = None
    ) -> Rows:
        narrow, store = rows.as_type(torch.bfloat16), self.context.experts
        results = narrow.new_empty(experts.spec.top_k, *narrow.shape, dtype=torch.float32)
        routing = self._route(logits, experts, results)
        resident = store.fetch(experts, routing.tally)
        if ahead:
            store.fetch_ahead(ahead[1], self._route(*ahead).tally)
        run_experts(narrow, experts.spec, routing, experts.form, resident, results)
        mixed, *more = map(Rows, torch.split(results, MAX_PARTS.value))
        for later in more:
            mixed = self.add(mixed, later)
        return mixed

    def _route(self, logits: Rows, experts: Experts, results: torch.Tensor | None = None) -> Routing:
        count = experts.spec.count
        if not self._tallies.get(count):
            # Padded, so that all are aligned alike and one compiled kernel serves them.
            self._tallies[count] = list(
                self.plan.new_empty(_TALLIES_AT_ONCE, count + -count % 4).zero_().unbind()
            )
        tally, counted = self._tallies[count].pop(), layout.OUTPUTS if self._selected else layout.ROWS
        return route(logits.as_parts(), experts.spec, self.plan, counted, tally, experts.scales, results)

    def attention(
        self, qkv: Rows, layer: int, norms: HeadNorms | None = None, sinks: torch.Tensor | None = None
    ) -> Rows:
        context = self.context
        spec, cache, _, pattern = context.attention[layer]
        queries = self._rotate_and_store(qkv, layer, spec.heads, norms)
        sinks = None if sinks is None else context.resident(sinks)
        # Programs without a unit still take a moment, so small steps get fewer.
        programs = context.multiprocessors * (2 if self.rows <= 16 else 8)
        attended = attend(
            queries,
            cache,
            self.plan,
            self.attention_parts,
            spec.window,
            spec.scale,
            programs,
            pattern,
            sinks,
            causal=spec.causal,
        )
        return Rows(attended.unsqueeze(0))

    def store_kv(self, kv: Rows, layer: int, norms: HeadNorms | None = None) -> None:
        self._rotate_and_store(kv, layer, 0, norms)

    def _rotate_and_store(self, qkv: Rows, layer: int, heads: int, norms: HeadNorms | None) -> torch.Tensor:
        spec, cache, frequencies, _ = self.context.attention[layer]
        given = (norms.query, norms.key, norms.value) if norms else (None, None, None)
        query, key, value = (None if one is None else self.context.resident(one) for one in given)
        gains = Norms(query, key, value, norms.epsilon if norms else 0.0)
        return rotate_and_store(qkv.as_parts(), self.plan, cache, heads, frequencies, spec.rope.scale, gains)

    def gated_delta(self, qkvz: Rows, ba: Rows, layer: int, weights: DeltaWeights) -> Rows:
        assert self.states, "the model has no recurrent layers"
        given = (weights.convolution, weights.log_rates, weights.step_biases, weights.gain)
        convolution, rates, biases, gain = map(self.context.resident, given)
        resident = delta.Weights(convolution, rates, biases, gain, weights.epsilon)
        narrow, multiprocessors = qkvz.as_type(torch.bfloat16), self.context.multiprocessors
        out = delta.gated_delta(
            narrow, ba.as_parts(), self.plan, self.states, layer, resident, multiprocessors
        )
        return Rows(out.unsqueeze(0))

    def capture_layer(self, rows: Rows) -> None:
        # The norm that follows will add up the parts in any case.
        self.captured.append(rows)

    def select_outputs(self, rows: Rows) -> Rows:
        self._selected, self._row_slots = True, None
        return Rows(take_rows(rows.as_tensor(), self.plan, layout.OUTPUT, self.outputs).unsqueeze(0))

    def logits(self, rows: Rows, head: Matrix, cap: float | None = None) -> Rows:
        part = add_parts(self.linear(rows, head).parts, cap=float(cap) if cap else None)
        ranks = self.context.ranks
        return Rows((ranks.join(part).narrow(1, 0, self.context.vocab_size) if ranks else part).unsqueeze(0))
