"""The DFlash model, with DFlash2's convolutions: one pass scores a whole block of positions."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from foredraft_drafter.hidden_states.attention import PagedCache, Pass, Span
from foredraft_drafter.hidden_states.context import Chunk, Context
from foredraft_drafter.hidden_states.layers import Attention, KeysAndValues, Mlp, Transform, Weights
from foredraft_drafter.hidden_states.vocabulary import Scores, Vocabulary
from foredraft_engine.drafter_config import DFlash2Config, DFlashConfig


class _Convolution:
    """Mixes each row with those before it in its block, on both sides of a sublayer."""

    def __init__(self, weights: Weights, name: str, config: DFlash2Config, block_size: int) -> None:
        hidden, kernel_size = weights.config.hidden_size, config.kernel_size
        groups = hidden // config.group_size
        self._base = weights.tensor(f"{name}.base_kernel", 2, kernel_size, hidden).view(
            2, kernel_size, groups, -1
        )
        self._projection = weights.linear([(f"{name}.kernel_projection", 2 * kernel_size * groups)], hidden)
        self._block_size = block_size

    def around(self, sublayer: Transform, rows: torch.Tensor) -> torch.Tensor:
        changes = self._projection(rows).view(-1, self._block_size, *self._base.shape[:3], 1)
        before, after = (self._base + changes).flatten(4).unbind(2)
        return self._mix(sublayer(self._mix(rows, before)), after)

    def _mix(self, rows: torch.Tensor, kernels: torch.Tensor) -> torch.Tensor:
        blocks = torch.unflatten(rows, 0, (-1, self._block_size))
        mixed = blocks * kernels[:, :, 0]
        for back in range(1, min(kernels.shape[2], self._block_size)):
            mixed[:, back:].addcmul_(blocks[:, :-back], kernels[:, back:, back])
        return mixed.flatten(0, 1)


class _Layer:
    def __init__(self, weights: Weights, index: int, config: DFlashConfig) -> None:
        name = f"layers.{index}"
        self._attention_norm = weights.norm(f"{name}.input_layernorm")
        self._attention = Attention(weights, f"{name}.self_attn", index, weights.config.hidden_size)
        self._mlp_norm = weights.norm(f"{name}.post_attention_layernorm")
        self._mlp = Mlp(weights, f"{name}.mlp")
        self._convolutions = [
            _Convolution(weights, f"{name}.{part}_conv", config.dflash2, config.block_size)
            for part in ("attention", "mlp")
            if config.dflash2
        ]

    def __call__(self, hidden: torch.Tensor, step: Pass) -> torch.Tensor:
        if not self._convolutions:
            hidden = hidden + self._attention(self._attention_norm(hidden), step)
            return hidden.add_(self._mlp(self._mlp_norm(hidden)))
        attention_conv, mlp_conv = self._convolutions
        hidden = hidden + attention_conv.around(
            lambda rows: self._attention(rows, step), self._attention_norm(hidden)
        )
        return hidden.add_(mlp_conv.around(self._mlp, self._mlp_norm(hidden)))


class DFlash:
    def __init__(
        self, weights: Weights, config: DFlashConfig, vocabulary: Vocabulary, cache: PagedCache
    ) -> None:
        self._config = config
        self._vocabulary = vocabulary
        self._cache = cache
        self.block_size = config.block_size
        self._first_row = 0 if config.from_anchor else 1
        # How many tokens a block predicts.
        self.reach = config.block_size - self._first_row
        layers = range(len(weights.config.attention_masks))
        self._hidden_state_norm = weights.norm("hidden_norm")
        names = [f"layers.{index}.self_attn" for index in layers]
        self._keys_and_values = KeysAndValues(weights, names, weights.config.hidden_size)
        self._layers = [_Layer(weights, index, config) for index in layers]
        self._final_norm = weights.norm("norm")

    def prefill(self, chunks: Sequence[Chunk], hidden_states: torch.Tensor) -> None:
        step = Pass([Span.chain(one.context.slots, one.start, one.count) for one in chunks], self._cache)
        step.store(slice(None), self._keys_and_values(self._hidden_state_norm(hidden_states), step))

    def predict(self, contexts: Sequence[Context], depth: int) -> tuple[torch.Tensor, Scores]:
        """Returns the final states, `[context, depth, width]`, and the scores of the next `depth` tokens."""
        config = self._config
        masks = [config.mask_token] * (self.block_size - 1)
        tokens = [token for context in contexts for token in (context.seq_data.tokens[-1], *masks)]
        hidden = self._vocabulary.embed(tokens)
        if config.embedding_scale != 1:
            hidden *= config.embedding_scale
        step = Pass([Span.chain(one.slots, one.covered, self.block_size) for one in contexts], self._cache)
        for layer in self._layers:
            hidden = layer(hidden, step)
        blocks = hidden.view(len(contexts), self.block_size, -1)
        states = self._final_norm(blocks[:, self._first_row : self._first_row + depth])
        scores = self._vocabulary.score(states, contexts)
        if config.logit_scale != 1:
            scores.logits.mul_(config.logit_scale)
        if cap := config.logit_cap:
            capped = functional.tanh(scores.logits / cap) * cap
            scores = Scores(torch.where(scores.logits.isinf(), scores.logits, capped), scores.tokens)
        return states, scores
