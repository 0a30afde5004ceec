"""The ways to divide a matrix product among programs.

None changes a bit of the result: each adds the same spans, 16 inputs at a time and in the same order, with
one family of tensor-core instructions.
"""

import bisect
from typing import NamedTuple


class Tile(NamedTuple):
    """With `split`, each span has programs of its own, and the next kernel adds their parts."""

    rows: int
    outputs: int
    depth: int
    warps: int
    stages: int
    split: bool = True


# A step takes the tile of the first of these that holds its rows. Larger ones take the last.
ROW_CLASSES = (16, 32, 64, 128, 256, 512, 1024, 2048)
Tiles = tuple[Tile, ...]

DEFAULT_TILES: Tiles = (
    Tile(16, 64, 64, 4, 5),
    *[Tile(64, 64, 64, 4, 4)] * 2,
    *[Tile(128, 128, 64, 8, 3)] * 2,
    # Two sums of a larger tile would spill registers before Hopper.
    *[Tile(64, 128, 64, 8, 4, split=False)] * 3,
)
# Few rows wait for memory, and narrower weights need more tiles under way to keep it as busy.
DEFAULT_PACKED_TILES: Tiles = (Tile(16, 64, 64, 4, 8), *DEFAULT_TILES[1:])

# For experts, by the rows that each is expected to get. The small ones wait for memory, and their 64 outputs
# give even one row's experts more programs than an H100 has multiprocessors.
_EXPERT_TILES: Tiles = (
    Tile(16, 64, 128, 4, 4),
    Tile(32, 64, 128, 4, 4),
    Tile(64, 128, 64, 8, 4),
    Tile(128, 128, 64, 8, 3),
)
_PACKED_EXPERT_TILES: Tiles = (Tile(16, 64, 64, 4, 8), Tile(32, 64, 64, 4, 6), *_EXPERT_TILES[2:])

_SHAPES = (
    (16, 64, 64, 4, 5),
    (16, 64, 64, 4, 8),
    (16, 64, 128, 4, 3),
    (16, 64, 128, 4, 5),
    (16, 64, 256, 4, 3),
    (16, 128, 64, 4, 5),
    (16, 128, 128, 4, 3),
    (32, 64, 64, 4, 6),
    (32, 64, 128, 4, 3),
    (32, 64, 128, 4, 4),
    (64, 64, 64, 4, 4),
    (64, 64, 128, 4, 3),
    (64, 128, 64, 4, 4),
    (64, 128, 64, 8, 4),
    (64, 128, 128, 8, 4),
    (128, 64, 64, 4, 4),
    (128, 128, 64, 4, 3),
    (128, 128, 64, 8, 3),
    (128, 128, 64, 8, 5),
    (128, 128, 128, 8, 3),
    (128, 256, 64, 8, 4),
    (256, 128, 64, 8, 3),
    (256, 128, 64, 8, 4),
)
# The float32 sums that a thread can hold without spilling registers.
_SUMS_EACH = 128
# Parts of more rows would take more memory than is set aside.
_MOST_SPLIT_ROWS = 1024


def row_class(rows: int) -> int:
    return min(bisect.bisect_left(ROW_CLASSES, rows), len(ROW_CLASSES) - 1)


def expert_tiles(*, packed: bool, hopper: bool) -> Tiles:
    # Elsewhere, unpacking beside the largest tile's sums would spill registers.
    return _PACKED_EXPERT_TILES[: None if hopper else -1] if packed else _EXPERT_TILES


def expert_tile(tiles: Tiles, rows: int, share: float) -> Tile:
    """For experts that get a `share` of the rows on average. Routing is uneven, so it leaves some room."""
    return next((tile for tile in tiles if tile.rows >= rows * min(1.5 * share, 1)), tiles[-1])


def candidates(rows: int, span: int, spans: int, *, packed: bool) -> list[Tile]:
    """The tiles worth timing for one of the `ROW_CLASSES`, for a matrix that has such spans."""
    found = []
    for tile in (Tile(*shape, split) for shape in _SHAPES for split in (True, False)):
        # One program that adds several spans keeps two sums of each element.
        sums = tile.rows * tile.outputs * (1 if tile.split or spans == 1 else 2)
        if (
            min(rows // 2, 128) <= tile.rows <= rows
            and sums <= _SUMS_EACH * 32 * tile.warps
            and (tile.depth == 64 or (span % tile.depth == 0 and not packed))
            and (spans > 1 and rows <= _MOST_SPLIT_ROWS if tile.split else spans == 1 or rows >= 64)
        ):
            found.append(tile)
    return found
