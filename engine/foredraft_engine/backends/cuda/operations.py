"""A model's operations, as kernel launches. They see the step only through the plan on the device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

from foredraft_engine.backends.cuda.kernels import layout
from foredraft_engine.backends.cuda.kernels.attention import attend
from foredraft_engine.backends.cuda.kernels.lora import Slots, add_lora, find_slots
from foredraft_engine.backends.cuda.kernels.matmul import Matrix, swiglu
from foredraft_engine.backends.cuda.kernels.packing import take_tokens
from foredraft_engine.backends.cuda.kernels.rope import rotate_and_store
from foredraft_engine.backends.cuda.kernels.rowwise import MAX_PARTS, add_norm, add_parts, take_rows
from foredraft_engine.backends.interface import HeadNorms, Ranks
from foredraft_engine.config import ModelConfig

Product = Callable[[torch.Tensor, Matrix], torch.Tensor]


@dataclass(eq=False)
class Rows:
    """The sum of `parts`, plus `residual`. It is left to the next kernel, which saves a launch."""

    parts: torch.Tensor
    residual: torch.Tensor | None = None

    def settle(self, summed: torch.Tensor) -> None:
        self.parts, self.residual = summed.unsqueeze(0), None

    def as_type(self, dtype: torch.dtype) -> torch.Tensor:
        if len(self.parts) > 1 or self.residual is not None:
            self.settle(add_parts(self.parts, self.residual))
        return self.parts.squeeze(0).to(dtype)


@dataclass(frozen=True, eq=False)
class Context:
    """What all the steps of one model share."""

    config: ModelConfig
    cache: torch.Tensor
    cache_scales: torch.Tensor | None
    frequencies: torch.Tensor
    product: Product
    ranks: Ranks | None
    multiprocessors: int
    # For each of LoRA's targets: its slots, and itself without SwiGLU.
    adapted: Mapping[Matrix, tuple[Slots, Matrix]]
    _uploaded: dict[torch.Tensor, torch.Tensor] = field(default_factory=dict)

    def resident(self, weight: torch.Tensor) -> torch.Tensor:
        """Models keep their norms on the host. Each is copied once, in the plain run before any capture."""
        if weight not in self._uploaded:
            self._uploaded[weight] = weight.to(self.cache.device, torch.float32)
        return self._uploaded[weight]


@dataclass(eq=False)
class Launcher:
    """Queues a step of `rows` rows and `outputs` outputs, padding included."""

    context: Context
    plan: torch.Tensor
    attention_parts: torch.Tensor
    rows: int
    outputs: int
    captured: list[Rows] = field(default_factory=list)
    _selected: bool = False
    _row_slots: torch.Tensor | None = None

    def embed(self, table: Matrix) -> Rows:
        ranks = self.context.ranks
        first = ranks.rank * len(table.weight) if ranks else 0
        if table.packing:
            found = take_tokens(table.weight, table.packing, self.plan, self.rows, first)
        else:
            found = take_rows(table.weight, self.plan, layout.TOKEN, self.rows, first)
        return Rows((ranks.sum(found.float()) if ranks else found).unsqueeze(0))

    def rms_norm(self, rows: Rows, weight: torch.Tensor, epsilon: float) -> Rows:
        summed, normed = add_norm(rows.parts, rows.residual, self.context.resident(weight), epsilon)
        rows.settle(summed)
        return Rows(normed.unsqueeze(0))

    def linear(self, rows: Rows, matrix: Matrix) -> Rows:
        narrow = rows.as_type(torch.bfloat16)
        if matrix not in self.context.adapted:
            return Rows(self.context.product(narrow, matrix))
        if self._row_slots is None:
            self._row_slots = find_slots(self.plan, len(narrow), of_outputs=self._selected)
        slots, plain = self.context.adapted[matrix]
        parts = self.context.product(narrow, plain).float()
        add_lora(parts, narrow, self._row_slots, slots)
        return Rows(swiglu(parts.squeeze(0)) if matrix.gated else parts)

    def add_linear(self, residual: Rows, rows: Rows, matrix: Matrix) -> Rows:
        product = self.linear(rows, matrix)
        if ranks := self.context.ranks:
            ours = product.as_type(torch.float32)
            # The next kernel adds the ranks' results, as it would a product's parts.
            product.parts = ranks.partials(ours) if ranks.size <= MAX_PARTS.value else ranks.sum(ours)[None]
        return Rows(product.parts, residual.as_type(torch.float32))

    def swiglu(self, rows: Rows, gated: Matrix) -> Rows:
        return self.linear(rows, gated)

    def attention(self, qkv: Rows, layer: int, norms: HeadNorms | None = None) -> Rows:
        context = self.context
        config, cache = context.config, context.cache.select(0, layer)
        scales = None if context.cache_scales is None else context.cache_scales.select(0, layer)
        weights = (
            (context.resident(norms.query), context.resident(norms.key), norms.epsilon) if norms else None
        )
        queries = rotate_and_store(
            qkv.parts, self.plan, cache, context.frequencies, config.rope.scale, weights, scales
        )
        # Programs without a unit still take a moment, so small steps get fewer.
        programs = context.multiprocessors * (2 if self.rows <= 16 else 8)
        attended = attend(
            queries,
            cache,
            self.plan,
            self.attention_parts,
            config.window(layer),
            programs,
            cache_scales=scales,
        )
        return Rows(attended.unsqueeze(0))

    def capture_layer(self, rows: Rows) -> None:
        # No kernel overwrites its input, and the norm that follows will add up the parts in any case.
        self.captured.append(rows)

    def select_outputs(self, rows: Rows) -> Rows:
        self._selected, self._row_slots = True, None
        whole = rows.as_type(rows.parts.dtype if rows.residual is None else torch.float32)
        return Rows(take_rows(whole, self.plan, layout.OUTPUT, self.outputs).unsqueeze(0))

    def logits(self, rows: Rows, head: Matrix) -> Rows:
        part, ranks = self.linear(rows, head).as_type(torch.float32), self.context.ranks
        whole = ranks.join(part).narrow(1, 0, self.context.config.vocab_size) if ranks else part
        return Rows(whole.unsqueeze(0))
