"""The Llama family."""

from dataclasses import dataclass
from typing import Generic

import torch

from foredraft_engine.backends.interface import Backend, Matrix, Operations, Rows
from foredraft_engine.checkpoint import Checkpoint
from foredraft_engine.config import ModelConfig


@dataclass(frozen=True)
class _Layer(Generic[Matrix]):
    attention_norm: torch.Tensor
    qkv: Matrix
    attention_out: Matrix
    mlp_norm: torch.Tensor
    gate_up: Matrix
    down: Matrix


class Llama(Generic[Matrix]):
    def __init__(self, config: ModelConfig, checkpoint: Checkpoint, backend: Backend[Matrix]) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        query_width, kv_width = config.heads * config.head_dim, config.kv_heads * config.head_dim

        def weight(name: str, *shape: int) -> torch.Tensor:
            return checkpoint.read(f"{name}.weight", *shape)

        def norm(name: str) -> torch.Tensor:
            return weight(name, hidden).to(torch.float32, copy=True)

        def layer(name: str) -> _Layer[Matrix]:
            widths = {"q": query_width, "k": kv_width, "v": kv_width}
            qkv = (weight(f"{name}.self_attn.{part}_proj", width, hidden) for part, width in widths.items())
            gate_up = (weight(f"{name}.mlp.{part}_proj", inner, hidden) for part in ("gate", "up"))
            return _Layer(
                attention_norm=norm(f"{name}.input_layernorm"),
                qkv=backend.matrix(torch.cat(list(qkv))),
                attention_out=backend.matrix(weight(f"{name}.self_attn.o_proj", hidden, query_width)),
                mlp_norm=norm(f"{name}.post_attention_layernorm"),
                gate_up=backend.gated_matrix(*gate_up),
                down=backend.matrix(weight(f"{name}.mlp.down_proj", hidden, inner)),
            )

        self._epsilon = config.norm_epsilon
        self._embedding = self._head = backend.matrix(weight("model.embed_tokens", config.vocab_size, hidden))
        if not config.tied_embeddings:
            self._head = backend.matrix(weight("lm_head", config.vocab_size, hidden))
        self._layers = [layer(f"model.layers.{index}") for index in range(config.layers)]
        self._final_norm = norm("model.norm")

    def forward(self, ops: Operations[Matrix, Rows]) -> Rows:
        hidden = ops.embed(self._embedding)
        for index, layer in enumerate(self._layers):
            qkv = ops.linear(ops.rms_norm(hidden, layer.attention_norm, self._epsilon), layer.qkv)
            attended = ops.attention(qkv, index)
            if layer is self._layers[-1]:
                # Every key and value is stored by now, so the other rows have done their work.
                hidden, attended = ops.select_outputs(hidden), ops.select_outputs(attended)
            hidden = ops.add_linear(hidden, attended, layer.attention_out)
            inner = ops.swiglu(ops.rms_norm(hidden, layer.mlp_norm, self._epsilon), layer.gate_up)
            hidden = ops.add_linear(hidden, inner, layer.down)
        return ops.linear(ops.rms_norm(hidden, self._final_norm, self._epsilon), self._head)
