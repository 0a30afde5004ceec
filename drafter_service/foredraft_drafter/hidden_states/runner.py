"""A loaded drafter: a family's two passes over one KV cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from foredraft_engine import _batch
from foredraft_engine.backends.choice import GPU_MAX_OUTPUTS
from foredraft_engine.backends.interface import Backend, Collect, Executable, Forward, QueueingBackend
from foredraft_engine.config import ModelConfig
from foredraft_engine.sampling import SamplingBatch
from foredraft_engine.step import Step

# A CPU draws noise for every candidate, and an unsure drafter has thousands. Those beyond this seldom win.
_SAMPLED_TOP_K = 64


class Prediction(NamedTuple):
    """Both have a row for each output, and are valid until the next pass.

    Attributes:
        logits: Over the target's whole vocabulary.
        captured: What the family captures last.
    """

    logits: torch.Tensor
    captured: torch.Tensor


class Vocabulary(Protocol):
    def spread(
        self, logits: torch.Tensor, head_input: torch.Tensor, contexts: Sequence[_batch.ContextState]
    ) -> torch.Tensor:
        """Turns the logits of a head that has only some tokens into rows over all."""


class DraftRunner:
    """On a GPU its methods only queue work. `config` describes the drafter's layers and cache.

    It has a cache of its own, which `store_context` fills, or it reads that of `cache_of`.
    """

    def __init__(
        self,
        forward: Forward[Any],
        config: ModelConfig,
        backend: Backend[Any],
        blocks: int,
        vocabulary: Vocabulary | None = None,
        *,
        store_context: Forward[Any] | None = None,
        cache_of: Executable | None = None,
    ) -> None:
        self.device = backend.device
        self.blocks = blocks
        self.vocab_size = config.vocab_size
        # Bounds the logits that exist at once.
        self.pass_rows = GPU_MAX_OUTPUTS if self.device.type == "cuda" else 512
        self._vocabulary = vocabulary
        self._sample = backend.sample
        self._start_sampling = backend.start_sampling if isinstance(backend, QueueingBackend) else None
        self._forward = backend.compile(forward, config, blocks, cache_of=cache_of)
        if store_context:
            self._store_context = backend.compile(store_context, config, blocks, cache_of=self._forward)

    def store_contexts(
        self, contexts: Sequence[_batch.ContextState], counts: list[int], hidden_states: torch.Tensor
    ) -> None:
        """Covers so many more tokens of each context."""
        step = Step(_batch.lay_out_contexts(contexts, counts, self.vocab_size))
        self._store_context.run(step, hidden_states)

    def predict(
        self,
        words: NDArray[np.int32],
        contexts: Sequence[_batch.ContextState],
        hidden_states: torch.Tensor | None = None,
    ) -> Prediction:
        """Takes a step. Each of the `contexts` has an equal share of its outputs."""
        logits = self._forward.run(Step(words), hidden_states)
        captured = self._forward.captured_layers()
        if self._vocabulary:
            logits = self._vocabulary.spread(logits, captured[0], contexts)
        return Prediction(logits, captured[-1][: len(logits)])

    def start_sampling(self, logits: torch.Tensor, batch: SamplingBatch) -> Collect:
        """Another pass may follow at once."""
        if self._start_sampling:
            return self._start_sampling(logits, batch)
        if self._vocabulary:
            top_k = batch.records["top_k"]
            top_k[top_k == 0] = _SAMPLED_TOP_K
        outputs = self._sample(logits, batch)
        return lambda: outputs
