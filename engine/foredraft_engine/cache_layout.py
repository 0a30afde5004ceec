"""Which layers' keys and values lie in which blocks. It needs no torch.

All blocks come from one pool and have one size. For every `BLOCK_SIZE` tokens, the full layers take one
block. The window layers take as many as they need, and give them back once the window has passed. The state
of the recurrent layers takes a fixed number of blocks, whether a sequence is using it or it has been saved.
"""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from foredraft_engine.layer_specs import AttentionSpec, RecurrentSpec
from foredraft_kv import BLOCK_SIZE, blocks_for

_BFLOAT16_BYTES = 2
_SCALE_BYTES = _FLOAT32_BYTES = 4
# A cache of a given size has room for so many recurrent states, and one more for every so many tokens.
_LEAST_STATES, _TOKENS_PER_STATE = 4, 2048


@dataclass(frozen=True)
class CacheGroup:
    """Layers of one shape that share a block table.

    Attributes:
        layers: Those that store keys and values.
        layers_per_block: A block holds so many of them, in order. The last block may hold fewer.
        window: The keys that the group keeps for a row, or None for all.
    """

    layers: tuple[int, ...]
    layers_per_block: int
    kv_heads: int
    head_dim: int
    window: int | None = None

    @property
    def parts(self) -> int:
        """The blocks that `BLOCK_SIZE` tokens take."""
        return math.ceil(len(self.layers) / self.layers_per_block)

    def layer_bytes(self, *, int8: bool = False) -> int:
        """Of one token. In int8, each head's key and value has its own scale."""
        return 2 * self.kv_heads * (self.head_dim + _SCALE_BYTES if int8 else self.head_dim * _BFLOAT16_BYTES)


@dataclass(frozen=True)
class CacheLayout:
    """A model has a full group, a window group, or both.

    Attributes:
        state_parts: The blocks that one recurrent state takes. A back end whose blocks would not hold a state
            in so many makes them larger.
    """

    full: CacheGroup | None
    window: CacheGroup | None
    state_parts: int = 0

    @classmethod
    def of(cls, specs: Sequence[AttentionSpec], *, keeps_all: bool = False) -> Self:
        """With `keeps_all`, window layers join the full group, if they have its shape."""
        stored = {at: spec for at, spec in enumerate(specs) if spec.kv_layer is None}
        one_shape = len({(spec.kv_heads, spec.head_dim) for spec in stored.values()}) == 1
        sliding = tuple(at for at, spec in stored.items() if spec.window and not (keeps_all and one_shape))
        rest = tuple(at for at in stored if at not in sliding)

        def group(layers: tuple[int, ...], per_block: int, window: int | None) -> CacheGroup:
            ((kv_heads, head_dim),) = {(specs[at].kv_heads, specs[at].head_dim) for at in layers}
            return CacheGroup(layers, per_block, kv_heads, head_dim, window)

        full = group(rest, len(rest), None) if rest else None
        if not sliding:
            return cls(full, None)
        first, per_block = specs[sliding[0]], len(sliding)
        if full:
            room = len(rest) * full.kv_heads * full.head_dim
            per_block = min(per_block, max(1, room // (first.kv_heads * first.head_dim)))
        return cls(full, group(sliding, per_block, max(specs[at].window or 0 for at in sliding)))

    def with_state(self, specs: Sequence[RecurrentSpec], *, int8: bool = False) -> Self:
        """`int8` is the format of the keys and values, which sets the size of a block."""
        if not specs:
            return self
        line_bytes = _FLOAT32_BYTES * specs[0].value_dim
        lines_per_block = max(1, BLOCK_SIZE * self.slot_bytes(int8=int8) // line_bytes)
        return replace(self, state_parts=math.ceil(sum(spec.state_lines for spec in specs) / lines_per_block))

    @property
    def groups(self) -> list[CacheGroup]:
        return [group for group in (self.full, self.window) if group]

    @property
    def parts(self) -> int:
        """The blocks that `BLOCK_SIZE` tokens take while they are within the window."""
        return sum(group.parts for group in self.groups)

    def blocks_for(self, tokens: int) -> int:
        """Of a cache that holds so many tokens in all groups, and the states of the requests in it."""
        return (
            blocks_for(tokens) * self.parts + (_LEAST_STATES + tokens // _TOKENS_PER_STATE) * self.state_parts
        )

    def tokens_in(self, blocks: int) -> int:
        """The most whose `blocks_for` is no more than `blocks`."""
        places = range(1, max(0, blocks) + 1)
        return BLOCK_SIZE * bisect.bisect(places, blocks, key=lambda one: self.blocks_for(one * BLOCK_SIZE))

    def locate(self, layer: int) -> tuple[CacheGroup, int, int]:
        """Returns a storing layer's group, which of the group's parts holds it, and its place there."""
        group = next(group for group in self.groups if layer in group.layers)
        return group, *divmod(group.layers.index(layer), group.layers_per_block)

    def slot_bytes(self, *, int8: bool = False) -> int:
        """Of one token in one block, without any padding that a back end adds."""
        return max(group.layers_per_block * group.layer_bytes(int8=int8) for group in self.groups)

    def token_bytes(self, *, int8: bool = False) -> int:
        """Of one token in all layers."""
        return sum(len(group.layers) * group.layer_bytes(int8=int8) for group in self.groups)
