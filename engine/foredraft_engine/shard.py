"""Which part of a model one tensor-parallel rank holds. It needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1

    def of(self, total: int, unit: int = 1) -> range:
        """Its share of `total` things, each `unit` wide. Ranks share a thing if there are too few."""
        first = total * self.rank // self.size
        return range(first * unit, max(first + 1, total * (self.rank + 1) // self.size) * unit)

    def tokens(self, vocab_size: int) -> range:
        """Its rows of a table. Every rank has as many, so the last may lie beyond the vocabulary."""
        rows = -(-vocab_size // self.size)
        return range(self.rank * rows, (self.rank + 1) * rows)
