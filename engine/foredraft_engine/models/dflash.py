"""DFlash, with DFlash2's convolutions: one pass scores a whole block of positions."""

from __future__ import annotations

from typing import TYPE_CHECKING

from foredraft_engine.drafter_config import DFlash2Config, DFlashConfig, DrafterConfig
from foredraft_engine.models.blocks import Mlp, Read, Rows, Select
from foredraft_engine.models.builder import Builder, Slice
from foredraft_engine.models.decoder import scaled
from foredraft_engine.models.drafter import DraftAttention, Tables, read_norm, unchanged

if TYPE_CHECKING:
    from foredraft_engine.models.blocks import Ops


class _Layer:
    def __init__(self, build: Builder, config: DrafterConfig, index: int) -> None:
        name = f"layers.{index}"
        self._norm = read_norm(build, f"{name}.input_layernorm")
        self.attention = DraftAttention(build, config, name, index, build.hidden)
        mlp_norm = read_norm(build, f"{name}.post_attention_layernorm")
        self._mlp = Mlp(build, f"{name}.mlp", mlp_norm, config.intermediate_size)

    def __call__(self, ops: Ops, hidden: Rows, select: Select) -> Rows:
        attended = self.attention(ops, self._norm(ops, hidden))
        return self._mlp.add_to(ops, ops.add_linear(select(hidden), select(attended), self.attention.out))


class _Convolutions:
    """Mixes each row with those before it in its block, on both sides of a sublayer."""

    def __init__(self, build: Builder, name: str, config: DFlash2Config, block_size: int) -> None:
        shape = (2, config.kernel_size, build.hidden)
        self._kernels = [build.array(f"{name}.base_kernel", *shape, index=side) for side in (0, 1)]
        width = config.kernel_size * build.hidden // config.group_size
        self._projections = [
            build.matrix(
                Slice(f"{name}.kernel_projection", 2 * width, build.hidden, range(first, first + width))
            )
            for first in (0, width)
        ]
        self._block_size = block_size

    def around(self, ops: Ops, sublayer: Read, rows: Rows) -> Rows:
        def convolve(values: Rows, side: int) -> Rows:
            changes = ops.linear(rows, self._projections[side])
            return ops.convolve_blocks(values, changes, self._kernels[side], self._block_size)

        return convolve(sublayer(ops, convolve(rows, 0)), 1)


class _ConvolvedLayer:
    def __init__(
        self, build: Builder, config: DrafterConfig, index: int, second: DFlash2Config, block_size: int
    ) -> None:
        name = f"layers.{index}"
        self._norm = read_norm(build, f"{name}.input_layernorm")
        self.attention = DraftAttention(build, config, name, index, build.hidden)
        self._mlp_norm = read_norm(build, f"{name}.post_attention_layernorm")
        self._mlp = Mlp(build, f"{name}.mlp", unchanged, config.intermediate_size)
        self._attention_conv, self._mlp_conv = (
            _Convolutions(build, f"{name}.{part}_conv", second, block_size) for part in ("attention", "mlp")
        )

    def _attend(self, ops: Ops, rows: Rows) -> Rows:
        return ops.linear(self.attention(ops, rows), self.attention.out)

    def __call__(self, ops: Ops, hidden: Rows, select: Select) -> Rows:
        hidden = ops.add(hidden, self._attention_conv.around(ops, self._attend, self._norm(ops, hidden)))
        return select(ops.add(hidden, self._mlp_conv.around(ops, self._mlp, self._mlp_norm(ops, hidden))))


class DFlash:
    """Every segment of `forward` is one block: the anchor, and then mask tokens."""

    def __init__(self, build: Builder, config: DrafterConfig, method: DFlashConfig, tables: Tables) -> None:
        self._method, self._tables, self._width = method, tables, build.hidden
        self._hidden_norm = read_norm(build, "hidden_norm")
        second = method.dflash2
        self._layers = [
            _ConvolvedLayer(build, config, index, second, method.block_size)
            if second
            else _Layer(build, config, index)
            for index in range(len(config.attention))
        ]
        self._final_norm = read_norm(build, "norm", times=method.logit_scale)
        self._selector = second and build.matrix(
            Slice("candidate_selector.hidden_projection", second.selector_rank, build.hidden)
        )

    def store_context(self, ops: Ops) -> Rows:
        context = self._hidden_norm(ops, ops.hidden_states(self._width))
        for layer in self._layers:
            layer.attention.store(ops, context)
        return ops.select_outputs(context)

    def forward(self, ops: Ops) -> Rows:
        method = self._method
        hidden = scaled(ops, ops.embed(self._tables.embedding), method.embedding_scale)
        for layer in self._layers:
            hidden = layer(
                ops, hidden, ops.select_outputs if layer is self._layers[-1] else lambda rows: rows
            )
        normed = self._final_norm(ops, hidden)
        ops.capture_layer(normed)
        if method.dflash2:
            # The norm's gain holds the logits' scale, which the selector does not share.
            ops.capture_layer(scaled(ops, ops.linear(normed, self._selector), 1 / method.logit_scale))
        return ops.logits(normed, self._tables.head, method.logit_cap)
