"""How much of a request's KV cache is kept. It needs no torch."""

import bisect
from dataclasses import dataclass, replace
from functools import partial

from foredraft.errors import SetupError
from foredraft_engine.block_tables import pool_groups
from foredraft_engine.config import ModelConfig
from foredraft_engine.layer_specs import AttentionSpec
from foredraft_kv import BLOCK_SIZE
from foredraft_kv.cache_groups import blocks_needed

# The tokens between two compactions, and so the tokens that each one evicts.
INTERVAL = 128
_MIN_TOKENS = 2 * BLOCK_SIZE


@dataclass(frozen=True)
class KvBudget:
    """`statistics` is a file from `foredraft calibrate`. Without one, the first and latest tokens stay."""

    tokens: int
    statistics: str | None = None

    def __post_init__(self) -> None:
        if self.tokens < _MIN_TOKENS or self.tokens % BLOCK_SIZE:
            raise SetupError(
                f"--kv-budget must be a multiple of {BLOCK_SIZE} and at least {_MIN_TOKENS}, "
                f"not {self.tokens}"
            )

    @property
    def limit(self) -> int:
        """A request that fills this many slots is cut back to `tokens` before it computes more."""
        return self.tokens + INTERVAL

    def check(self, config: ModelConfig, *, hidden_states: bool) -> None:
        if hidden_states:
            raise SetupError(
                "--kv-budget cannot be combined with a drafter that reads hidden states: it reads something "
                "of every token, and that is evicted with its block"
            )
        uniform_attention(config)


def uniform_attention(config: ModelConfig) -> AttentionSpec:
    """Returns what all layers have in common, and refuses a model whose tokens cannot be evicted."""
    if config.cache.window:
        raise SetupError("--kv-budget does not support models with sliding-window attention")
    spec, *others = {replace(one, window=None) for one in config.attention}
    if others or len(config.attention) < config.layers or spec.rope.turned_dims < spec.head_dim:
        raise SetupError("--kv-budget needs the same attention in every layer, with RoPE over whole heads")
    return spec


def longest_context(config: ModelConfig, blocks: int, budget: KvBudget | None) -> int:
    """The most tokens that a request may have, given a pool of `blocks`."""
    groups, lengths = pool_groups(config.cache), range(1, config.context_length + 1)
    if budget and blocks_needed(groups, budget.limit) <= blocks:
        return config.context_length
    return bisect.bisect_right(lengths, blocks, key=partial(blocks_needed, groups))
