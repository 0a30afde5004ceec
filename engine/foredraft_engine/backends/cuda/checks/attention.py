"""Checks RoPE, the KV cache's kernels and attention, on a ragged batch over scattered blocks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from foredraft_engine.backends.cuda.checks.compare import (
    BFLOAT16_ERROR,
    FLOAT32_ERROR,
    Inputs,
    require_close,
    require_same_bits,
)
from foredraft_engine.backends.cuda.kernels import layout, pages
from foredraft_engine.backends.cuda.kernels.attention import attend, group_rows, part_floats
from foredraft_engine.backends.cuda.kernels.basis import change_basis
from foredraft_engine.backends.cuda.kernels.pages import LayerCache
from foredraft_engine.backends.cuda.kernels.rope import Norms, paired_order, rotate_and_store
from foredraft_engine.backends.cuda.kernels.rowwise import take_rows
from foredraft_engine.backends.cuda.plan import Limits, Pattern, make_plan
from foredraft_engine.step import Segment
from foredraft_kv import BLOCK_SIZE, blocks_for


class _Shape(NamedTuple):
    heads: int
    kv_heads: int
    dim: int
    window: int | None = None
    sinks: bool = False


_PADDING = 2
_VOCAB_SIZE = 50
_SHAPES = (_Shape(7, 1, 18), _Shape(4, 2, 32, 70, sinks=True), _Shape(2, 1, 160, 20))
_FULL_SHAPES = (
    *(_Shape(32, 8, 128), _Shape(16, 2, 128, 300), _Shape(9, 3, 64)),
    # gpt-oss's window layers, and both kinds of Gemma 4's.
    *(_Shape(64, 8, 64, 128, sinks=True), _Shape(16, 8, 256, 1024), _Shape(16, 2, 512)),
)
# The first node's slot, the rows, and the parents.
_SEQUENCES = (
    (0, 3, ()),
    (530, 1, ()),
    # A prefill across the border of a split, and a tree across the next.
    (249, 11, ()),
    (509, 9, (-1, 0, 0, 1, 2, 2, 4, 6, 3)),
    # A tree that earlier steps began, as a drafter's is.
    (61, 3, (-1, -1, 1, 0, 2, 2)),
)
_FULL_SEQUENCES = ((5000, 1, ()), (700, 150, ()), (2040, 40, (*range(-1, 20), *range(5, 24))))


@dataclass(frozen=True)
class _Row:
    token: int
    position: int
    # Of the keys that it sees, its own last.
    slots: list[int]


class _Batch:
    def __init__(self, inputs: Inputs) -> None:
        sequences = _SEQUENCES + _FULL_SEQUENCES * inputs.full_size
        lengths = [blocks_for(start + (len(parents) or rows)) for start, rows, parents in sequences]
        self.blocks = sum(lengths) + 3
        free = inputs.shuffled(self.blocks)
        self.segments = [
            Segment(
                [token % _VOCAB_SIZE for token in inputs.shuffled(rows + _VOCAB_SIZE)[:rows]],
                [free.pop() for _ in range(length)],
                *(start, start + 5, (rows + 1) // 2, parents),
            )
            for (start, rows, parents), length in zip(sequences, lengths, strict=True)
        ]
        self.rows = [row for segment in self.segments for row in _rows(segment)]
        self.limits = Limits(_VOCAB_SIZE, self.blocks, (Pattern(8, 10**6, 100),))

    def plan(self, device: torch.device) -> torch.Tensor:
        return make_plan(self.segments, len(self.rows) + _PADDING, self.limits).words.to(device)


def _rows(segment: Segment) -> Iterator[_Row]:
    parents = segment.parents or range(-1, len(segment.tokens) - 1)
    for node, token in enumerate(segment.tokens, start=len(parents) - len(segment.tokens)):
        path = [node]
        while parents[path[0]] >= 0:
            path.insert(0, parents[path[0]])
        places = [*range(segment.start), *(segment.start + one for one in path)]
        slots = [segment.blocks[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in places]
        yield _Row(token, segment.position + len(path) - 1, slots)


class _Attention:
    """Random queries, and a cache in which every slot that no row may see holds NaN.

    A layer with a window is the second part of a window group, and has lost the blocks behind the window.
    """

    def __init__(self, inputs: Inputs, batch: _Batch, shape: _Shape, *, int8: bool) -> None:
        heads, kv_heads, dim, self.window, sinks = shape
        self.name = f"attention of {heads} heads over {kv_heads} of {dim}, with a window of {self.window},"
        self.queries = 2 * inputs.normal(len(batch.rows) + _PADDING, heads, dim, dtype=torch.bfloat16)
        self.sinks, self.scale = 3 + inputs.normal(heads) if sinks else None, 0.8 / dim**0.5
        stored = self.queries.new_full((batch.blocks * BLOCK_SIZE, kv_heads, 2, dim), torch.nan)
        seen = sorted({slot for row in batch.rows for slot in row.slots[-(self.window or 0) :]})
        stored[seen] = inputs.normal(len(seen), kv_heads, 2, dim, dtype=torch.bfloat16)
        scales = None
        if int8:
            self.name = f"int8 {self.name}"
            scales = stored.float().abs().amax(3) / 127
            stored = (stored / scales[..., None]).nan_to_num().round().to(torch.int8)
        self.cache, self._limits = LayerCache(stored, scales), batch.limits
        if self.window:
            self.cache = self.cache._replace(part=1, parts=2)
            self._limits = batch.limits._replace(full=False, window=self.window, window_parts=2)

    def run(
        self,
        segments: Sequence[Segment],
        queries: torch.Tensor,
        slots: list[int] | slice = slice(None),
        spare_parts: int = 10**6,
    ) -> torch.Tensor:
        """Runs on a cache that has just those slots, in that order."""
        (rows, heads, dim), (stored, scales, *_) = queries.shape, self.cache
        cache = self.cache._replace(stored=stored[slots], scales=None if scales is None else scales[slots])
        pattern = Pattern(group_rows(cache, heads), spare_parts, 100, self.window or 0, bool(self.window))
        words, (count,), _ = make_plan(
            map(self._place, segments), rows, self._limits._replace(patterns=(pattern,))
        )
        parts = torch.full((count * part_floats(heads, dim),), torch.nan, device=stored.device)
        plan = words.to(stored.device)
        return attend(queries, cache, plan, parts, self.window, self.scale, 5, 0, self.sinks, torch.float32)

    def _place(self, segment: Segment) -> Segment:
        if not self.window:
            return segment
        first = max(segment.start + 1 - self.window, 0) // BLOCK_SIZE
        blocks = [one for block in segment.blocks[first:] for one in (0, block)]
        return replace(segment, blocks=(), window_blocks=blocks, window_start=first)

    def exact(self, at: int, row: _Row) -> torch.Tensor:
        query, slots, scales = self.queries[at].double(), row.slots[-(self.window or 0) :], self.cache.scales
        stored = self.cache.stored[slots].double() * (1 if scales is None else scales[slots][..., None])
        keys, values = stored.repeat_interleave(len(query) // stored.shape[1], dim=1).unbind(2)
        scores = torch.einsum("hd,khd->hk", query, keys) * self.scale
        if self.sinks is not None:
            scores = torch.cat([scores, self.sinks.double()[:, None]], 1)
        return torch.einsum("hk,khd->hd", scores.softmax(1)[:, : len(keys)], values).flatten()


def check_attention(inputs: Inputs, *, int8: bool = False) -> str:
    batch, errors = _Batch(inputs), []
    for shape in _SHAPES + _FULL_SHAPES * inputs.full_size:
        case = _Attention(inputs, batch, shape, int8=int8)
        ours = case.run(batch.segments, case.queries)
        exact = [case.exact(at, row) for at, row in enumerate(batch.rows)]
        exact += [torch.zeros_like(exact[0])] * _PADDING
        errors.append(require_close(case.name, ours, torch.stack(exact), BFLOAT16_ERROR))
    return f"{len(errors)} shapes, off by {max(errors):.1e} at most"


def check_attention_invariance(inputs: Inputs, *, int8: bool = False) -> str:
    batch, compared = _Batch(inputs), 0
    for shape in _SHAPES + _FULL_SHAPES * inputs.full_size:
        case = _Attention(inputs, batch, shape, int8=int8)
        spread = case.run(batch.segments, case.queries)
        folded = case.run(batch.segments, case.queries, spare_parts=0)
        require_same_bits(f"{case.name} with splits on one program and on many", spread, folded)
        for at in range(len(batch.rows) - 1, 0, -1 if inputs.full_size else -2):
            slots = batch.rows[at].slots
            step = Segment([0], range(blocks_for(len(slots))), len(slots) - 1, 0, 1)
            alone = case.run([step], case.queries[at : at + 1].clone(), slots)
            require_same_bits(f"{case.name} for row {at} in a batch and decoded alone", alone[0], spread[at])
            compared += 1
    return f"{compared} rows of prefills and trees have the bits of plain decoding"


def check_rope(inputs: Inputs, *, int8: bool = False) -> str:
    batch, errors = _Batch(inputs), []
    count, slots = len(batch.rows), [row.slots[-1] for row in batch.rows]
    positions = torch.tensor([row.position for row in batch.rows], device=inputs.device)
    for at, (heads, kv_heads, dim, *_) in enumerate(_SHAPES + _FULL_SHAPES * inputs.full_size):
        qkv = inputs.normal(2, count + _PADDING, (heads + 2 * kv_heads) * dim)
        # In turn: norms of queries and keys, none but a partial turn, and norms of values too.
        gains = [inputs.normal(dim) if kind < (2, 0, 3)[at % 3] else None for kind in range(3)]
        pairs = 3 * dim // 8 if at % 3 == 1 else dim // 2
        # Fast enough to reach the angles of a long context.
        frequencies = 200 * 0.7 ** torch.arange(pairs, device=inputs.device)
        cache = qkv.new_zeros(
            batch.blocks * BLOCK_SIZE, kv_heads, 2, dim, dtype=torch.int8 if int8 else torch.bfloat16
        )
        scales = qkv.new_zeros(cache.shape[:3]) if int8 else None
        # The first row's last value is all zeros, which no scale can stretch.
        qkv[:, 0, -dim:] = 0
        plan, norms = batch.plan(inputs.device), Norms(gains[0], gains[1], gains[2], 0.1)
        queries = rotate_and_store(qkv, plan, LayerCache(cache, scales), heads, frequencies, 1.25, norms)

        kinds = torch.split(qkv.double().sum(0)[:count].view(count, -1, dim), [heads, kv_heads, kv_heads], 1)
        *turned, values = (
            part if gain is None else torch.nn.functional.rms_norm(part, (dim,), gain.double(), 0.1)
            for part, gain in zip(kinds, gains, strict=True)
        )
        angles = (positions[:, None, None] * frequencies).double()
        for kind, part in enumerate(turned):
            real, imaginary, rest = torch.split(part, [pairs, pairs, dim - 2 * pairs], -1)
            moved = torch.complex(real, imaginary) * torch.polar(torch.full_like(angles, 1.25), angles)
            turned[kind] = torch.cat([moved.real, moved.imag, rest], -1)
        if int8:
            turned = [change_basis(paired_order(part, pairs)) for part in turned]
        exact = torch.zeros_like(cache, dtype=torch.float64)
        exact[slots] = torch.stack([turned[1], values], 2)
        errors.append(require_close(f"a query of {dim}", queries[:count], turned[0], BFLOAT16_ERROR))
        if scales is None:
            errors.append(require_close(f"a stored key or value of {dim}", cache, exact, BFLOAT16_ERROR))
        else:
            errors.append(_require_nearest_steps(cache, scales, exact))
    return f"{len(errors) // 2} shapes, off by {max(errors):.1e} at most"


def _require_nearest_steps(cache: torch.Tensor, scales: torch.Tensor, exact: torch.Tensor) -> float:
    what, steps = f"a stored key or value of {cache.shape[3]}", exact.abs().amax(3, keepdim=True) / 127
    error = require_close(f"the scale of {what}", scales[..., None], steps, FLOAT32_ERROR)
    counts = (exact / steps).nan_to_num()
    # Close to a tie, float32 may round either way.
    nearest = torch.where((cache - counts).abs() < 0.51, cache, counts.round())
    require_close(what, cache, nearest, 0)
    return error


def check_copies(inputs: Inputs) -> str:
    batch, table = _Batch(inputs), inputs.normal(20, 2100, dtype=torch.bfloat16)
    found = take_rows(table, batch.plan(inputs.device), layout.TOKEN, len(batch.rows), first=10)
    whole = torch.nn.functional.pad(table, (0, 0, 10, _VOCAB_SIZE - 30))
    require_same_bits("the embedding", found, whole[[row.token for row in batch.rows]])

    pool = inputs.normal(9, 4100).view(torch.int32)
    expected, sources, targets = pool.clone(), [7, 0, 3], [3, 8, 1]
    packed = pages.gather(pool, pool.new_tensor(sources))
    require_same_bits("gathered blocks", packed, expected[sources])
    pages.scatter(pool, pool.new_tensor(targets), packed)
    expected[targets] = expected[sources]
    require_same_bits("scattered blocks", pool, expected)
    return "embeddings and blocks arrive bit for bit"
