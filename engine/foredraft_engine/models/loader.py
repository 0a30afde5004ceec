"""Reads one shard of a decoder's weights into a back end."""

from dataclasses import dataclass
from typing import Generic

import torch

from foredraft_engine.backends.interface import Backend, HeadNorms, Matrix
from foredraft_engine.checkpoint import Tensors
from foredraft_engine.config import ModelConfig, Shard


@dataclass(frozen=True)
class Layer(Generic[Matrix]):
    attention_norm: torch.Tensor
    qkv: Matrix
    head_norms: HeadNorms | None
    attention_out: Matrix
    mlp_norm: torch.Tensor
    gate_up: Matrix
    down: Matrix


class Loader(Generic[Matrix]):
    def __init__(self, config: ModelConfig, shard: Shard, tensors: Tensors, backend: Backend[Matrix]) -> None:
        self._config = config
        self._shard = shard
        self._read = tensors.read
        self._backend = backend

    def norm(self, name: str, width: int) -> torch.Tensor:
        return self._read(f"{name}.weight", width).to(torch.float32, copy=True)

    def table(self, name: str) -> Matrix:
        config, tokens = self._config, self._shard.tokens
        part = self._read(f"{name}.weight", config.vocab_size, config.hidden_size, rows=tokens)
        if missing := len(tokens) - len(part):
            part = torch.nn.functional.pad(part, (0, 0, 0, missing))
        return self._backend.matrix(part)

    def layer(self, name: str) -> Layer[Matrix]:
        hidden, inner, ours = self._config.hidden_size, self._config.intermediate_size, self._shard.inner
        gate_up = (
            self._read(f"{name}.mlp.{part}_proj.weight", inner, hidden, rows=ours) for part in ("gate", "up")
        )
        return Layer(
            attention_norm=self.norm(f"{name}.input_layernorm", hidden),
            qkv=self._qkv(f"{name}.self_attn"),
            head_norms=self._head_norms(f"{name}.self_attn"),
            attention_out=self._attention_out(f"{name}.self_attn.o_proj"),
            mlp_norm=self.norm(f"{name}.post_attention_layernorm", hidden),
            gate_up=self._backend.gated_matrix(*gate_up),
            down=self._backend.matrix(
                self._read(f"{name}.mlp.down_proj.weight", hidden, inner, columns=ours)
            ),
        )

    def _dimensions(self, heads: range) -> range:
        return range(heads.start * self._config.head_dim, heads.stop * self._config.head_dim)

    def _qkv(self, name: str) -> Matrix:
        config, shard = self._config, self._shard
        keys = (config.kv_heads, shard.kv_heads)
        parts = {"q": (config.heads, shard.heads), "k": keys, "v": keys}

        def joined(kind: str, *inputs: int) -> torch.Tensor:
            return torch.cat(
                [
                    self._read(
                        f"{name}.{part}_proj.{kind}",
                        heads * config.head_dim,
                        *inputs,
                        rows=self._dimensions(ours),
                    )
                    for part, (heads, ours) in parts.items()
                ]
            )

        weight = joined("weight", config.hidden_size)
        return self._backend.matrix(weight, joined("bias") if config.attention.qkv_bias else None)

    def _head_norms(self, name: str) -> HeadNorms | None:
        config = self._config
        if not config.attention.head_norms:
            return None
        query, key = (self.norm(f"{name}.{part}_norm", config.head_dim) for part in "qk")
        return HeadNorms(query, key, config.norm_epsilon)

    def _attention_out(self, name: str) -> Matrix:
        config, ours = self._config, self._dimensions(self._shard.heads)
        weight = self._read(
            f"{name}.weight", config.hidden_size, config.heads * config.head_dim, columns=ours
        )
        # The ranks' products are summed, so only one of them may add the bias.
        biased = config.attention.output_bias and self._shard.rank == 0
        return self._backend.matrix(
            weight, self._read(f"{name}.bias", config.hidden_size) if biased else None
        )
