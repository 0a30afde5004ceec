"""Runs a model over a text, and averages its queries as they enter RoPE."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch.nn import functional

from foredraft_engine.backends.interface import Backend, HeadNorms, Operations
from foredraft_engine.checkpoint import Progress
from foredraft_engine.config import ModelConfig
from foredraft_engine.eviction.statistics import QueryStatistics, identify_weights
from foredraft_engine.kv_budget import uniform_attention
from foredraft_engine.layer_specs import AttentionSpec
from foredraft_engine.models.loader import Loader, open_checkpoint
from foredraft_engine.step import Segment
from foredraft_kv import blocks_for

# The text is read in passages, so that the time grows only in step with its length.
_PASSAGE_TOKENS = 2048
_STEP_TOKENS = 256


class _Capturing:
    """Wraps a back end's operations, to capture the input and the norms of every attention."""

    def __init__(self, ops: Operations[Any, Any], norms: dict[int, HeadNorms | None]) -> None:
        self._ops = ops
        self._norms = norms

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def attention(self, qkv: Any, layer: int, norms: HeadNorms | None, sinks: Any) -> Any:
        self._ops.capture_layer(qkv)
        self._norms[layer] = norms
        return self._ops.attention(qkv, layer, norms, sinks)


def _sum_queries(qkv: torch.Tensor, norms: HeadNorms | None, spec: AttentionSpec) -> torch.Tensor:
    """Returns `[real or imaginary part or magnitude, head, band]`."""
    queries = qkv[:, : spec.heads * spec.head_dim].reshape(len(qkv), spec.heads, -1)
    if norms:
        queries = functional.rms_norm(queries, [spec.head_dim], norms.query.to(qkv.device), norms.epsilon)
    real, imag = queries.chunk(2, dim=-1)
    return torch.stack([real, imag, real.hypot(imag)]).sum(1).cpu()


def passage_tokens(config: ModelConfig) -> int:
    return min(_PASSAGE_TOKENS, config.context_length)


def calibrate(
    folder: Path, backend: Backend[Any], tokens: Sequence[int], progress: Progress | None = None
) -> QueryStatistics:
    """`progress` is told the tokens read so far, and the tokens in all."""
    config = ModelConfig.read(folder)
    spec = uniform_attention(config)
    model = Loader(config, config.shard(), open_checkpoint(folder, config), backend).load()
    length = passage_tokens(config)
    blocks = list(range(blocks_for(length)))
    norms: dict[int, HeadNorms | None] = {}
    executable = backend.compile(
        lambda ops: model.forward(cast("Operations[Any, Any]", _Capturing(ops, norms))), config, len(blocks)
    )
    sums = torch.zeros(config.layers, 3, spec.heads, spec.head_dim // 2, dtype=torch.float64)
    for first in range(0, len(tokens), length):
        passage = tokens[first : first + length]
        for start in range(0, len(passage), _STEP_TOKENS):
            executable.run([Segment(passage[start : start + _STEP_TOKENS], blocks, start, start, 0)])
            for layer, qkv in enumerate(executable.captured_layers()):
                sums[layer] += _sum_queries(qkv, norms[layer], spec)
        if progress:
            progress(first + len(passage), len(tokens))
    real, imag, magnitude = (sums / len(tokens)).float().unbind(1)
    return QueryStatistics(real, imag, magnitude, identify_weights(folder), len(tokens))
