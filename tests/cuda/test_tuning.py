"""Tiles are timed once, kept on disk, and never change a bit."""

import json
from unittest import mock

import pytest
import torch
import triton

from foredraft_engine.backends.cuda import tuning
from foredraft_engine.backends.cuda.device import Device, open_device
from foredraft_engine.backends.cuda.kernels.matmul import Matrix
from foredraft_engine.backends.cuda.kernels.tiles import ROW_CLASSES
from foredraft_engine.backends.cuda.tuning import Timing, Tuner, tiles_for, time_tiles

MATRIX = Matrix(torch.empty(1024, 4096, dtype=torch.bfloat16))
LAST = tuple(tiles_for(MATRIX, rows)[-1] for rows in ROW_CLASSES)


@pytest.fixture
def timer(monkeypatch, tmp_path):
    """Each tile is quicker than the one before it."""

    def timings(device, matrix, rows):
        return [Timing(tile, 1 / (at + 1), True) for at, tile in enumerate(tiles_for(matrix, rows))]

    monkeypatch.setattr(triton.knobs.cache, "dir", str(tmp_path))
    monkeypatch.setattr(tuning, "time_tiles", timed := mock.Mock(side_effect=timings))
    return timed


def tuner(name="H100"):
    device = Device(torch.device("cpu"))
    device.name, device.tunes = name, True
    return Tuner(device)


def test_a_shape_is_timed_once_for_each_kind_of_gpu(timer):
    first = tuner()
    assert first.tuned(MATRIX).tiles == first.tuned(MATRIX).tiles == tuner().tuned(MATRIX).tiles == LAST
    assert first.tuned(MATRIX).tile(17) == LAST[1]
    assert timer.call_count == len(ROW_CLASSES)
    tuner("A100").tuned(MATRIX)
    first.tuned(Matrix(MATRIX.weight, gated=True, activation="silu"))
    assert timer.call_count == 3 * len(ROW_CLASSES)


@pytest.mark.parametrize(
    "content",
    ["", "[]", '{"version": 1, "tiles": []}', {"version": 2}, {"tiles": [[16, 16, 16, 1, 1, True]] * 8}],
    ids=str,
)
def test_a_file_that_is_damaged_or_names_unknown_tiles_is_replaced(timer, tmp_path, content):
    tuner().tuned(MATRIX)
    (path,) = tmp_path.glob("*/*")
    good = path.read_text()
    path.write_text(content if isinstance(content, str) else json.dumps(json.loads(good) | content))
    assert tuner().tuned(MATRIX).tiles == LAST
    assert (timer.call_count, path.read_text()) == (2 * len(ROW_CLASSES), good)


def test_a_cache_that_cannot_be_written_costs_only_time(timer, tmp_path, caplog):
    (tmp_path / "foredraft-tiles").touch()
    assert tuner().tuned(MATRIX).tiles == LAST
    assert "chosen again" in caplog.text


@pytest.mark.full
def test_a_tile_that_changes_a_bit_is_noticed_and_never_chosen(device):
    generator = torch.Generator().manual_seed(0)
    matrix = Matrix(torch.randn(70, 1024, generator=generator).to(device, torch.bfloat16))
    wrong, matmul = tiles_for(matrix, 64)[1], tuning.matmul

    def off_by_a_bit(rows, matrix, tile):
        parts = matmul(rows, matrix, tile)
        return parts * (1 + 2**-20) if tile == wrong else parts

    queue = open_device(device)
    with mock.patch.object(tuning, "matmul", off_by_a_bit), queue.queue():
        timings = list(time_tiles(queue, matrix, 64))
    assert {one.tile.split for one in timings} == {True, False}
    assert (differing := [one.tile for one in timings if not one.same_bits]) == [wrong], differing
    assert tuning.fastest([Timing(wrong, 0, False), *timings]) != wrong
