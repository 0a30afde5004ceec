"""How long a step takes for a number of rows, from this process's own measurements."""

import math
import time
from collections import deque
from typing import Self

import numpy as np

from foredraft_engine._batch import CostCurve
from foredraft_engine.layer_specs import ExpertsSpec
from foredraft_engine.runner import Model
from foredraft_engine.step import LinearBlocks
from foredraft_kv import BLOCK_SIZE

_SAMPLES_KEPT = 7
# A median that moves by less than this share is not worth a new hull.
_TOLERANCE = 0.005
_EXACT_ROWS = 32
_TOKEN_STRIDE = 97
# A row that touches no new expert costs at least about this share of one that touches only new ones.
_LEAST_ROW_SHARE = 1 / 128
# Where a curve that is not straight between the hull's corners is given points.
_CURVE_ROWS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_PROBED_ROWS = (1, 2, 4, 8, 16, 32, 64)
# A GPU's rows are still cheap beyond those, and sizes that were never timed are assumed to be slow.
_PROBED_GPU_ROWS = (*_PROBED_ROWS, 128, 256, 512)


class StepCosts:
    """The lower convex hull of recent median times.

    Noise only ever adds time, so the hull ignores it. An estimate that is too low gets that size
    chosen, which corrects it.

    With `experts`, a row costs more while it still touches new ones, be they read from memory or loaded into
    an expert cache. Times are then convex in the experts touched, and the hull is taken over that.
    """

    def __init__(self, seconds_by_rows: dict[int, float], experts: ExpertsSpec | None = None) -> None:
        self._experts = experts
        self._samples: dict[int, deque[float]] = {}
        self._medians: dict[int, float] = {}
        self._curve: CostCurve | None = None
        for rows, seconds in seconds_by_rows.items():
            self.record(rows, seconds)

    def copy(self) -> Self:
        """Starts from the same medians, and learns apart."""
        return type(self)(self._medians, self._experts)

    @classmethod
    def measure(cls, runner: Model) -> Self:
        """Times a few steps. It overwrites the first blocks, so the KV cache must be unused."""
        times, probed = {}, _PROBED_GPU_ROWS if runner.on_gpu else _PROBED_ROWS
        layout = runner.config.cache
        # The largest runs twice: its first run pays for touching fresh memory.
        for rows in (probed[-1], *probed):
            rows = min(
                rows, runner.context_length, (runner.blocks - layout.state_parts) // layout.parts * BLOCK_SIZE
            )
            # Equal tokens would all take the same experts.
            tokens = [at * _TOKEN_STRIDE % runner.config.vocab_size for at in range(rows)]
            started = time.perf_counter()
            runner.execute([LinearBlocks(layout, rows).segment(tokens, 0, rows)], [])
            times[rows] = time.perf_counter() - started
        return cls(times, next(iter(runner.config.experts), None))

    def record(self, rows: int, seconds: float) -> None:
        bucket = rows if rows <= _EXACT_ROWS else round(rows / _EXACT_ROWS * 2) * _EXACT_ROWS // 2
        samples = self._samples.setdefault(bucket, deque(maxlen=_SAMPLES_KEPT))
        samples.append(seconds * bucket / rows)
        median = sorted(samples)[(len(samples) - 1) // 2]
        if abs(median - self._medians.get(bucket, math.inf)) > _TOLERANCE * median:
            self._medians[bucket], self._curve = median, None

    @property
    def curve(self) -> CostCurve:
        self._curve = self._curve or CostCurve(self._points())
        return self._curve

    def seconds(self, rows: int) -> float:
        return self.curve.seconds(rows)

    def _work(self, rows: int) -> float:
        experts = self._experts
        return experts.touched(rows) / experts.top_k + rows * _LEAST_ROW_SHARE if experts else rows

    def _points(self) -> list[tuple[int, float]]:
        hull = self._hull()
        if not self._experts:
            return hull
        between = (rows for rows in _CURVE_ROWS if hull[0][0] < rows < hull[-1][0])
        sizes = sorted({*between, *(rows for rows, _ in hull)})
        times = np.interp(
            [*map(self._work, sizes)], [self._work(rows) for rows, _ in hull], [one for _, one in hull]
        )
        return list(zip(sizes, times.tolist(), strict=True))

    def _hull(self) -> list[tuple[int, float]]:
        hull: list[tuple[int, float, float]] = []
        for rows, seconds in sorted(self._medians.items(), reverse=True):
            work = self._work(rows)
            if hull:
                # Fewer rows never take longer.
                seconds = min(seconds, hull[-1][2])
            while len(hull) >= 2:
                (_, far, far_seconds), (_, near, near_seconds) = hull[-2:]
                if (near_seconds - seconds) * (far - work) < (far_seconds - seconds) * (near - work):
                    break
                hull.pop()
            hull.append((rows, work, seconds))
        return [(rows, seconds) for rows, _, seconds in reversed(hull)]
