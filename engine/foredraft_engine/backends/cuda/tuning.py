"""Chooses each matrix's tiles by timing them on the device, and keeps the choice beside Triton's cache."""

import hashlib
import json
import logging
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import triton
from triton.runtime.errors import OutOfResources

from foredraft_engine.backends.cuda.device import Device
from foredraft_engine.backends.cuda.kernels import KERNEL_VERSION
from foredraft_engine.backends.cuda.kernels.matmul import Matrix, matmul
from foredraft_engine.backends.cuda.kernels.rowwise import add_parts
from foredraft_engine.backends.cuda.kernels.tiles import ROW_CLASSES, Tile, Tiles, candidates

_log = logging.getLogger(__name__)
_FORMAT_VERSION = 1
# A smaller product is over before its tile can matter.
_MIN_WEIGHTS = 1 << 20
# Copies of a matrix take turns until they fill this, since a step finds no weights in the GPU's cache.
_UNCACHED_BYTES = 256 << 20
_MAX_COPIES = 32
# Only a head has so many, and it never gets more rows than there are outputs in a step.
_MAX_RESULTS = 1 << 28


@dataclass(frozen=True)
class Timing:
    tile: Tile
    seconds: float
    same_bits: bool


def tiles_for(matrix: Matrix, rows: int) -> list[Tile]:
    """The matrix's present tile, and then the others that are worth timing."""
    others = candidates(rows, matrix.span, matrix.spans, packed=matrix.packing is not None)
    present = matrix.tile(rows)
    return list(dict.fromkeys([present._replace(split=present.split and matrix.spans > 1), *others]))


def time_tiles(device: Device, matrix: Matrix, rows: int) -> Iterator[Timing]:
    """Times each of `tiles_for` that fits the device, and compares its result with the first's."""
    generator = torch.Generator(device.where).manual_seed(0)
    inputs = torch.randn(rows, matrix.shape[1], generator=generator, device=device.where).bfloat16()
    count = min(math.ceil(_UNCACHED_BYTES / matrix.weight.nbytes), _MAX_COPIES) if device.compiles else 1
    copies = [matrix, *(replace(matrix, weight=matrix.weight.clone()) for _ in range(count - 1))]
    expected = None
    for tile in tiles_for(matrix, rows):

        def multiply(matrix: Matrix, tile: Tile = tile) -> torch.Tensor:
            # Parts cost the next kernel time, so adding them counts.
            parts = matmul(inputs, matrix, tile)
            return parts if matrix.gated else add_parts(parts)

        def multiply_all() -> None:
            for copy in copies:
                multiply(copy)

        try:
            result = multiply(matrix).view(torch.int16)
        except OutOfResources:
            continue
        expected = result if expected is None else expected
        yield Timing(tile, device.time(multiply_all) / count, torch.equal(result, expected))


def fastest(timings: Sequence[Timing]) -> Tile:
    return min((one for one in timings if one.same_bits), key=lambda one: one.seconds).tile


class Tuner:
    """Matrices of one shape and format are timed once for each kind of GPU."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._chosen: dict[str, Tiles] = {}

    def tuned(self, matrix: Matrix) -> Matrix:
        if not self._device.tunes or math.prod(matrix.shape) < _MIN_WEIGHTS:
            return matrix
        key = self._key(matrix)
        if key not in self._chosen:
            name = hashlib.sha256(key.encode()).hexdigest()[:32]
            path = Path(triton.knobs.cache.dir, "foredraft-tiles", f"{name}.json")
            self._chosen[key] = _read(path, matrix) or _write(path, key, self._choose(matrix))
        return replace(matrix, tiles=self._chosen[key])

    def _key(self, matrix: Matrix) -> str:
        packing = matrix.packing and (matrix.packing.kind, matrix.packing.group)
        product = (matrix.shape, matrix.activation, matrix.bias is not None, packing)
        return f"{self._device.name}; triton {triton.__version__}; kernels {KERNEL_VERSION}; {product}"

    def _choose(self, matrix: Matrix) -> Tiles:
        _log.info("choosing tiles for matrices of %d by %d, once for this kind of GPU", *matrix.shape)
        tiles = []
        for rows in ROW_CLASSES:
            if rows * matrix.shape[0] > _MAX_RESULTS:
                tiles.append(tiles_for(matrix, rows)[0])
                continue
            timings = list(time_tiles(self._device, matrix, rows))
            for wrong in (one.tile for one in timings if not one.same_bits):
                _log.warning(
                    "%s changes the bits of a product, so it is not used: run foredraft doctor", wrong
                )
            tiles.append(fastest(timings))
        return tuple(tiles)


def _read(path: Path, matrix: Matrix) -> Tiles | None:
    """Whatever is wrong with the file, the tiles are chosen again."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        stored = json.loads(path.read_bytes())
        if stored["version"] == _FORMAT_VERSION:
            offered = [tiles_for(matrix, rows) for rows in ROW_CLASSES]
            return tuple(
                own[own.index(Tile(*one))] for own, one in zip(offered, stored["tiles"], strict=True)
            )
    return None


def _write(path: Path, key: str, tiles: Tiles) -> Tiles:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Renamed into place, because ranks and pods share the folder.
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump({"version": _FORMAT_VERSION, "for": key, "tiles": tiles}, file)
        os.replace(file.name, path)
    except OSError as error:
        _log.warning("the tiles will be chosen again at the next start: %s", error)
    return tiles
