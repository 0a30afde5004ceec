"""Reads one shard of a model's weights into a back end."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import torch

from foredraft.errors import SetupError
from foredraft_engine.backends.interface import Backend, DeltaWeights, HeadNorms
from foredraft_engine.checkpoint import Checkpoint, Progress, Tensors
from foredraft_engine.config import ModelConfig
from foredraft_engine.layer_specs import Activation, RecurrentSpec
from foredraft_engine.lora import Target
from foredraft_engine.models.builder import Builder, Slice, StoredExperts
from foredraft_engine.models.decoder import Decoder
from foredraft_engine.models.expert_reader import read_expert
from foredraft_engine.models.unpacker import UNUSED_TENSORS, read_bias, read_weight
from foredraft_engine.quantised import Quantised, Weight, join_rows, pad_rows
from foredraft_engine.shard import Shard
from foredraft_engine.tying import HEAD_WEIGHT

_NAMES_SHOWN = 3


def open_checkpoint(folder: Path, config: ModelConfig, progress: Progress | None = None) -> Checkpoint:
    return Checkpoint(folder, progress, config.family.renames)


class Loader(Builder):
    """`config` is the whole model's."""

    def __init__(self, config: ModelConfig, shard: Shard, tensors: Tensors, backend: Backend[Any]) -> None:
        super().__init__(config.options, shard, tied=config.tied_embeddings)
        self.caches_experts = backend.caches_experts
        self._config = config
        self._tensors = tensors
        self._backend = backend
        self._targets: list[Target[Any]] = []

    def load(self) -> Decoder:
        model = self._config.family(self)
        if isinstance(self._tensors, Checkpoint):
            self._check_nothing_is_left(self._tensors, [*model.harmless_tensors])
        return model

    def lora_targets(self) -> list[Target[Any]]:
        """Call it after `load`."""
        adaptable = self._config.base_shape.modules().keys()
        return [target for target in self._targets if adaptable >= target.widths.keys()]

    def vector(
        self, name: str | None, size: int, rows: range | None = None, *, plus: float = 0, times: float = 1
    ) -> torch.Tensor:
        stored = self._tensors.read(name, size, rows=rows) if name else torch.ones(size)
        return (stored.float() + plus) * times

    def array(self, name: str, *shape: int, index: int) -> torch.Tensor:
        return self._tensors.read(name, *shape, index=index).to(torch.float32, copy=True)

    def scalar(self, name: str) -> float:
        return float(self._tensors.read(name, 1))

    def head_norms(self, query: Any, key: Any, epsilon: float, value: Any = None) -> HeadNorms:
        return HeadNorms(query, key, epsilon, value)

    def table(self, module: str, tokens: int, width: int) -> Any:
        rows = self.shard.tokens(tokens)
        part = self._weight(Slice(module, tokens, width, rows))
        if missing := len(rows) - part.shape[0]:
            part = pad_rows(part, missing)
        return self._backend.matrix(part)

    def matrix(self, *parts: Slice) -> Any:
        return self._noted(
            self._backend.matrix(join_rows([*map(self._weight, parts)]), self._biases(parts)), parts
        )

    def gated_matrix(self, gate: Slice, up: Slice, activation: Activation) -> Any:
        matrix = self._backend.gated_matrix(self._weight(gate), self._weight(up), activation)
        return self._noted(matrix, (gate, up), gated=True)

    def float_matrix(self, *parts: Slice) -> Any:
        weight = join_rows([*map(self._weight, parts)])
        floats = weight.dequantise() if isinstance(weight, Quantised) else weight
        return self._backend.matrix(floats, self._biases(parts), quantise=False)

    def delta_weights(self, module: str, spec: RecurrentSpec, channels: Sequence[range]) -> DeltaWeights:
        taps = [
            self._tensors.read(f"{module}.conv1d.weight", spec.channels, 1, spec.conv_width, rows=one)
            for one in channels
        ]
        heads = self.shard.of(spec.value_heads)
        return DeltaWeights(
            torch.cat(taps).squeeze(1).float(),
            self.vector(f"{module}.A_log", spec.value_heads, heads),
            self.vector(f"{module}.dt_bias", spec.value_heads, heads),
            self.vector(f"{module}.norm.weight", spec.value_dim),
            self.epsilon,
        )

    def experts(self, stored: StoredExperts, scales: Any = None) -> Any:
        read = partial(read_expert, self._tensors, self._config.quantisation, stored, self.shard)
        return self._backend.experts(replace(stored.spec, inner=len(stored.inner(self.shard))), read, scales)

    def _weight(self, part: Slice) -> Weight:
        return read_weight(self._tensors, self._config.quantisation, part)

    def _biases(self, parts: Sequence[Slice]) -> torch.Tensor | None:
        return (
            torch.cat([read_bias(self._tensors, part, self.shard) for part in parts])
            if parts[0].bias
            else None
        )

    def _noted(self, matrix: Any, parts: tuple[Slice, ...], *, gated: bool = False) -> Any:
        widths = {part.module: part.shape[0] for part in parts}
        self._targets.append(Target(matrix, parts[0].shape[1], widths, gated))
        return matrix

    def _check_nothing_is_left(self, checkpoint: Checkpoint, harmless: list[str]) -> None:
        """A tensor that was trained and is not applied would make the text silently wrong."""
        if self._config.quantisation:
            harmless += UNUSED_TENSORS
        if self.tied:
            # It was found to equal the embedding.
            harmless.append(HEAD_WEIGHT)
        left = [
            stored
            for name, stored in checkpoint.unread.items()
            # Beside its text model, a multimodal checkpoint has towers for images and sound.
            if not any(fnmatchcase(name, one) for one in harmless)
            and (name != stored or not self._config.multimodal)
        ]
        if left:
            more = f" and {len(left) - _NAMES_SHOWN} more" if len(left) > _NAMES_SHOWN else ""
            raise SetupError(
                f"the weights in {checkpoint.folder} hold {', '.join(left[:_NAMES_SHOWN])}{more}, which "
                f"{self._config.architecture} does not use with this config.json: correct it, or remove them",
                reason="UNSUPPORTED_OPTION",
            )
