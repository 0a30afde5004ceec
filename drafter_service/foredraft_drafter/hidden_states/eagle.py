"""The EAGLE-3 model. The row at position t joins a state for t with token t + 1, and predicts t + 2."""

from collections.abc import Sequence

import torch

from foredraft_drafter.hidden_states.attention import PagedCache, Pass, Span
from foredraft_drafter.hidden_states.context import Chunk, Context
from foredraft_drafter.hidden_states.layers import Attention, KeysAndValues, Mlp, Weights
from foredraft_drafter.hidden_states.vocabulary import Scores, Vocabulary
from foredraft_engine.drafter_config import EagleConfig


class _Layer:
    """The first one reads the tokens beside the states. Any others are ordinary."""

    def __init__(self, weights: Weights, name: str, index: int, config: EagleConfig) -> None:
        self._input_norm = weights.norm(f"{name}.input_layernorm")
        self._state_norm = None if index else weights.norm(f"{name}.hidden_norm")
        self._norm_before_residual = config.norm_before_residual
        self.width = weights.config.hidden_size * (1 if index else 2)
        self._attention = Attention(weights, f"{name}.self_attn", index, self.width)
        self._mlp_norm = weights.norm(f"{name}.post_attention_layernorm")
        self._mlp = Mlp(weights, f"{name}.mlp")

    def inputs(self, states: torch.Tensor, embedded: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns what attention reads, and the residual."""
        if not self._state_norm:
            return self._input_norm(states), states
        normed = self._state_norm(states)
        joined = torch.cat([self._input_norm(embedded), normed], dim=1)
        return joined, normed if self._norm_before_residual else states

    def __call__(self, states: torch.Tensor, embedded: torch.Tensor, step: Pass) -> torch.Tensor:
        rows, residual = self.inputs(states, embedded)
        hidden = residual + self._attention(rows, step)
        return hidden.add_(self._mlp(self._mlp_norm(hidden)))


class Eagle:
    def __init__(
        self, weights: Weights, config: EagleConfig, vocabulary: Vocabulary, cache: PagedCache
    ) -> None:
        self._config = config
        self._vocabulary = vocabulary
        self._cache = cache
        names = [f"layers.{index}" for index in range(len(weights.config.attention_masks))]
        if "midlayer.hidden_norm.weight" in weights.checkpoint:
            names[0] = "midlayer"
        self._layers = [_Layer(weights, name, index, config) for index, name in enumerate(names)]
        self._last_entries = KeysAndValues(weights, [f"{names[-1]}.self_attn"], self._layers[-1].width)
        self._final_norm = weights.norm("norm")

    def prefill(self, chunks: Sequence[Chunk], hidden_states: torch.Tensor) -> None:
        tokens: list[int] = []
        for chunk in chunks:
            tokens += chunk.context.seq_data.tokens[chunk.start + 1 : chunk.start + 1 + chunk.count]
            chunk.context.last_hidden_state = hidden_states[len(tokens) - 1].clone()
        step = Pass([Span.chain(one.context.slots, one.start, one.count) for one in chunks], self._cache)
        states, embedded = hidden_states, self._vocabulary.embed(tokens)
        for layer in self._layers[:-1]:
            states = layer(states, embedded, step)
        # Nothing reads the last layer's output for these rows.
        rows, _ = self._layers[-1].inputs(states, embedded)
        step.store(len(self._layers) - 1, self._last_entries(rows, step)[0])

    def predict(
        self, spans: Sequence[Span], states: torch.Tensor, tokens: Sequence[int], contexts: Sequence[Context]
    ) -> tuple[torch.Tensor, Scores]:
        """Takes each row's state, token and context. Returns the states for their children, and scores."""
        step, embedded = Pass(spans, self._cache), self._vocabulary.embed(tokens)
        for layer in self._layers:
            states = layer(states, embedded, step)
        normed = self._final_norm(states)
        scores = self._vocabulary.score(normed[:, None], contexts)
        return normed if self._config.norm_output else states, scores
