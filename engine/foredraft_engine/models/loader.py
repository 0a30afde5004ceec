"""Reads one shard of a decoder's weights into a back end."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Generic

import torch

from foredraft.errors import SetupError
from foredraft_engine.backends.interface import Backend, HeadNorms, Matrix
from foredraft_engine.checkpoint import Checkpoint, Tensors
from foredraft_engine.config import ModelConfig, Shard
from foredraft_engine.models import FAMILIES
from foredraft_engine.models.unpacker import UNUSED_TENSORS, Unpacker
from foredraft_engine.quantised import Weight, join_rows, pad_rows
from foredraft_engine.tying import HEAD_WEIGHT

_NAMES_SHOWN = 3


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
        self._tensors = tensors
        self._read = tensors.read
        self._backend = backend

    def norm(self, name: str, width: int) -> torch.Tensor:
        return self._read(f"{name}.weight", width).to(torch.float32, copy=True)

    def weight(
        self, name: str, outputs: int, inputs: int, rows: range | None = None, columns: range | None = None
    ) -> Weight:
        """Returns those of the rows and columns that a module's matrix has, quantised if it is stored so."""
        scheme = self._config.quantisation
        if scheme is None or name in scheme.floats:
            return self._read(f"{name}.weight", outputs, inputs, rows=rows, columns=columns)
        if not isinstance(self._tensors, Checkpoint):
            raise SetupError("a model with a quantization_config can be read only from its checkpoint")
        rows = range(outputs) if rows is None else range(rows.start, min(rows.stop, outputs))
        return Unpacker(self._tensors, scheme, name, (outputs, inputs), rows, columns or range(inputs)).read()

    def table(self, name: str) -> Matrix:
        config, tokens = self._config, self._shard.tokens
        part = self.weight(name, config.vocab_size, config.hidden_size, rows=tokens)
        if missing := len(tokens) - part.shape[0]:
            part = pad_rows(part, missing)
        return self._backend.matrix(part)

    def layer(self, name: str) -> Layer[Matrix]:
        hidden, inner, ours = self._config.hidden_size, self._config.intermediate_size, self._shard.inner
        gate_up = (
            self.weight(f"{name}.mlp.{part}_proj", inner, hidden, rows=ours) for part in ("gate", "up")
        )
        return Layer(
            attention_norm=self.norm(f"{name}.input_layernorm", hidden),
            qkv=self._qkv(f"{name}.self_attn"),
            head_norms=self._head_norms(f"{name}.self_attn"),
            attention_out=self._attention_out(f"{name}.self_attn.o_proj"),
            mlp_norm=self.norm(f"{name}.post_attention_layernorm", hidden),
            gate_up=self._backend.gated_matrix(*gate_up),
            down=self._backend.matrix(self.weight(f"{name}.mlp.down_proj", hidden, inner, columns=ours)),
        )

    def check_nothing_is_left(self) -> None:
        """A tensor that was trained and is not applied would make the text silently wrong."""
        if not isinstance(self._tensors, Checkpoint):
            return
        config = self._config
        harmless = [*FAMILIES[config.architecture].harmless_tensors]
        if config.quantisation:
            harmless += UNUSED_TENSORS
        if config.tied_embeddings:
            # It was found to equal the embedding.
            harmless.append(HEAD_WEIGHT)
        if config.attention.output_bias and self._shard.rank:
            # Rank 0 reads these, and misses none.
            harmless.append("model.layers.*.self_attn.o_proj.bias")
        left = [name for name in self._tensors.unread if not any(fnmatchcase(name, one) for one in harmless)]
        if left:
            more = f" and {len(left) - _NAMES_SHOWN} more" if len(left) > _NAMES_SHOWN else ""
            raise SetupError(
                f"the weights in {self._tensors.folder} hold {', '.join(left[:_NAMES_SHOWN])}{more}, which "
                f"{config.architecture} does not use with this config.json: correct it, or remove them",
                reason="UNSUPPORTED_OPTION",
            )

    def _dimensions(self, heads: range) -> range:
        return range(heads.start * self._config.head_dim, heads.stop * self._config.head_dim)

    def _qkv(self, name: str) -> Matrix:
        config, shard = self._config, self._shard
        queries = (config.heads * config.head_dim, self._dimensions(shard.heads))
        keys = (config.kv_heads * config.head_dim, self._dimensions(shard.kv_heads))
        parts = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}.items()
        weight = join_rows(
            [self.weight(part, size, config.hidden_size, ours) for part, (size, ours) in parts]
        )
        if not config.attention.qkv_bias:
            return self._backend.matrix(weight)
        biases = [self._read(f"{part}.bias", size, rows=ours) for part, (size, ours) in parts]
        return self._backend.matrix(weight, torch.cat(biases))

    def _head_norms(self, name: str) -> HeadNorms | None:
        config = self._config
        if not config.attention.head_norms:
            return None
        query, key = (self.norm(f"{name}.{part}_norm", config.head_dim) for part in "qk")
        return HeadNorms(query, key, config.norm_epsilon)

    def _attention_out(self, name: str) -> Matrix:
        config, ours = self._config, self._dimensions(self._shard.heads)
        weight = self.weight(name, config.hidden_size, config.heads * config.head_dim, columns=ours)
        # The ranks' products are summed, so only one of them may add the bias.
        biased = config.attention.output_bias and self._shard.rank == 0
        return self._backend.matrix(
            weight, self._read(f"{name}.bias", config.hidden_size) if biased else None
        )
