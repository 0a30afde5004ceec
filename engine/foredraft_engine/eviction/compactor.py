"""Chooses the tokens that a request keeps when it reaches its KV budget, and compacts their KV."""

from collections.abc import Sequence
from pathlib import Path

import torch

from foredraft_engine.backends.interface import Executable
from foredraft_engine.config import ModelConfig
from foredraft_engine.eviction.scoring import Scorer, score
from foredraft_engine.eviction.statistics import QueryStatistics
from foredraft_engine.kv_budget import KvBudget, uniform_attention
from foredraft_engine.shard import Shard
from foredraft_kv import blocks_for

# Part of the fingerprint: raise it when a change can alter which tokens are kept, or when.
_METHOD_VERSION = 1
# The first tokens are attention sinks, and models break down without them.
_SINK_TOKENS = 4
_RECENT_TOKENS = 128


class Compactor:
    """Every layer and KV head keeps its own tokens, so a rank needs nothing from the others."""

    def __init__(self, budget: KvBudget, folder: Path, config: ModelConfig, shard: Shard) -> None:
        self._budget = budget
        spec = uniform_attention(config)
        self._layers, self._kv_heads = config.layers, len(shard.of(spec.kv_heads))
        self._scorer = None
        self._latest = budget.tokens - _SINK_TOKENS
        self.identity = f"v{_METHOD_VERSION} {budget.tokens}"
        if budget.statistics:
            statistics = QueryStatistics.read(Path(budget.statistics), folder, config)
            self._scorer = Scorer(statistics, shard.of(spec.heads), spec.rope)
            self._latest = min(_RECENT_TOKENS, budget.tokens // 2)
            self.identity += f" {statistics.digest}"

    def compact(self, executable: Executable, blocks: Sequence[int], position: int) -> None:
        tokens, limit = self._budget.tokens, self._budget.limit
        source, target = blocks[: blocks_for(limit)], blocks[: blocks_for(tokens)]
        slots = torch.arange(limit, device=executable.device).expand(self._kv_heads, -1)
        first, latest = slots[:, :_SINK_TOKENS], slots[:, limit - self._latest :]
        if not self._scorer:
            kept = torch.cat([first, latest], dim=1)
            for layer in range(self._layers):
                executable.gather_slots(layer, source, kept, target)
            return
        for layer, queries in enumerate(self._scorer.queries(position).to(executable.device)):
            keys = executable.read_keys(layer, source, limit - self._latest)[:, _SINK_TOKENS:]
            # Stable, so that the earlier slot wins a tie.
            ranked = score(queries, keys).argsort(descending=True, stable=True)
            best = ranked[:, : tokens - _SINK_TOKENS - self._latest].sort().values + _SINK_TOKENS
            executable.gather_slots(layer, source, torch.cat([first, best, latest], dim=1), target)
