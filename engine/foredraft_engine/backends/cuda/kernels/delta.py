"""Gated DeltaNet: `S = decay * S`, `u = beta * (v - S'k)`, `S = S + k u'`, and the output `S'q`.

A warp keeps a tile of S's columns in registers for a whole segment. Chains and trees run one compiled loop. A
tree keeps each row's `decay`, `k` and `u`, so its commit repeats no sum and must reach the same bits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from foredraft_engine.backends.cuda.kernels import layout
from foredraft_engine.backends.cuda.kernels.arithmetic import STRICT, to_bfloat16
from foredraft_engine.backends.cuda.kernels.rowwise import load_sum
from foredraft_engine.backends.cuda.kernels.states import (
    Sizes,
    States,
    find_tile,
    load_inputs,
    save_inputs,
    tile_columns,
)

_L2_EPSILON = tl.constexpr(1e-6)
_HEADS_AT_ONCE = 8
# The most thread blocks that a multiprocessor holds.
_RESIDENT_PROGRAMS = 32
# Left to choose, the assembler spills the convolution on some chips, and lets few recurrences run at once.
_CONVOLVE_REGISTERS, _RECUR_REGISTERS = 96, 168


class Weights(NamedTuple):
    """`DeltaWeights`, on the device."""

    convolution: torch.Tensor
    log_rates: torch.Tensor
    step_biases: torch.Tensor
    gain: torch.Tensor
    epsilon: float


@triton.jit
def _sigmoid(values: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(tl.minimum(-values, 88.0)))


@triton.jit
def _softplus(values: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(values))
    # A series for log1p, which the interpreter lacks. Slow heads live where 1 + small loses its digits.
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4 - small / 5))))
    return tl.maximum(values, 0) + tl.where(small < 1 / 16, series, tl.log(1 + small))


@triton.jit(do_not_specialize=["layer", "ba_parts"])
def _convolve(
    qkvz: tl.tensor,
    ba: tl.tensor,
    convolution: tl.tensor,
    log_rates: tl.tensor,
    step_biases: tl.tensor,
    pool: tl.tensor,
    plan: tl.tensor,
    mixed: tl.tensor,
    gates: tl.tensor,
    kept_inputs: tl.tensor,
    records: tl.tensor,
    layer: tl.tensor,
    ba_parts: tl.tensor,
    query_scale: tl.tensor,
    sizes: Sizes,
    BLOCK: tl.constexpr,
) -> None:
    """A program for each head of a row's queries, keys and values, and a last one for its gates."""
    row, head, lane = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    if row >= tl.load(plan + layout.ROWS):
        return
    KEYS: tl.constexpr = sizes.key_heads * sizes.key_dim
    VALUES: tl.constexpr = sizes.value_heads * sizes.value_dim
    links, wide_row = plan + tl.load(plan + layout.LINKS_AT), row.to(tl.int64)
    kept = tl.load(links + row * layout.LINK + layout.KEPT)
    place = kept.to(tl.int64) * sizes.layers + layer
    record = records + place * sizes.record_floats
    if head == 2 * sizes.key_heads + sizes.value_heads:
        at, exists = wide_row * 2 * sizes.value_heads + lane, lane < sizes.value_heads
        b = load_sum(ba + at, exists, 2 * sizes.value_heads, ba_parts)
        a = load_sum(ba + at + sizes.value_heads, exists, 2 * sizes.value_heads, ba_parts)
        rates = tl.exp(tl.load(log_rates + lane, exists, 0))
        decays = tl.exp(-rates * _softplus(a + tl.load(step_biases + lane, exists, 0)))
        tl.store(gates + at, _sigmoid(b), exists)
        tl.store(gates + at + sizes.value_heads, decays, exists)
        tl.store(record + KEYS + VALUES + lane, decays, exists & (kept >= 0))
        return

    is_value = head >= 2 * sizes.key_heads
    first = tl.where(
        is_value, (head - 2 * sizes.key_heads) * sizes.value_dim + 2 * KEYS, head * sizes.key_dim
    )
    channel, inside = first + lane, lane < tl.where(is_value, sizes.value_dim, sizes.key_dim)
    source_at = tl.load(links + row * layout.LINK + layout.LINKED_SOURCE_AT)
    position = tl.load(plan + layout.HEADER + row * layout.RECORD + layout.POSITION)
    newest = convolution + channel * sizes.conv_width + (sizes.conv_width - 1)
    own = tl.load(qkvz + wide_row * (sizes.channels + VALUES) + channel, inside, 0)
    total, earlier = own.to(tl.float32) * tl.load(newest, inside, 0), row
    for back in tl.static_range(1, sizes.conv_width):
        earlier = tl.load(links + earlier * layout.LINK + layout.PARENT, earlier >= 0, -1)
        new = tl.load(
            qkvz + earlier.to(tl.int64) * (sizes.channels + VALUES) + channel, inside & (earlier >= 0), 0
        )
        stored = load_inputs(
            pool, plan, source_at, layer, position - back, channel, inside & (earlier < 0), sizes
        )
        total = tl.fma(
            tl.where(earlier < 0, stored, new.to(tl.float32)), tl.load(newest - back, inside, 0), total
        )
    total *= _sigmoid(total)
    length = tl.where(head < sizes.key_heads, query_scale, 1.0)
    total *= tl.where(is_value, 1.0, length * tl.rsqrt(tl.sum(total * total) + _L2_EPSILON))
    tl.store(mixed + wide_row * sizes.channels + channel, total, inside)
    if kept >= 0:
        tl.store(kept_inputs + place * sizes.channels + channel, own, inside)
        tl.store(record + channel - KEYS, total, inside & (first >= KEYS) & (first < 2 * KEYS))


@triton.jit(do_not_specialize=["layer"])
def _recur(
    qkvz: tl.tensor,
    mixed: tl.tensor,
    gates: tl.tensor,
    pool: tl.tensor,
    plan: tl.tensor,
    records: tl.tensor,
    out: tl.tensor,
    layer: tl.tensor,
    sizes: Sizes,
) -> None:
    KEYS: tl.constexpr = sizes.key_heads * sizes.key_dim
    VALUES: tl.constexpr = sizes.value_heads * sizes.value_dim
    tile, walks = tl.program_id(0), plan + tl.load(plan + layout.WALKS_AT)
    head, key_head, column = tile_columns(tile, sizes)
    lane = tl.arange(0, sizes.key_block)
    key_at, is_key = key_head * sizes.key_dim + lane, lane < sizes.key_dim
    value_at, is_value = head * sizes.value_dim + column, column < sizes.value_dim
    # A graph fixes the number of programs, so they share however many walks the step has.
    for number in range(tl.program_id(1), tl.load(plan + layout.WALKS), tl.num_programs(1)):
        walk = plan + tl.load(walks + number)
        if tile >= sizes.tiles:
            save_inputs(pool, plan, walk, qkvz, sizes.channels + VALUES, layer, tile - sizes.tiles, sizes)
        else:
            source, exists = find_tile(pool, plan, tl.load(walk + layout.SOURCE_AT), layer, tile, sizes)
            state = tl.load(source, exists, 0)
            marked, visits, begin = state, plan + tl.load(walk + layout.VISITS_AT), 0
            first_row, first_kept = tl.load(walk + layout.FIRST_ROW), tl.load(walk + layout.FIRST_KEPT)
            for index in range(tl.load(walk + layout.LEGS)):
                leg = walk + layout.FIRST_LEG + index * layout.LEG
                end, target_at = tl.load(leg + layout.VISITED), tl.load(leg + layout.TARGET_AT)
                for at in tl.range(begin, end, num_stages=5):
                    visit = tl.load(visits + at)
                    node = (visit // layout.FLAGS).to(tl.int64)
                    row = first_row + node
                    query = tl.load(mixed + row * sizes.channels + key_at, is_key, 0)[:, None]
                    key = tl.load(mixed + row * sizes.channels + KEYS + key_at, is_key, 0)[:, None]
                    value = tl.load(mixed + row * sizes.channels + 2 * KEYS + value_at, is_value, 0)
                    beta = tl.load(gates + 2 * row * sizes.value_heads + head)
                    decay = tl.load(gates + (2 * row + 1) * sizes.value_heads + head)
                    if visit & layout.RESTORES:
                        state = marked
                    state *= decay
                    update = beta * (value - tl.sum(state * key, 0))
                    state = _add_update(state, key, update)
                    if visit & layout.MARKS:
                        marked = state
                    tl.store(out + row * VALUES + value_at, tl.sum(state * query, 0), is_value)
                    record = records + ((first_kept + node) * sizes.layers + layer) * sizes.record_floats
                    tl.store(record + KEYS + value_at, update, is_value & (target_at < 0))
                target, written = find_tile(pool, plan, target_at, layer, tile, sizes)
                tl.store(target, state, written)
                begin = end


@triton.jit
def _add_update(state: tl.tensor, key: tl.tensor, update: tl.tensor) -> tl.tensor:
    return tl.fma(tl.broadcast_to(key, state.shape), tl.broadcast_to(update[None, :], state.shape), state)


@triton.jit
def _gated_norm(
    outputs: tl.tensor,
    qkvz: tl.tensor,
    gain: tl.tensor,
    plan: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    sizes: Sizes,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    VALUES: tl.constexpr = sizes.value_heads * sizes.value_dim
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    at, exists = head * sizes.value_dim + column, (head < sizes.value_heads) & (column < sizes.value_dim)
    # No walk visits padding.
    values = tl.load(outputs + row * VALUES + at, exists & (row < tl.load(plan + layout.ROWS)), 0)
    z = tl.load(qkvz + row * (sizes.channels + VALUES) + sizes.channels + at, exists, 0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1) / sizes.value_dim + epsilon)[:, None]
    values *= tl.load(gain + column, column < sizes.value_dim, 0)
    tl.store(out + row * VALUES + at, to_bfloat16(values * z * _sigmoid(z)), exists)


def gated_delta(
    qkvz: torch.Tensor,
    ba: torch.Tensor,
    plan: torch.Tensor,
    states: States,
    layer: int,
    weights: Weights,
    multiprocessors: int,
) -> torch.Tensor:
    """Takes `qkvz` as bfloat16 rows and `ba` as parts. Returns bfloat16 rows."""
    shape, sizes, rows = states.shape, states.sizes, len(qkvz)
    mixed, gates, outputs = (
        qkvz.new_empty(rows, width, dtype=torch.float32)
        for width in (shape.channels, 2 * shape.value_heads, shape.value_heads * shape.value_dim)
    )
    _convolve[rows, 2 * shape.key_heads + shape.value_heads + 1](
        *(
            qkvz,
            ba,
            weights.convolution,
            weights.log_rates,
            weights.step_biases,
            states.pool,
            plan,
            mixed,
            gates,
        ),
        *(states.inputs, states.records, layer, len(ba), shape.key_dim**-0.5, sizes),
        triton.next_power_of_2(max(shape.key_dim, shape.value_dim, shape.value_heads)),
        num_warps=1,
        maxnreg=_CONVOLVE_REGISTERS,
        **STRICT,
    )
    walks = min(rows, triton.cdiv(multiprocessors * _RESIDENT_PROGRAMS, states.programs))
    _recur[states.programs, walks](
        qkvz,
        mixed,
        gates,
        states.pool,
        plan,
        states.records,
        outputs,
        layer,
        sizes,
        num_warps=1,
        maxnreg=_RECUR_REGISTERS,
        **STRICT,
    )
    out = torch.empty_like(outputs, dtype=torch.bfloat16)
    _gated_norm[rows, triton.cdiv(shape.value_heads, _HEADS_AT_ONCE)](
        *(outputs, qkvz, weights.gain, plan, out, weights.epsilon, sizes),
        *(_HEADS_AT_ONCE, triton.next_power_of_2(shape.value_dim)),
        **STRICT,
    )
    return out


@triton.jit
def _commit(pool: tl.tensor, plan: tl.tensor, inputs: tl.tensor, records: tl.tensor, sizes: Sizes) -> None:
    KEYS: tl.constexpr = sizes.key_heads * sizes.key_dim
    tile, layer, number = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if number >= tl.load(plan + layout.WALKS):
        return
    walk = plan + tl.load(plan + tl.load(plan + layout.WALKS_AT) + number)
    if tile >= sizes.tiles:
        ours = inputs + layer * sizes.channels
        save_inputs(pool, plan, walk, ours, sizes.layers * sizes.channels, layer, tile - sizes.tiles, sizes)
        return
    head, key_head, column = tile_columns(tile, sizes)
    lane, leg = tl.arange(0, sizes.key_block), walk + layout.FIRST_LEG
    visits, first_kept = plan + tl.load(walk + layout.VISITS_AT), tl.load(walk + layout.FIRST_KEPT)
    source, exists = find_tile(pool, plan, tl.load(walk + layout.SOURCE_AT), layer, tile, sizes)
    state = tl.load(source, exists, 0)
    for at in range(tl.load(leg + layout.VISITED)):
        kept = (first_kept + tl.load(visits + at) // layout.FLAGS).to(tl.int64)
        record = records + (kept * sizes.layers + layer) * sizes.record_floats
        key = tl.load(record + key_head * sizes.key_dim + lane, lane < sizes.key_dim, 0)[:, None]
        update = tl.load(record + KEYS + head * sizes.value_dim + column, column < sizes.value_dim, 0)
        decay = tl.load(record + KEYS + sizes.value_heads * sizes.value_dim + head)
        state = _add_update(state * decay, key, update)
    target, written = find_tile(pool, plan, tl.load(leg + layout.TARGET_AT), layer, tile, sizes)
    tl.store(target, state, written)


def commit(plan: torch.Tensor, walks: int, states: States) -> None:
    """Takes a commit's plan, and advances all layers of all its walks."""
    _commit[states.programs, states.shape.layers, walks](
        states.pool, plan, states.inputs, states.records, states.sizes, num_warps=1, **STRICT
    )
