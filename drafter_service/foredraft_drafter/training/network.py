"""DFlash as it is trained: many blocks of one sequence at once. The weights have the authors' names."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from foredraft_drafter.training.recipe import Shape


class Pass(NamedTuple):
    """Some rows, and the queries and keys of their last attention: `[head, row or source, head_dim]`."""

    rows: Tensor
    queries: Tensor
    keys: Tensor


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class Norm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        # Under autocast the rows are bfloat16 and the gain is not.
        return super().forward(x.float())


def _apply_rope(heads: Tensor, cos_sin: Tensor) -> Tensor:
    """Takes `[row, head, head_dim]`, and each row's cosines and sines."""
    (first, second), (cos, sin) = heads.chunk(2, dim=-1), cos_sin[:, None].chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self._head_dim = shape.head_dim
        self._group = shape.heads // shape.kv_heads
        self.q_proj = _linear(shape.hidden_size, shape.heads * shape.head_dim)
        self.k_proj = _linear(shape.hidden_size, shape.kv_heads * shape.head_dim)
        self.v_proj = _linear(shape.hidden_size, shape.kv_heads * shape.head_dim)
        self.o_proj = _linear(shape.heads * shape.head_dim, shape.hidden_size)
        self.q_norm = Norm(shape.head_dim, shape.epsilon)
        self.k_norm = Norm(shape.head_dim, shape.epsilon)

    def forward(self, sources: Tensor, cos_sin: Tensor, query_rows: Tensor, visible: Tensor) -> Pass:
        """Every source has a key and a value. Only those in `query_rows` have a query."""
        heads = (-1, self._head_dim)
        queries = _apply_rope(
            self.q_norm(self.q_proj(sources[query_rows]).unflatten(1, heads)), cos_sin[query_rows]
        )
        keys = _apply_rope(self.k_norm(self.k_proj(sources).unflatten(1, heads)), cos_sin)
        values = self.v_proj(sources).unflatten(1, heads)
        if self._group > 1:
            # With `enable_gqa` and a mask, a GPU would fall back on a kernel that stores every score.
            keys, values = (one.repeat_interleave(self._group, dim=1) for one in (keys, values))
        queries, keys, values = (one.transpose(0, 1)[None] for one in (queries, keys, values))
        attended = functional.scaled_dot_product_attention(queries, keys, values, visible)
        return Pass(self.o_proj(attended[0].transpose(0, 1).flatten(1)), queries[0], keys[0])


class Mlp(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = _linear(shape.hidden_size, shape.intermediate_size)
        self.up_proj = _linear(shape.hidden_size, shape.intermediate_size)
        self.down_proj = _linear(shape.intermediate_size, shape.hidden_size)

    def forward(self, rows: Tensor) -> Tensor:
        result: Tensor = self.down_proj(functional.silu(self.gate_proj(rows)) * self.up_proj(rows))
        return result


class Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.input_layernorm = Norm(shape.hidden_size, shape.epsilon)
        self.self_attn = Attention(shape)
        self.post_attention_layernorm = Norm(shape.hidden_size, shape.epsilon)
        self.mlp = Mlp(shape)

    def forward(
        self, context: Tensor, rows: Tensor, cos_sin: Tensor, wanted: Tensor, visible: Tensor
    ) -> Pass:
        """Returns the rows that `wanted` lists."""
        sources = torch.cat([context, self.input_layernorm(rows)])
        attended, queries, keys = self.self_attn(sources, cos_sin, len(context) + wanted, visible[wanted])
        rows = rows[wanted] + attended
        return Pass(rows + self.mlp(self.post_attention_layernorm(rows)), queries, keys)


class Network(nn.Module):
    """`fc` is one matrix per captured layer, over inputs scaled to unit size. `checkpoint` undoes both."""

    tap_scales: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        hidden = shape.hidden_size
        # Saved training state holds it under this name.
        self.register_buffer("tap_scales", torch.ones(len(shape.captured_layers), hidden))
        self.fc = nn.ParameterList(torch.empty(hidden, hidden) for _ in shape.captured_layers)
        self.hidden_norm = Norm(hidden, shape.epsilon)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.norm = Norm(hidden, shape.epsilon)

    def _cos_sin(self, positions: Tensor) -> Tensor:
        pairs = torch.arange(0, self.shape.head_dim, 2, device=positions.device)
        angles = positions[:, None] * self.shape.rope_theta ** (-pairs / self.shape.head_dim)
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    def forward(self, captured_layers: Tensor, blocks: Tensor, anchors: Tensor) -> Pass:
        """Returns the head's input for every row after an anchor: `[block, row - 1, hidden]`.

        Args:
            captured_layers: `[position, layer, hidden]`, up to the last anchor at least.
            blocks: The embeddings, `[block, row, hidden]`.
            anchors: The position of each block's first row.
        """
        count, width, _ = blocks.shape
        scaled = captured_layers[: int(anchors.max())] * self.tap_scales
        context = self.hidden_norm(
            sum(functional.linear(scaled[:, at], part) for at, part in enumerate(self.fc))
        )
        earlier = torch.arange(len(context), device=anchors.device)
        all_rows = torch.arange(count * width, device=anchors.device)
        block, offset = all_rows // width, all_rows % width
        cos_sin = self._cos_sin(torch.cat([earlier, anchors[block] + offset]))
        # The target has not run on the anchor when a block is drafted, so its hidden state is masked too.
        visible = torch.cat([earlier < anchors[block, None], block == block[:, None]], dim=1)
        draft_rows = all_rows.view(count, width)[:, 1:].flatten()
        rows = blocks.flatten(0, 1)
        for layer in self.layers:
            wanted = draft_rows if layer is self.layers[-1] else all_rows
            rows, queries, keys = layer(context, rows, cos_sin, wanted, visible)
        return Pass(self.norm(rows).unflatten(0, (count, width - 1)), queries, keys)

    def checkpoint(self) -> dict[str, Tensor]:
        weights = {name: one.detach() for name, one in self.named_parameters() if not name.startswith("fc.")}
        weights["fc.weight"] = torch.cat(list(self.fc), dim=1).detach() * self.tap_scales.flatten()
        return weights
