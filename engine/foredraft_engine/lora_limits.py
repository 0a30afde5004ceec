"""How many LoRA adapters a model has room for, as plain data. It needs no torch."""

from dataclasses import dataclass

from foredraft_engine.config import ModelConfig

# A slot holds whole tiles of ranks.
RANK_TILE = 16
_BFLOAT16_BYTES = 2


@dataclass(frozen=True)
class LoraLimits:
    """Neither changes a bit of any result. Slots count from 1 to `max_loras`."""

    max_loras: int
    max_rank: int

    @property
    def slot_rank(self) -> int:
        return self.max_rank + -self.max_rank % RANK_TILE

    def slot_bytes(self, config: ModelConfig, ranks: int = 1) -> int:
        """Of all slots on one rank. Call it with the whole model's config."""
        adaptable, matrices = (
            config.base_shape.modules(),
            config.outline(config.shard(ranks - 1, ranks)).matrices,
        )
        sides = sum(sum(part.shape) for parts in matrices for part in parts if part.module in adaptable)
        return self.max_loras * self.slot_rank * sides * _BFLOAT16_BYTES
