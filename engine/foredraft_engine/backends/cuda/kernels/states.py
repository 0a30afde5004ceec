"""A recurrent state as the kernels see it: one run of floats through its blocks, with zeros at the end.

A layer has its matrices as `[value head, tile, key, COLUMNS]`, and then the convolution's last inputs as
`[position % (conv_width - 1), channel]`. So no input moves, and a state can be advanced in place.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from foredraft_engine.backends.cuda.kernels import layout

# Of a tile. One warp then holds two tiles in its registers, and one request has a warp for every scheduler.
COLUMNS = tl.constexpr(8)
# The channels whose inputs one program saves.
CHANNELS_AT_ONCE = tl.constexpr(256)


class DeltaShape(NamedTuple):
    """It starts with the fields of `RecurrentSpec`."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    layers: int

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def tiles(self) -> int:
        return self.value_heads * -(-self.value_dim // int(COLUMNS.value))

    @property
    def layer_floats(self) -> int:
        columns = int(COLUMNS.value)
        return (self.tiles * self.key_dim + (self.conv_width - 1) * -(-self.channels // columns)) * columns

    @property
    def record_floats(self) -> int:
        """Of a kept row in one layer: its keys, its updates `u`, its decays, and padding for wide loads."""
        return -(-(self.key_heads * self.key_dim + self.value_heads * (self.value_dim + 1)) // 16) * 16


class States(NamedTuple):
    """The blocks, and what a commit needs of the last step's trees.

    Attributes:
        pool: Float32 `[block, float]`.
        inputs: The convolution's, in bfloat16 `[kept row, layer, channel]`.
        records: Float32 `[kept row, layer, float]`.
    """

    shape: DeltaShape
    pool: torch.Tensor
    parts: int
    inputs: torch.Tensor
    records: torch.Tensor

    @classmethod
    def empty(cls, shape: DeltaShape, pool: torch.Tensor, parts: int, kept_rows: int) -> "States":
        inputs = pool.new_empty(kept_rows, shape.layers, shape.channels, dtype=torch.bfloat16)
        return cls(shape, pool, parts, inputs, pool.new_empty(kept_rows, shape.layers, shape.record_floats))

    @property
    def sizes(self) -> "Sizes":
        shape = self.shape
        derived = (shape.channels, shape.tiles, shape.layer_floats, shape.record_floats)
        blocks = (triton.next_power_of_2(shape.key_dim), self.pool.shape[1], self.parts)
        return Sizes(*map(tl.constexpr, (*shape, *derived, *blocks)))

    @property
    def programs(self) -> int:
        """For one walk through one layer: those of its tiles, and then those that save inputs."""
        return self.shape.tiles + -(-self.shape.channels // int(CHANNELS_AT_ONCE.value))


class Sizes(NamedTuple):
    """What the kernels are compiled for."""

    key_heads: tl.constexpr
    value_heads: tl.constexpr
    key_dim: tl.constexpr
    value_dim: tl.constexpr
    conv_width: tl.constexpr
    layers: tl.constexpr
    channels: tl.constexpr
    tiles: tl.constexpr
    layer_floats: tl.constexpr
    record_floats: tl.constexpr
    key_block: tl.constexpr
    block_floats: tl.constexpr
    parts: tl.constexpr


@triton.jit
def _find(
    pool: tl.tensor, plan: tl.tensor, blocks_at: tl.tensor, lines: tl.tensor, exists: tl.tensor, sizes: Sizes
) -> tuple[tl.tensor, tl.tensor]:
    """Returns `[line, COLUMNS]` addresses in a state, and their mask. No line crosses blocks."""
    exists &= blocks_at >= 0
    per_block: tl.constexpr = sizes.block_floats // COLUMNS
    blocks = tl.load(plan + blocks_at + lines // per_block, exists, 0).to(tl.int64)
    firsts = (blocks * per_block + lines % per_block) * COLUMNS
    return pool + firsts[:, None] + tl.arange(0, COLUMNS)[None, :], exists[:, None]


@triton.jit
def find_tile(
    pool: tl.tensor, plan: tl.tensor, blocks_at: tl.tensor, layer: tl.tensor, tile: tl.tensor, sizes: Sizes
) -> tuple[tl.tensor, tl.tensor]:
    key = tl.arange(0, sizes.key_block)
    lines = layer * (sizes.layer_floats // COLUMNS) + tile * sizes.key_dim + key
    addresses, exists = _find(pool, plan, blocks_at, lines, key < sizes.key_dim, sizes)
    return addresses, exists


@triton.jit
def tile_columns(tile: tl.tensor, sizes: Sizes) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns its value head, its key head, and its columns of that value head."""
    head = tile // (sizes.tiles // sizes.value_heads)
    columns = tile % (sizes.tiles // sizes.value_heads) * COLUMNS + tl.arange(0, COLUMNS)
    return head, head // (sizes.value_heads // sizes.key_heads), columns


@triton.jit
def _first_input_line(layer: tl.tensor, position: tl.tensor, sizes: Sizes) -> tl.tensor:
    ring: tl.constexpr = sizes.conv_width - 1
    first = layer * (sizes.layer_floats // COLUMNS) + sizes.tiles * sizes.key_dim
    return first + (position + ring) % ring * ((sizes.channels + COLUMNS - 1) // COLUMNS)


@triton.jit
def load_inputs(
    pool: tl.tensor,
    plan: tl.tensor,
    blocks_at: tl.tensor,
    layer: tl.tensor,
    position: tl.tensor,
    channel: tl.tensor,
    exists: tl.tensor,
    sizes: Sizes,
) -> tl.tensor:
    """The convolution's stored inputs. Those before position 0 are zeros."""
    at = _first_input_line(layer, position, sizes) * COLUMNS + channel
    exists &= blocks_at >= 0
    block = tl.load(plan + blocks_at + at // sizes.block_floats, exists, 0).to(tl.int64)
    return tl.load(pool + block * sizes.block_floats + at % sizes.block_floats, exists, 0)


@triton.jit
def save_inputs(
    pool: tl.tensor,
    plan: tl.tensor,
    walk: tl.tensor,
    inputs: tl.tensor,
    stride: tl.constexpr,
    layer: tl.tensor,
    share: tl.tensor,
    sizes: Sizes,
) -> None:
    """Writes one program's share of all that is not a tile, for each of a walk's legs."""
    count: tl.constexpr = CHANNELS_AT_ONCE // COLUMNS
    lines = share * count + tl.arange(0, count)
    channel = lines[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    source_at, position = tl.load(walk + layout.SOURCE_AT), tl.load(walk + layout.SOURCE_POSITION)
    visits, first_row = plan + tl.load(walk + layout.VISITS_AT), tl.load(walk + layout.FIRST_ROW)
    for index in range(tl.load(walk + layout.LEGS)):
        leg = walk + layout.FIRST_LEG + index * layout.LEG
        visited, target_at = tl.load(leg + layout.VISITED), tl.load(leg + layout.TARGET_AT)
        if target_at >= 0:
            for back in tl.static_range(1, sizes.conv_width):
                at, exists = visited - back, lines * COLUMNS < sizes.channels
                ring_lines = _first_input_line(layer, position + at, sizes) + lines
                source, stored = _find(pool, plan, tl.where(at < 0, source_at, -1), ring_lines, exists, sizes)
                row = first_row + tl.load(visits + at, at >= 0, 0) // layout.FLAGS
                new = tl.load(inputs + row.to(tl.int64) * stride + channel, channel < sizes.channels, 0)
                target, written = _find(pool, plan, target_at, ring_lines, exists, sizes)
                tl.store(target, tl.where(at < 0, tl.load(source, stored, 0), new.to(tl.float32)), written)
        if tl.load(leg + layout.FRESH) != 0:
            # Every layer clears a share of the slack.
            used: tl.constexpr = sizes.layers * sizes.layer_floats // COLUMNS
            end: tl.constexpr = sizes.parts * sizes.block_floats // COLUMNS
            shares: tl.constexpr = (sizes.channels + CHANNELS_AT_ONCE - 1) // CHANNELS_AT_ONCE
            for first in range((layer * shares + share) * count + used, end, sizes.layers * shares * count):
                slack = first + tl.arange(0, count)
                target, written = _find(pool, plan, target_at, slack, slack < end, sizes)
                tl.store(target, 0, written)
